"""Score models on downstream tasks."""
