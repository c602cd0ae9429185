"""Recorded runs, read and managed from outside. `runs.Runs` is the way in."""
