"""A seeded crash storm against all five kinds of agent. Linux only. Run it from `tools/`: `python -m soak --help`."""
