"""Notifications and live events. Start at `bus.EventBus`.

They only wake readers: the journal is the truth, and a poll covers any that is lost.
"""
