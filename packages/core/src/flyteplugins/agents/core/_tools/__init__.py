"""Functions and Flyte tasks as tools."""
