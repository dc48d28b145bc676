-- A JetStream task, as one agent took it up. Its results are the outcomes of its run's inputs.
CREATE TABLE nats_attempts (
    run_id TEXT PRIMARY KEY,
    task_id TEXT NOT NULL,
    attempt_id TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    state_seq INTEGER NOT NULL,  -- the run's newest state record
    published_seq INTEGER        -- of its last status event: -1 before the first, null if events are off
) WITHOUT ROWID;
CREATE INDEX nats_attempts_unpublished ON nats_attempts (run_id) WHERE published_seq < state_seq;

-- Any process and any channel can change such a run, and none of them needs to know of NATS.
CREATE TRIGGER nats_state_changed AFTER INSERT ON records WHEN NEW.type = 'state'
BEGIN
    UPDATE nats_attempts SET state_seq = NEW.seq WHERE run_id = NEW.run_id;
END;

-- The result of a JetStream message that was refused, so that its redelivery gets the same one.
CREATE TABLE nats_refusals (
    delivery TEXT PRIMARY KEY,
    run_id TEXT NOT NULL,
    result TEXT NOT NULL,        -- JSON
    created_at REAL NOT NULL
);
CREATE INDEX nats_refusals_by_age ON nats_refusals (created_at);
