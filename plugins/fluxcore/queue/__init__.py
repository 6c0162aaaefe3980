"""The commands `run`, `jobs`, `wait`, `logs`, `cancel` and `rerun` under `--uri`: the batch queue, as Flux jobs.

There is no daemon and no state outside Flux. What rverify must remember of a job is in its jobspec.

A plain job is one Flux job. A list, or a job that may be run again, is several:

    placeholder   gives them one id. It is held, and ends as they do, so that other jobs can depend on it
    run           runs a command once. A list has one for each line, and a retry is another
    follow-up     depends on runs, and when they have ended, submits a retry or ends the placeholder

In the foreground, `rverify run` does the part of the follow-ups itself, and leaves one behind only if it is killed.

Each of these modules uses only those beside it and below it. Start reading at one_job.py.

    commands.py, rerun.py, why.py   `jobs`, `wait`, `logs` and `cancel`; `rerun`; `why`
    one_job.py, lists.py            `run` for a command, and for a list
    streams.py, signals.py          a job's input and output; the signals that `run` passes on
    catalog.py, folding.py          find Flux jobs, and put them together as the user submitted them
    request.py, instance.py         turn the options of `run` into a template, if the instance can obey them
    submitter.py, ending.py         submit Flux jobs; end them
    jobspecs.py, launch.py          write a jobspec; write the command in it
    flux_jobs.py                    read single Flux jobs
    records.py, names.py            what rverify keeps with a Flux job
    connection.py                   send requests to Flux

The others are programs of their own:

    relay.py                        the other end of a connection, in Flux's Python
    follow_up.py                    the command of a follow-up
    supervisor.py                   gives a run's command its grace period
    shutdown.py                     marks the running jobs when the instance shuts down, in Flux's Python
"""
