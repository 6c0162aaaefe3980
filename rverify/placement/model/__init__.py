"""The records that all of placement shares: what jobs ask for and hold, what nodes offer, and what operators decide.

This is data, with its parsers and small pure functions. It makes no scheduling decision, reads no clock or file, and
imports nothing from the rest of `placement`.

    jobs
        request         what a job asks for, and what it is granted
        job             a request with its owner, priority and times
        job_use         what a running job has been measured to use
        gpu_requests    asking for GPUs by model or by fraction
        users           job owners and their GPU limits
        jobspecs        a Flux jobspec as a job
        job_options     the `--gpu-*` options in a jobspec
    nodes
        node            a node, the part of it that is offered, and its GPUs' condition
        node_table      nodes by rank and by host
        conditions      a GPU driver's readings as a GPU's condition
        identity        recognising a GPU after its id has changed
        renumbering     keeping running jobs on their cards when ids change
    operators
        policy          the keys of a policy file
        foreign_use     the limit on GPU memory that other programs may hold
        unknown_users   warnings about misspelled user names
        controls        drains, holds and pins
        settings        live settings, which override the policy
    mode dense
        mix             statistics of the jobs that have started

Start reading at `request`, and then `policy`.
"""
