"""The submission plugin of `slurm install --job-submit`: job_submit.lua for slurmctld, and cli_filter.lua for srun.

It turns `--gres=vram:20G` into shards, and refuses a job that no node could run. Each script is one file, which holds
the site's own script, the modules in `lua/`, and a table of the cluster's GPUs.

    lua/job_submit.lua   what happens to a job. Start here
    table.py             the table, from Slurm's files and the policy
    scripts.py           put a script together, and take the site's part out again
    conf_entries.py      add `lua` and `vram` to the lists in slurm.conf, and take them out again
    lua_support.py       whether this machine's Slurm can run Lua
    install.py           work out the files to write
    state.py, wiring.py  what was installed, and lint's check that it is loaded and up to date
"""
