"""Slurm's configuration: read it as Slurm does, find its faults, and write it."""
