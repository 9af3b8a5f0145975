"""Tune several settings at once, for a config, the arms of a ladder, or a table of runs."""
