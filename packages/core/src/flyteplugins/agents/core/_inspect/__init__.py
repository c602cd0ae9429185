"""Recorded runs, read and rearranged from outside: for the command line and for tests."""
