"""Before a user's own parts are trained, try them on a few rows with noisy weights."""
