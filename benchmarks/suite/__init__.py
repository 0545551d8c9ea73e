"""Least-squares calibration problems with bounds, a start and stated noise, and peer methods.

Every output is divided by its stated noise, so the stated standard deviation is 1. It covers the
run and the target together. Unless a problem says otherwise, each contributes half of the variance.
"""
