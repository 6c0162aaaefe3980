"""Queue jobs again as they were: the work of `rverify rerun`.

    rerunner     which jobs are queued again, in what order, and after which others
    launch       call `rverify run` for one job, in that job's directory and environment
    successors   the job that has taken another's place, and what is left of a list

`store.saved_run` keeps what is needed for that, and explains why no job is queued twice. Start with `rerunner`.
"""
