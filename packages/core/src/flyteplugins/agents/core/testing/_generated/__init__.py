"""Random agents, in terms that fit any SDK. A `Driver` builds them, and the suite runs them."""
