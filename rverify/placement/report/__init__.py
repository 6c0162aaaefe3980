"""Build what people read about a cluster: its status, why jobs wait, when they should start, and who used the GPUs.

About the present, from an engine or its snapshot. Start reading at `status.py`.

    records.py         the records of `status` and `why`, which are also their JSON
    status.py          fills those records
    explain.py         why a waiting job waits
    awaited.py         the jobs that its reservation waits for
    sharing_advice.py  when `session_memory` would let it start
    forecast.py        when it should start
    locality.py        whether a job's GPUs are next to its cores
    missing_gpus.py    the GPUs that a job did not get, although it has their node whole
    use_findings.py    the warnings about a job that strays, outgrows its booking or sits idle
    overview.py        a status, cut down for a screen or a metrics scrape
    job_rows.py        the rows of `jobs`, which has the ended jobs too

About the past, for `rverify usage`:

    history.py         the jobs that have run, in one form for all resource managers
    meter.py           averages the GPU drivers' readings over each job's run
    usage.py           adds a history up by user, GPU or job type

Nothing here does I/O or changes the caller's engine. This package imports only the public modules of `schedule`, and
the layers below that. Tables and pictures are drawn in `cli/render`.
"""
