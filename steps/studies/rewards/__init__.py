"""Learn from rewards, in rounds of sampling, scoring and training."""
