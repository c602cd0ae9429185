"""Kill agents that talk to a real model, and check what comes back."""
