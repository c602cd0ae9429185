"""State transforms, which are pure, and the pipelines that make them and their steps durable."""
