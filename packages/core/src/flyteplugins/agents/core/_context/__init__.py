"""What calls change in a run's `context=` or `deps=`: finding it, storing it, and making the same changes again."""
