"""Warn of rverify's files that configless Slurm does not give to the nodes.

slurmctld serves its own .conf files, the files that they include by a bare name, and cli_filter.lua. From 23.11 it also
serves a Prolog or Epilog, and from 25.11 a TaskProlog, but only one that is named without a folder. It never serves a
HealthCheckProgram, nor the settings file that the hooks read.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.topology.faults import WARNING, Fault

_HOOK_KEYS = ("prolog", "epilog", "taskprolog", "healthcheckprogram")


def configless_faults(conf: SlurmConf, release: Release | None) -> Iterator[Fault]:
    """Yield a warning if machines may fetch a slurm.conf that names files of rverify's, and not get those."""
    if not conf.has("slurmctldparameters", "enable_configless"):
        return
    line = conf.lines_of("slurmctldparameters")[-1]
    folders = (os.path.dirname(hook.values[key]) for key in _HOOK_KEYS for hook in conf.lines_of(key))
    folder = next((folder for folder in folders if os.path.basename(folder) == "rverify"), None)
    if folder:
        text = f"configless Slurm does not copy the hooks in {folder}, and a node without them drains at its first job."
        fix = "Copy that folder to the same path on every node, after each `rverify slurm install`, or share it"
        yield line.fault("hooks-not-copied", f"{text} {fix}.", WARNING)

    included = [name for name in map(os.path.basename, conf.included) if name.startswith("rverify-")]
    since = releases.CONFIGLESS_CLIENTS_INCLUDE
    if included and releases.or_assumed(release) < since:
        text = f"before {since}, Slurm's commands fail on a configless machine without slurmd, which cannot Include"
        fix = "Run slurmd there, or give it a copy of the files"
        yield line.fault("include-not-copied", f"{text} {' or '.join(included)}. {fix}.", WARNING)
