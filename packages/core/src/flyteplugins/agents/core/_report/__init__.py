"""Turns a run's events into reports, log lines and spans."""
