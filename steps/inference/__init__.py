"""Use a finished model: evaluate it, score it on tasks, and sample from it."""
