"""Likelihoods of samples and time series."""
