"""Convert between the file and message formats and the records of `placement` and `topology`.

Input: `policy_file`, `policy_flags`, `cluster_file` and `job_list`, which uses `spreadsheet` and `dates`. `sacct` reads
Slurm's accounting, which `sacct_replay` turns into a job list and `sacct_history` into a history. Output and exchange:
`events`, `messages`, `history` and `stored_controls`. Start with `cluster_file`, which shows in one page how a format
declares its keys and reads them.

This package may import `placement` and the layers below it. It reads the files that it is given, and talks to no
resource manager and no state directory.
"""
