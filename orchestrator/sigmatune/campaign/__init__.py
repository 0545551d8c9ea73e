"""Storage: the campaign directory, its versioned records and their migration."""
