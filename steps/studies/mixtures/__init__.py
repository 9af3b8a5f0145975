"""Search for the weights of a mixture, with small runs and a law that is fitted to them."""
