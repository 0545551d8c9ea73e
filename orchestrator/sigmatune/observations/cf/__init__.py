"""Interpretation of CF metadata: axes, horizontal grids, vertical levels and time records."""
