"""Share one machine's GPUs without a daemon: the queue behind `rverify run` and `rverify.lease`.

The queue lives in a *state directory*. Its scheduler, the *ledger*, is run by whichever caller holds the directory's
lock. Liveness comes from the kernel (open pipes and sockets), so a job that is killed frees its GPUs without clean-up.

The modules here are what the commands call:

    run, command_list           `rverify run`, for one command and for a list
    lease                       `rverify.lease`
    job_queue                   the commands on jobs, which it hands to the next four
    listing                     `jobs`
    rerun                       `rerun`
    jobs                        `wait` and `logs`
    cancel                      `cancel`
    init                        `rverify init`
    calibrate                   `rverify calibrate`
    service                     `status`, `why`, `drain` and the other commands of an operator
    job_chain                   the jobs around a process, for `check`
    diagnosis                   what `doctor` and `check` learn from a state directory
    confinement_check           whether `enforce.devices` can be kept, for `init` and `doctor`

Both kinds of `run` share `runner`, the event loop; `job_runs`, which ends a command or runs it again; and `detach`.
`running_list` feeds a list's lines to the queue.

Each package below imports only from the packages that follow it:

    supervise   start a command, signal it, and wait for the processes that it leaves running
    client      one process's jobs, from their submission to their end
    ledger      one transaction: load, decide, save. Nothing else changes the queue
    confine     hide the device files of other GPUs from a job, for `enforce.devices`
    machine     GPU health from the drivers, and the GPUs that other state directories have allocated
    store       the files of a state directory, and their migrations
    liveness    the pipes and sockets that show which jobs are alive
    system      processes, signals, locks and files, as Linux offers them

Start with the docstring of `ledger`, which explains the protocol, and then read `run`.
"""
