"""Load a finished model, sample from it, and score continuations."""
