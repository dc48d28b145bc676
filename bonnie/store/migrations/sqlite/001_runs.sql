-- Times are seconds since the epoch. Columns that hold JSON say so.

CREATE TABLE runs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    channel TEXT NOT NULL,
    address TEXT NOT NULL,
    title TEXT NOT NULL,
    kind TEXT NOT NULL,
    owner TEXT NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    state TEXT NOT NULL,
    seq INTEGER NOT NULL,       -- the last record
    turn_id TEXT NOT NULL,
    job TEXT,                   -- turn or compact (ready to run), children or broker (held)
    ready_at REAL,
    cancelling INTEGER NOT NULL,
    attempts INTEGER NOT NULL,  -- executions of this turn, counted once a process has died in it
    from_broker INTEGER NOT NULL,
    expires_at REAL,
    parent_id TEXT,
    child_key TEXT NOT NULL,
    background INTEGER NOT NULL,
    awaited INTEGER NOT NULL,   -- the parent's turn cannot complete before this run does
    has_children INTEGER NOT NULL,
    subagent TEXT NOT NULL,
    barred INTEGER NOT NULL,    -- after cancel-owned
    error TEXT NOT NULL,
    response TEXT NOT NULL,
    output TEXT,                -- JSON
    question TEXT,              -- JSON
    reply_to TEXT,              -- JSON
    usage TEXT,                 -- JSON
    total_usage TEXT            -- JSON
);
CREATE INDEX runs_by_state ON runs (state);
CREATE INDEX runs_with_job ON runs (ready_at) WHERE job IS NOT NULL;
CREATE INDEX runs_expiring ON runs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX runs_by_parent ON runs (parent_id) WHERE parent_id IS NOT NULL;

CREATE TABLE addresses (
    address TEXT PRIMARY KEY,
    run_id TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX addresses_by_run ON addresses (run_id);

-- Append-only.
CREATE TABLE records (
    run_id TEXT NOT NULL,
    seq INTEGER NOT NULL,
    type TEXT NOT NULL,
    turn_id TEXT NOT NULL,
    time REAL NOT NULL,
    data TEXT NOT NULL,         -- JSON
    PRIMARY KEY (run_id, seq)
) WITHOUT ROWID;

CREATE TABLE files (
    run_id TEXT NOT NULL,
    digest TEXT NOT NULL,
    data BLOB NOT NULL,
    UNIQUE (run_id, digest)
);

CREATE TABLE inputs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    run_id TEXT NOT NULL,
    channel TEXT NOT NULL,
    kind TEXT NOT NULL,
    policy TEXT NOT NULL,
    state TEXT NOT NULL,
    created_at REAL NOT NULL,
    ended_at REAL,
    body TEXT NOT NULL,         -- JSON
    outcome TEXT                -- JSON
);
CREATE UNIQUE INDEX inputs_by_run ON inputs (run_id, id);
CREATE INDEX inputs_open ON inputs (run_id) WHERE ended_at IS NULL;

-- Outlives a deleted run, so that an old redelivery never runs again.
CREATE TABLE input_keys (
    key TEXT PRIMARY KEY,
    run_id TEXT NOT NULL,
    input_id TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE facts (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL         -- JSON
) WITHOUT ROWID;
