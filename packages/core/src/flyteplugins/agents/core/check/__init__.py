"""Checks a Flyte backend and a store. It has no Python API: run `python -m flyteplugins.agents.core.check --help`."""

__all__: list[str] = []
