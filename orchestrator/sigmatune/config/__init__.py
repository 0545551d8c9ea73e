"""The experiment file as data, and its cross-field validation."""
