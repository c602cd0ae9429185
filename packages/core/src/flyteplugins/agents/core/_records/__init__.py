"""What a run's log holds, and what it means. Nothing here reads or writes a store."""
