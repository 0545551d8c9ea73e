"""Markov chain Monte Carlo samplers, and EPPES."""
