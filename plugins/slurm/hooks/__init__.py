"""The scripts that slurmd runs on a node (health check, Prolog, TaskProlog, Epilog), and their installation.

The health check and the Prolog run as root. They drain or resume the node, and leave a table for the TaskProlog:

    __main__.py, run.py   one run of either. Start here
    node_check.py         compare the hardware with what Slurm offers of it
    driver_faults.py      decide whether a driver that gave no report is broken
    node_state.py         drain and resume the node
    node_jobs.py          find the jobs that held a GPU, and requeue the job that the Prolog stops
    controller.py         call scontrol within the time that the hook has left
    log.py                write to the hooks' log

They remember things from one run to the next, in the files that `node_files.py` lists:

    failed_cards.py       the GPUs that have failed, so that one that fails again stays out
    drained_errors.py     the Xids for which the node is drained, which an admin's resume clears
    given_gpus.py         the jobs that were last given each GPU

The TaskProlog is `../task_prolog.py`. It runs as the job's user before every task, and asks no driver:

    task_table.py         build its table of the node's GPUs and NICs. `table_format.py` has the keys
    nic_choice.py         which NICs the policy allows in that table
    print_table.py        build the table afresh, if another release left it
    bound_step.py         from a task's environment, work out which of the step's GPUs it gets
    task_order.py         match tasks with the GPUs next to their CPUs

`rverify slurm install` puts them in place:

    install.py            work out the files to write or remove
    scripts.py            the text of the four shell scripts, which also run the site's own
    conf_edits.py         name the scripts in slurm.conf, and undo that
    settings.py           `hooks.json`, which has the flags of `install`
    wiring.py             find the installed hooks, and lint's check that slurm.conf still runs them
    submission/           the Lua plugin that slurmctld and srun run when a job is submitted

This package may import `jobs` and the packages below it, but not click. Scripts that are installed at sites name this
package and `task_prolog.py`, so neither may move, and their arguments must keep working.
"""
