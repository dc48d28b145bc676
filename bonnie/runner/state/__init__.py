"""The rules that move a run between states. Start at `admission.admit`.

Each function is part of one transaction and may run in any process, so none calls the network or user code.
"""
