"""Where runs are recorded. A journal keeps one append-only log per run, and knows nothing of what the entries mean."""
