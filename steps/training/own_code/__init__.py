"""Measure a user's own blocks, store their code with a run, and load it again."""
