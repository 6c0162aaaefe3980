"""The plugins for flux-core: a scheduler, start-up tasks for each broker, a job shell plugin and submission options.

    load/      the files that Flux itself loads. The Python ones are thin entry points into the packages below
    install/   makes Flux find those files: `rverify flux env`, `flux install` and `flux start`
    broker/    runs on each broker: restricts its topology, verifies its rank, monitors its GPUs
    sched/     runs on rank 0: the scheduler module, sched-rverify
    drains/    runs on rank 0 under another scheduler: keeps jobs off lost, unhealthy and drained GPUs
    client/    runs in the user's commands, and talks to a running instance
    queue/     runs in the user's commands too: `run`, `jobs`, `wait`, `logs`, `cancel` and `rerun` under --uri

The modules beside this file define what those parts exchange: the `[rverify]` table of Flux's configuration, the keys
in the KVS, the files in a broker's rundir, and the nodes' GPU reports.

Flux runs plugins in its own Python, which has the `flux` bindings but none of rverify's dependencies. So whatever Flux
loads imports only the standard library, `flux` and rverify itself. The `rverify` command has the opposite problem, and
reaches the bindings through a helper process (client/service.py).

Start reading at load/tasks/rc1.d/rverify_tasks.py for a broker's start, at sched/module.py for scheduling, and at
load/shell/parts/plugin.lua for a task's environment.

"R" is Flux's resource set (RFC 20). A "child" is an instance that runs as a job of another, its "parent".
"""
