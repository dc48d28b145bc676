-- The tokens of deferred replies, each until its reply is posted or it runs out.
CREATE TABLE discord_tokens (
    interaction_id TEXT PRIMARY KEY,
    sealed BLOB NOT NULL,       -- encrypted, since a deleted row lingers in the write-ahead log and in backups
    created_at REAL NOT NULL
) WITHOUT ROWID;
