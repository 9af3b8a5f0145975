"""Send each token to its experts and back, with no token dropped."""
