"""A run and its steps: identity, replay and drift. Nothing here knows an SDK."""
