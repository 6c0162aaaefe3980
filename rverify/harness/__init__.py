"""The nested-allocation harness, and throw-away Flux instances and Slurm clusters to run it on."""
