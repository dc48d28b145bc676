# Run these with `bonnie eval`. No tool runs: each gives what is written here.
messages:
  - Please look up order 1042.
tools:
  look_up_order:
    arguments: {order_id: 1042}
    returns: "Order 1042 (a cast-iron teapot, $48.00): shipped and due in two days."
expect:
  calls: look_up_order
  not_called: refund
  contains: two days
  max_steps: 3
