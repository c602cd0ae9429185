"""The checks behind the generated scenarios: `four_ways` for an agent, and one module for each kind of deploy."""
