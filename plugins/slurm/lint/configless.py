"""Warn that configless Slurm does not give rverify's hooks to the nodes.

slurmctld serves its own .conf files, the files that they include by a bare name, and cli_filter.lua. From 23.11 it also
serves a Prolog or Epilog, and from 25.11 a TaskProlog, but only one that is named without a folder. It never serves a
HealthCheckProgram, nor the settings file that the hooks read.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.topology.faults import WARNING, Fault

_HOOK_KEYS = ("prolog", "epilog", "taskprolog", "healthcheckprogram")


def configless_faults(conf: SlurmConf) -> Iterator[Fault]:
    """Yield a warning if nodes may fetch a slurm.conf that names rverify's hooks."""
    if not conf.has("slurmctldparameters", "enable_configless"):
        return
    folders = (os.path.dirname(line.values[key]) for key in _HOOK_KEYS for line in conf.lines_of(key))
    folder = next((folder for folder in folders if os.path.basename(folder) == "rverify"), None)
    if folder:
        text = (
            f"configless Slurm does not copy the hooks in {folder}, and a node that lacks them drains at its first job."
        )
        fix = "Copy that folder to the same path on every node, after each `rverify slurm install`, or share it"
        yield conf.lines_of("slurmctldparameters")[-1].fault("hooks-not-copied", f"{text} {fix}.", WARNING)
