"""Cut token caches into the sequences of a batch."""
