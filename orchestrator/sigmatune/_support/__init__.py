"""Errors, atomic I/O, TOML, durations and shared types."""
