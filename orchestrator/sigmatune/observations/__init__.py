"""Model output and target files, reduced to labelled vectors."""
