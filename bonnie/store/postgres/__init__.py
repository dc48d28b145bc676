"""The PostgreSQL backend. Start at `backend.py`.

It keeps no state in a database session, so that it works through a pooler in transaction mode.
"""
