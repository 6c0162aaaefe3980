"""The commands `run`, `jobs`, `wait`, `logs`, `cancel` and `rerun` under `--uri`: the batch queue, as Flux jobs.

There is no daemon and no state outside Flux. What rverify must remember of a job is in its jobspec (records.py).

A plain job is one Flux job. A list, or a job that may be run again, is several:

    placeholder   gives them one id. It is held, and ends as they do, so that other jobs can depend on it
    run           runs a command once. A list has one for each line, and a retry is another
    follow-up     depends on runs, and when they have ended, submits a retry or ends the placeholder (follow_up.py)

Only detached work has follow-ups. In the foreground, `rverify run` does their part itself.

    commands.py, rerun.py      `jobs`, `wait`, `logs`, `cancel` and `rerun`
    one_job.py, lists.py       `run`, with attach.py for a job's input and output
    catalog.py, flux_jobs.py   read Flux's jobs, and put them together as the user submitted them
    submitter.py               submits jobs, whose jobspecs come from request.py, jobspecs.py and launch.py
    connection.py              sends requests to Flux, through relay.py

Only relay.py runs in Flux's Python. supervisor.py and follow_up.py run in jobs. Start reading at one_job.py.
"""
