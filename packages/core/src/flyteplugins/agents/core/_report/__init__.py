"""Showing a run to people and to other programs, from its events."""
