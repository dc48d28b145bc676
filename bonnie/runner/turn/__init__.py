"""Executes one claimed run. Start at `loop.run_turn`.

Nothing is saved unless the executor still holds the run's claim, and no tool runs before its start is saved.
"""
