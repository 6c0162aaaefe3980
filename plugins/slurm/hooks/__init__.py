"""The scripts that slurmd runs on a node (health check, Prolog, TaskProlog, Epilog), and their installation.

Start with `run.py`, which checks a node as root, drains or resumes it, and leaves a table for `../task_prolog.py`.
`node_check.py` finds the faults, and `node_files.py` lists what the hooks remember on a node.
`install.py` works out the files that put the hooks in place, and `wiring.py` checks that slurm.conf still runs them.
`submission` has the Lua plugin that slurmctld and srun run when a job is submitted.

This package may import `jobs` and the packages below it, but not click. Scripts that are installed at sites name this
package and `task_prolog.py`, so neither may move, and their arguments must keep working.
"""
