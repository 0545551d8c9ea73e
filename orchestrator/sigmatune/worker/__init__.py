"""All that runs on a compute node: claim, run, classify the failure, reduce, record."""
