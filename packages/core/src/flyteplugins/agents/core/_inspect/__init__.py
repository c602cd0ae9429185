"""Reads and manages recorded runs from outside them. `runs.Runs` is the public entry point."""
