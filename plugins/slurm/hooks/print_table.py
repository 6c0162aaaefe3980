"""Build a node's table for the TaskProlog afresh, and print it.

    python -I -m rverify.plugins.slurm.hooks.print_table NODE

The TaskProlog runs this when the table on the node has another version than it reads: after an upgrade, until the next
Prolog or health check. It runs as the job's user, so it writes nothing and never calls the controller.
"""

from __future__ import annotations

import json
import os
import sys

from rverify.plugins.slurm.conf.slurm_conf import SlurmConf, find_conf
from rverify.plugins.slurm.hooks.nic_choice import nic_choice
from rverify.plugins.slurm.hooks.node_check import node_config
from rverify.plugins.slurm.hooks.settings import HookSettings
from rverify.plugins.slurm.hooks.task_table import task_table
from rverify.plugins.slurm.hooks.wiring import task_prolog_settings_path
from rverify.topology.drivers.query import query_drivers


def main(host: str) -> None:
    """Print the table of `host` as JSON, under the settings of the hooks that slurm.conf names."""
    conf_path = find_conf(os.environ)
    if conf_path is None:
        sys.exit("rverify found no slurm.conf, so it cannot build the TaskProlog's table")
    settings = HookSettings.load(str(task_prolog_settings_path(SlurmConf(conf_path))))
    config = node_config(SlurmConf(settings.conf), host, settings.topology, query_drivers())
    json.dump(task_table(config, nic_choice(settings, config)), sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
