"""Adapters for a user's own model: a program (`command`) or a Python function (`python`)."""
