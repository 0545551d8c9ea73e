"""A Gaussian-process emulator of model runs, and the search and the posterior that use it."""
