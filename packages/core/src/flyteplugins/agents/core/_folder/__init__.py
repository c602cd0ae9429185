"""An agent's folder: scanning it, storing it and restoring it. Nothing here knows how a run takes its steps."""
