"""Running jobs: choosing the next one, one attempt of it, and what follows from how that attempt ended."""
