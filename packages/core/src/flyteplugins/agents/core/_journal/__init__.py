"""Where runs are recorded: one append-only log for each run, in SQLite or on an object store."""
