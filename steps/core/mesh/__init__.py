"""The devices and hosts of a run: how JAX starts on them, and how they agree with each other."""
