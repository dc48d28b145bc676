-- What the triggers did is now done in Python, the same way on every database.
DROP TRIGGER nats_state_changed;
DROP TRIGGER count_turn;
DROP TRIGGER count_compaction;
DROP TABLE turn_bounds;

-- Copies of the JSON fields that queries need, since databases differ in their JSON functions.
ALTER TABLE inputs ADD COLUMN text TEXT NOT NULL DEFAULT '';  -- for search only
ALTER TABLE inputs ADD COLUMN submission INTEGER NOT NULL DEFAULT 0;
ALTER TABLE inputs ADD COLUMN turn_id TEXT NOT NULL DEFAULT '';  -- of the turn that ended it
-- Older journals may hold Infinity and NaN, which SQLite's JSON functions refuse.
UPDATE inputs SET (text, submission, turn_id) = (
    SELECT
        CASE WHEN json_valid(given) THEN coalesce(json_extract(given, '$.text'), '') ELSE '' END,
        CASE WHEN json_valid(given) THEN coalesce(json_extract(given, '$.submission'), 0) ELSE 0 END,
        CASE WHEN json_valid(ended) THEN coalesce(json_extract(ended, '$.turn_id'), '') ELSE '' END
    FROM (
        SELECT
            iif(json_valid(body), body, replace(replace(body, 'Infinity', '0'), 'NaN', '0')) AS given,
            iif(json_valid(outcome), outcome, replace(replace(outcome, 'Infinity', '0'), 'NaN', '0')) AS ended
    )
);

-- A turn finds its own inputs, the next one and any steers without reading the whole queue.
DROP INDEX inputs_open;
CREATE INDEX inputs_open ON inputs (run_id, state, number) WHERE ended_at IS NULL;
CREATE INDEX inputs_steering ON inputs (run_id, number) WHERE state = 'queued' AND policy = 'steer';
CREATE INDEX inputs_clearing ON inputs (run_id, number) WHERE state = 'queued' AND kind = 'clear';

CREATE INDEX turned_away_by_address ON turned_away (address);

-- Claims: the journal says which process executes a run. `RunRow` describes each column.
ALTER TABLE runs ADD COLUMN sender TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN claimed_by TEXT;
ALTER TABLE runs ADD COLUMN claim INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN claim_commits INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN hold_requested INTEGER NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN spent_seconds REAL NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN waits_on TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN wake_at REAL;
ALTER TABLE runs ADD COLUMN wait_error TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN delayed_since REAL;
ALTER TABLE runs ADD COLUMN delay_announced INTEGER NOT NULL DEFAULT 0;
CREATE INDEX runs_claimed ON runs (claimed_by) WHERE claimed_by IS NOT NULL;
CREATE INDEX runs_waking ON runs (wake_at) WHERE wake_at IS NOT NULL;

-- Format 7 knew only whether its last owner had stopped cleanly. If it had not, any ready run may have
-- been executing, so each gets the claim of a dead process. Its `attempts` also counted the one under way.
UPDATE runs SET claimed_by = 'format-7', attempts = max(attempts - 1, 0)
WHERE job IN ('turn', 'compact') AND state != 'interrupted'
    AND EXISTS (SELECT 1 FROM facts WHERE name = 'owned' AND value != '0');
DELETE FROM facts WHERE name = 'owned';

CREATE TABLE outages (
    model TEXT PRIMARY KEY,
    cause TEXT NOT NULL,
    since REAL NOT NULL,
    probe_at REAL NOT NULL,
    retry_at REAL NOT NULL
) WITHOUT ROWID;

ALTER TABLE turn_totals ADD COLUMN cost REAL NOT NULL DEFAULT 0;
ALTER TABLE turn_totals ADD COLUMN unpriced_calls INTEGER NOT NULL DEFAULT 0;
ALTER TABLE turn_totals ADD COLUMN tool_timeouts INTEGER NOT NULL DEFAULT 0;
ALTER TABLE turn_totals ADD COLUMN late_results INTEGER NOT NULL DEFAULT 0;

CREATE TABLE model_calls (
    number INTEGER PRIMARY KEY,
    time REAL NOT NULL,
    day TEXT NOT NULL,          -- the date of `time` in UTC, since databases differ in their date functions
    principal TEXT NOT NULL,
    channel TEXT NOT NULL,
    model TEXT NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cache_read_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    cost REAL                   -- in dollars; NULL if the price is unknown
);
CREATE INDEX model_calls_by_principal ON model_calls (principal, time);
CREATE INDEX model_calls_by_time ON model_calls (time);

-- A follow-up is a row here until it is due, and then an input. `FollowUpRow` describes each column.
CREATE TABLE follow_ups (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    run_id TEXT NOT NULL,
    turn_id TEXT NOT NULL,
    created_at REAL NOT NULL,
    due_at REAL,
    signal_key TEXT,
    signal_number INTEGER,
    by_model INTEGER NOT NULL,
    channel TEXT NOT NULL,
    body TEXT NOT NULL          -- JSON
);
CREATE INDEX follow_ups_by_run ON follow_ups (run_id, number);
CREATE INDEX follow_ups_due ON follow_ups (due_at, number) WHERE due_at IS NOT NULL;
CREATE INDEX follow_ups_by_key ON follow_ups (signal_key) WHERE signal_key IS NOT NULL;
CREATE INDEX follow_ups_by_signal ON follow_ups (signal_number) WHERE signal_number IS NOT NULL;

CREATE TABLE signals (
    number INTEGER PRIMARY KEY,
    key TEXT NOT NULL,
    data TEXT NOT NULL,         -- JSON
    created_at REAL NOT NULL,
    taken INTEGER NOT NULL      -- by the follow-ups that it made due
);
CREATE INDEX signals_by_key ON signals (key, number);
CREATE INDEX signals_by_age ON signals (created_at);

ALTER TABLE runs ADD COLUMN files TEXT;

-- The messages that show a reply while it is written, so that the next leader can take them away.
CREATE TABLE previews (
    id TEXT PRIMARY KEY,
    run_id TEXT NOT NULL,
    body TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX previews_of_run ON previews (run_id);

-- What rate limits and budgets have counted. `meter` and `entry` are digests, so no row names anybody.
CREATE TABLE quota_usage (
    meter TEXT NOT NULL,
    entry TEXT NOT NULL,
    amount REAL NOT NULL,
    expires_at REAL NOT NULL,
    PRIMARY KEY (meter, entry)
) WITHOUT ROWID;
CREATE INDEX quota_usage_by_expiry ON quota_usage (expires_at);

CREATE INDEX runs_by_owner ON runs (owner);

ALTER TABLE runs ADD COLUMN trace TEXT;  -- JSON

-- `turn_totals` for each five minutes of the last month.
CREATE TABLE turn_history (
    start INTEGER NOT NULL,
    state TEXT NOT NULL,
    bound REAL NOT NULL,
    turns INTEGER NOT NULL,
    seconds REAL NOT NULL,
    cost REAL NOT NULL,
    unpriced_calls INTEGER NOT NULL,
    PRIMARY KEY (start, state, bound)
) WITHOUT ROWID;
