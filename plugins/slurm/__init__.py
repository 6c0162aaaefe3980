"""The Slurm hooks and configuration tools."""
