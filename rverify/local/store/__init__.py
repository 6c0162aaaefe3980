"""Read and write the files of a state directory, and check that they can be trusted.

    rules.json       the policy and the operator's controls    rules
    node.json        the topology                              stored_node
    ledger.json      the running and waiting jobs              stored_ledger, stored_jobs
    use.json         what each running job uses of the GPUs    use_file
    events.N.jsonl   the decisions that were made              event_log
    jobs/            each job's record and log                 job_files
    cancel/          the requests to end a job                 cancel_requests
    spare.N          room for a preemption on a full disk      spare_room
    history.sqlite   the jobs that have ended                  history

`layout` says where these lie in a group's directory, and `migrations` opens what an older release stored.

This package makes no scheduling decision, and imports only `liveness` and `system`. Start with `directory`.
"""
