-- What came in and was not admitted. It holds no message text, and only the newest rows are kept.
CREATE TABLE turned_away (
    number INTEGER PRIMARY KEY,
    time REAL NOT NULL,
    channel TEXT NOT NULL,
    outcome TEXT NOT NULL,      -- refused or ignored
    reason TEXT NOT NULL,
    address TEXT NOT NULL,
    sender TEXT NOT NULL
);

-- Requests that proved nothing, as counts: one row for each channel and cause.
CREATE TABLE strangers (
    channel TEXT NOT NULL,
    reason TEXT NOT NULL,
    count INTEGER NOT NULL,
    first_time REAL NOT NULL,
    time REAL NOT NULL,
    PRIMARY KEY (channel, reason)
) WITHOUT ROWID;
