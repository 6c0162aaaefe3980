"""Take one process's jobs through a ledger, from their submission to their end.

    queue_client           submit jobs, keep them in step with the ledger, and build their environment
    poller                 decide when the next transaction is due
    watcher                compare the jobs' use of the GPUs with their bookings
    caller_policy          split the caller's policy flags into its own and the machine's
    node_choice            choose the topology
    enclosing_job          find the job that the caller itself runs in
    outer_environment      undo the masks of an enclosing job that has no GPUs
    confinement            decide whether a job is confined, and refuse one that cannot be
    confined_environment   the variables of a confined job
    lookup                 find the state directory that has a given job

This package changes the queue only through the transactions of `ledger`, and starts no command. Start with
`queue_client`.
"""
