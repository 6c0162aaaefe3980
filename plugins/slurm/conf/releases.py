"""Name the releases of Slurm that changed how the configuration files are read."""

from __future__ import annotations

import re
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.topology.faults import ERROR, WARNING


class Release(NamedTuple):
    """A major release of Slurm, such as 24.11. A later release compares as greater."""

    year: int
    month: int

    @classmethod
    def parse(cls, text: str) -> Release:
        """Find the release in a text such as `24.11` or `slurm-wlm 22.05.8`. Raise InputError if there is none."""
        found = re.search(r"(?<![0-9.])([0-9]{2})\.(0?[2-9]|1[0-2])(?![0-9])", text)
        if not found:
            raise InputError(f"expected a release such as 24.11, not {quoted(text)}")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.year}.{self.month:02d}"


OLDEST = Release(22, 5)  # the oldest that rverify supports
ASSUMED = Release(24, 11)  # the one to check against when none is given

# Each of these is the first release that behaves as its comment says.
ALL_FLAGS_MUST_MATCH = Release(23, 2)  # the lines of a GRES must agree in all Flags=, not only in those for masks
ANY_FILE_ONLY_ONCE = Release(23, 2)  # slurmd refuses a repeated File= for any GRES, not only for gpu and nic
CONFIGLESS_CLI_FILTER = Release(23, 2)  # a configless client without slurmd uses the controller's cli_filter.lua
CONFIGLESS_CLIENTS_INCLUDE = Release(23, 2)  # a command that fetches slurm.conf can follow an Include in it
EFFICIENCY_CORES_LEFT_OUT = Release(23, 2)  # slurmd counts only the performance cores of a hybrid CPU
GPU_ACCOUNTING = Release(23, 2)  # sacct has gres/gpuutil and gres/gpumem, under AutoDetect
MIG_AFTER_WHOLE_CARDS = Release(23, 2)  # AutoDetect lists MIG instances last
CONS_TRES_BY_DEFAULT = Release(23, 11)  # SelectType is select/cons_tres if absent, not select/linear
LEAST_LOADED_SHARDS = Release(23, 11)  # SelectTypeParameters takes LL_SHARED_GRES
NEAREST_GPU_FOR_EACH_TASK = Release(23, 11)  # --gpus-per-task looks at Cores= before the order of the lines
SHARDS_ON_MULTIPLE_FILES = Release(23, 11)  # shards leave a GPU with MultipleFiles= in one piece
EVERY_TYPE_DECLARED = Release(23, 11)  # typed shards in Gres= must cover every type of GPU on the node
SHARED_GPUS_ALWAYS_CHECKED = Release(24, 5)  # the controller checks Links= on any node with shards or MPS
CLOUD_SURVIVES_AUTODETECT = Release(24, 5)  # slurmctld starts although a State=CLOUD node has AutoDetect
LEAST_LINKED_GPUS_FIRST = Release(24, 5)  # by a bug, Links= gives most jobs the GPUs with the fewest links
SEVERAL_PROLOGS = Release(24, 5)  # Prolog= and Epilog= may be given more than once
WHOLE_SOCKETS = Release(24, 11)  # Cores= may not split a socket
ONE_SOCKET_OR_ALL = Release(25, 11)  # Cores= must be one socket or all of them


def or_assumed(release: Release | None) -> Release:
    """Return the release to check against: the given one, or else `ASSUMED`."""
    return release or ASSUMED


def has_feature(release: Release | None, since: Release) -> bool:
    """Return whether a release has a feature that was added in `since`.

    An unknown release is assumed to have it: a site that uses a new keyword presumably runs a Slurm that knows it.
    """
    return release is None or release >= since


def error_from(release: Release | None, since: Release) -> str:
    """Return the severity of a fault that Slurm refuses from `since` on. For an earlier release it is a warning."""
    return ERROR if or_assumed(release) >= since else WARNING


def error_before(release: Release | None, fixed_in: Release) -> str:
    """Return the severity of a fault that Slurm refuses before `fixed_in`. From then on it is a warning."""
    return ERROR if or_assumed(release) < fixed_in else WARNING
