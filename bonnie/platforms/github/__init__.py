"""GitHub without Flask: `api` calls it, and `events` reads what it sends."""
