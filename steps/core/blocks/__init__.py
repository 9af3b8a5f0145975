"""The parts of one layer, and the `Context` in which they run."""
