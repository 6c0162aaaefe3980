"""Answer `status`, `why` and `usage` for a Slurm cluster.

Start with `service.py`, which the commands call. `reporter.py` turns the controller's nodes and jobs into the same
records that rverify's own scheduler gives, and on a node `measured.py` adds the GPU drivers' readings.

Slurm stays the scheduler, so this package only reads: through `scontrol show`, `sacct` and the site's files. It may
import `hooks`, `jobs` and the packages below them, but not click.
"""
