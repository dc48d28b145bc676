-- Totals since the journal began. Erasing a run leaves them alone, so they only ever grow.
CREATE TABLE turn_totals (
    channel TEXT NOT NULL,
    state TEXT NOT NULL,        -- how the turns ended; empty for what was spent outside any turn
    bound REAL NOT NULL,        -- the least of turn_bounds that their time is within
    turns INTEGER NOT NULL,
    seconds REAL NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    tool_calls INTEGER NOT NULL,
    tool_errors INTEGER NOT NULL,
    PRIMARY KEY (channel, state, bound)
) WITHOUT ROWID;

CREATE TABLE turn_bounds (bound REAL PRIMARY KEY) WITHOUT ROWID;
INSERT INTO turn_bounds VALUES (0.1), (0.5), (1), (2.5), (5), (10), (30), (60), (120), (300), (900), (9e999);

-- One upsert inside the commit that ends a turn, over the records since the last ending.
-- Cancelling a parked run ends no turn: it has no `turn` record there, and counts only its calls.
CREATE TRIGGER count_turn AFTER INSERT ON records
WHEN new.type = 'state' AND json_extract(new.data, '$.state') IN ('completed', 'waiting', 'failed', 'cancelled')
BEGIN
    INSERT INTO turn_totals
    SELECT
        (SELECT channel FROM runs WHERE id = new.run_id),
        json_extract(new.data, '$.state'),
        (SELECT min(bound) FROM turn_bounds WHERE bound >= coalesce(seconds, 0)),
        seconds IS NOT NULL, coalesce(seconds, 0), input_tokens, output_tokens, tool_calls, tool_errors
    FROM (
        SELECT
            max(0, new.time - min(time) FILTER (WHERE type = 'turn')) AS seconds,
            total(json_extract(data, '$.usage[0]')) FILTER (WHERE type = 'reply') AS input_tokens,
            total(json_extract(data, '$.usage[1]')) FILTER (WHERE type = 'reply') AS output_tokens,
            count(*) FILTER (WHERE type = 'result') AS tool_calls,
            total(json_extract(data, '$.error')) FILTER (WHERE type = 'result') AS tool_errors
        FROM records
        WHERE run_id = new.run_id AND seq < new.seq AND seq > coalesce((
            SELECT seq FROM records
            WHERE run_id = new.run_id AND seq < new.seq AND type = 'state'
                AND json_extract(data, '$.state') NOT IN ('running', 'interrupted')
            ORDER BY seq DESC LIMIT 1
        ), 0)
    ) WHERE true
    ON CONFLICT DO UPDATE SET
        turns = turns + excluded.turns,
        seconds = seconds + excluded.seconds,
        input_tokens = input_tokens + excluded.input_tokens,
        output_tokens = output_tokens + excluded.output_tokens,
        tool_calls = tool_calls + excluded.tool_calls,
        tool_errors = tool_errors + excluded.tool_errors;
END;

CREATE TRIGGER count_compaction AFTER INSERT ON records WHEN new.type = 'compaction'
BEGIN
    INSERT INTO turn_totals
    SELECT channel, '', 9e999, 0, 0, json_extract(new.data, '$.usage[0]'), json_extract(new.data, '$.usage[1]'), 0, 0
    FROM runs WHERE id = new.run_id
    ON CONFLICT DO UPDATE SET
        input_tokens = input_tokens + excluded.input_tokens,
        output_tokens = output_tokens + excluded.output_tokens;
END;

CREATE INDEX posts_failed ON posts (channel) WHERE state = 'failed';
