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
