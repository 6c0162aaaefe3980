"""`status` and `why` for a Slurm cluster. Slurm stays the scheduler, so nothing here changes anything."""
