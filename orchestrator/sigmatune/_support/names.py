"""Names that methods, campaigns and reports share."""

LONG = "long"
"""The configuration that `[long]` describes: a time mean of a run from the model's own start."""
SHORT = "short"
"""The configuration that `[short]` describes: the final state of a run from a given start."""
