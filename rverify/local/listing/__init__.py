"""List the jobs of a state directory in every state: the work of `rverify jobs`. This takes no lock.

    rows          each job's row, from its record and from whether it is alive
    from_events   what the event log says of jobs that an earlier release kept no record of, or no GPUs

Start with `rows.list_jobs`.
"""
