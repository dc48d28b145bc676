CREATE TABLE posts (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    run_id TEXT NOT NULL,       -- empty for a notice outside any run
    turn_id TEXT NOT NULL,
    channel TEXT NOT NULL,
    target TEXT NOT NULL,
    kind TEXT NOT NULL,
    question_id TEXT NOT NULL,
    body TEXT NOT NULL,         -- JSON
    state TEXT NOT NULL,        -- pending, sent, failed or dropped
    parts TEXT,                 -- JSON: rendered once, so that a restart sends the same pieces
    receipts TEXT NOT NULL,     -- JSON: one for each part that has landed
    unsure REAL NOT NULL,       -- when a try began that may have landed the next part, or 0
    attempts INTEGER NOT NULL,
    retry_at REAL NOT NULL,
    error TEXT NOT NULL,
    created_at REAL NOT NULL,
    ended_at REAL
);
CREATE INDEX posts_pending ON posts (channel, target) WHERE state = 'pending';
CREATE INDEX posts_by_run ON posts (run_id);
CREATE INDEX questions_by_id ON posts (id) WHERE kind = 'question';
CREATE INDEX questions_by_place ON posts (channel, target) WHERE kind = 'question';

-- A conversation whose target changed: a new thread that got its ID, or a migrated group.
CREATE TABLE moves (
    channel TEXT NOT NULL,
    old_target TEXT NOT NULL,
    new_target TEXT NOT NULL,
    PRIMARY KEY (channel, old_target)
) WITHOUT ROWID;
