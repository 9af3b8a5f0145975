"""Scaling laws: fits, IsoFLOP sweeps, and ladders that end in a verdict."""
