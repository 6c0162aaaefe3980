"""Find the faults in a Slurm configuration that concern GPUs, for `rverify slurm lint`, `audit` and the hooks.

This package imports `conf` and `slurmd`, and no other part of the Slurm plugin. It opens no file and asks no daemon.

Start with `checks.lint`, which runs the rest. `syntax`, `select_parameters`, `overrides` and `configless` check the
files as a whole. For each node, `slurmd.acceptance` finds what Slurm refuses, `traps` finds mistakes that Slurm
accepts, `links` finds jobs on unlinked GPUs, `locality` finds tasks far from their GPUs, `hardware` compares with a
topology, and `policy_match` with a policy. docs/findings.md lists the codes.
"""
