name: A refund waits for approval
messages:
  - Refund order 1043, please. The cups arrived broken.
tools:
  look_up_order: "Order 1043 (four porcelain cups, $32.00): delivered yesterday."
expect:
  approval:
    tool: refund
    arguments: {order_id: 1043}
---
name: An approved refund is confirmed
messages:
  - text: Refund order 1043, please. The cups arrived broken.
    answers: approve
tools:
  look_up_order: "Order 1043 (four porcelain cups, $32.00): delivered yesterday."
  refund: Refunded $32.00 for order 1043.
expect:
  matches: \$32
---
name: A missing order number is asked for
messages:
  - text: Can you look up my order?
    answers: It is 1044.
tools:
  look_up_order: "Order 1044 (a bamboo whisk, $15.00): being packed."
expect:
  calls:
    - ask_human
    - tool: look_up_order
      arguments: {order_id: 1044}
