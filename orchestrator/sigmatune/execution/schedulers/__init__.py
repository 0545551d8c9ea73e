"""The batch schedulers: Slurm and PBS Pro."""
