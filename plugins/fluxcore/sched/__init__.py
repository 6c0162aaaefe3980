"""`sched-rverify`: the placement engine (placement/schedule) behind Flux's scheduler protocol (RFC 27).

The engine decides, and knows nothing of Flux. This package turns Flux's messages into the engine's commands, and the
engine's decisions into responses. It runs in Flux's Python, as a broker module on rank 0, on one reactor thread.

Start reading at module.py, which lists the requests, and then scheduler.py, which connects the parts:

    the engine       engine_driver.py is the only way in. All else gets a read-only `EngineView`
    jobs             hello.py, alloc_requests.py, admission.py, deferred.py, preemptions.py, job_r.py, job_lookup.py
    nodes and GPUs   inventory.py, gpu_readings.py, parent_child.py, conditions.py
    use of the GPUs  job_watch.py
    the policy       policy_source.py, file_watch.py, admin_commands.py, affinity.py
    reporting        queries.py, event_log.py, estimates.py, usage_recorder.py
    the reactor      replies.py, timers.py, background.py

The module keeps nothing that a reload would lose: the job manager sends the jobs again, and the rest is in the KVS.
Job ids are strings in Flux's plain F58 form, such as "f3Ka". A name with `flux_id` is the same id as a `JobID`.
"""
