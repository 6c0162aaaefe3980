"""The code that runs on each broker of an instance, in Flux's Python.

    startup.py        the start-up tasks, which use the next six modules. Start reading here
    settings.py       decides from the configuration whether to restrict and verify
    origins.py        finds the broker's resources: in the parent's job, or on the node
    nesting.py        turns the R of a job into the R of the instance in it
    withheld.py       leaves out of that R the GPUs that are out of service
    verification.py   drains a rank that lacks what R gives it
    shell_plugin.py   assembles the Lua shell plugin for this node
    health.py         a process that monitors the GPUs
    takeover.py       drains nodes and starts the drain service, when sched-rverify is not loaded
    device_mapper.py  picks the device files of a job's GPUs, under device cgroups
    mapper_module.py  records whether that mapper is in force

A broker's start waits for these imports, so code that only some instances need is imported where it is used.
"""
