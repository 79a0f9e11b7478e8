"""Pictures of results. Each takes a result and optional axes, draws, and returns the axes."""
