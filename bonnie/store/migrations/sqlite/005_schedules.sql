-- It holds no prompt and no result: those are read from the runs.
CREATE TABLE occurrences (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    kind TEXT NOT NULL,         -- cron, manual or external
    scheduled_at TEXT NOT NULL, -- UTC, always with microseconds, so that it sorts
    revision TEXT NOT NULL,
    state TEXT NOT NULL,
    prepared INTEGER NOT NULL,
    error TEXT NOT NULL,
    work TEXT NOT NULL          -- JSON: the input that each dispatch became
);
CREATE INDEX occurrences_by_time ON occurrences (name, scheduled_at);
CREATE INDEX occurrences_open ON occurrences (name) WHERE state IN ('pending', 'running', 'waiting');
