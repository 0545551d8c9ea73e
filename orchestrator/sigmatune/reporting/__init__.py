"""Showing a campaign in a terminal, as a dataset and as an HTML page."""
