"""Verify, place and bind GPU allocations under Flux and Slurm."""

__version__ = "0.1.0"
