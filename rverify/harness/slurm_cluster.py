"""A throw-away Slurm cluster: real daemons, with device files in place of GPUs.

    with SlurmCluster("node.xml") as cluster:
        cluster.run("srun", "--gres=gpu:1", "printenv", "CUDA_VISIBLE_DEVICES")

It lives in namespaces of its own: its network has only loopback, and its processes end when the first one does.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from shlex import quote
from typing import Any

from rverify.base.errors import UnavailableError
from rverify.base.files import FilePath
from rverify.harness.sandbox import Sandbox
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.config.gres_conf import gres_conf, kind_of
from rverify.plugins.slurm.hooks.install import hook_files
from rverify.plugins.slurm.hooks.settings import HookSettings
from rverify.topology.reader import load_topology

PREFIX_VARIABLE = "RVERIFY_SLURM_PREFIX"
_PROGRAMS = ("slurmctld", "slurmd", "srun", "munged", "unshare", "nsenter", "ip")
_DEVICE_MAJOR = 60  # set aside for local use, so no real driver answers
_CGROUPS = Path("/sys/fs/cgroup/devices")
_UNSHARE = ("unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
_MUNGE_FILES = {"key-file": "key", "socket": "socket", "pid-file": "pid", "log-file": "log", "seed-file": "seed"}
_SETTINGS = (
    "ClusterName=rverify",
    "SlurmctldHost=localhost(127.0.0.1)",
    "SlurmUser=root",
    "SlurmdUser=root",
    "AuthInfo=socket={folder}/munge.socket",
    "StateSaveLocation={folder}/state",
    "SlurmdSpoolDir={folder}/spool.%n",
    "SlurmdPidFile={folder}/%n.pid",
    "SlurmctldPidFile={folder}/pid",
    "MailProg=/bin/true",
    "ProctrackType=proctrack/linuxproc",
    "MpiDefault=none",
    "ReturnToService=2",
    "KillWait=2",
    "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0",
    "SlurmdParameters=config_overrides",
)


class SlurmCluster(Sandbox):
    """Nodes node0, node1, ... with the gres.conf that `rverify slurm gres-conf` gives for the topology and policy.

    `settings` and `node` override keys of slurm.conf and of its NodeName line; `gres` replaces gres.conf, with {dev}
    for the folder of device files. `hooks` installs rverify's. RVERIFY_SLURM_PREFIX names a Slurm that is not on PATH.
    """

    def __init__(
        self,
        topology: FilePath,
        *,
        policy: Policy | Mapping[str, Any] | None = None,
        nodes: int = 2,
        constrain_devices: bool = False,
        hooks: bool = False,
        settings: Mapping[str, str] | None = None,
        node: Mapping[str, str] | None = None,
        gres: str | None = None,
    ) -> None:
        super().__init__("Slurm")
        self.hosts = [f"node{number}" for number in range(nodes)]
        self.version = (0, 0)
        self._source, self._topology = topology, load_topology(topology)
        self._policy = policy if isinstance(policy, Policy) else Policy.from_dict(policy or {})
        self._constrain, self._hooks = constrain_devices, hooks
        self._settings, self._node, self._gres = settings or {}, node or {}, gres
        self._cgroup: Path | None = None

    @staticmethod
    def missing(constrain_devices: bool = False) -> str | None:
        """Why a cluster cannot be started here, if it cannot."""
        absent = [program for program in _PROGRAMS if not shutil.which(program, path=_search_path())]
        if absent:
            return f"a Slurm cluster needs {', '.join(absent)}"
        if os.geteuid():
            return "a Slurm cluster needs root"
        if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
            return "a Slurm cluster needs namespaces, which this container does not allow"
        if constrain_devices and not os.access(_CGROUPS / "tasks", os.W_OK):
            return "ConstrainDevices needs a writable cgroup v1 devices controller here"
        return None

    @property
    def conf(self) -> Path:
        return self.folder / "slurm.conf"

    def node_xml(self, host: str) -> Path:
        """The file that stands for a node's hardware. Change it to take a GPU away."""
        return self.folder / "xml" / f"{host}.xml"

    def command(self, *words: object) -> list[str]:
        inside = ["nsenter", f"--target={self._process.pid}", "--net", "--uts"] if self._process else []
        return [*inside, *super().command(*words)]

    def node_states(self) -> list[str]:
        return self.run("sinfo", "-h", "-N", "-o", "%T", check=False).stdout.split()

    def stop(self) -> None:
        super().stop()
        if self._cgroup and self._cgroup.exists():
            self.wait_until(self._remove_cgroup, "its cgroups to empty")

    def _start(self) -> None:
        if reason := self.missing(self._constrain):
            raise UnavailableError(reason)
        self.folder.chmod(0o755)  # munge insists
        for name in ("dev", "xml", "state", "cgroup/devices"):
            (self.folder / name).mkdir(parents=True)
        for host in self.hosts:
            shutil.copyfile(self._source, self.node_xml(host))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "FLUX_URI"))}
        self.env = {**inherited, "PATH": _search_path(), "SLURM_CONF": str(self.conf)}
        self.conf.write_text("ClusterName=rverify\nSlurmctldHost=localhost\n")
        major, minor = re.findall("[0-9]+", self.out("slurmd", "-V"))[:2]
        self.version = (int(major), int(minor))
        self._write_config()
        self._spawn([*_UNSHARE, "sh", "-ec", self._script()])
        self.wait_until(self._is_settled, "the nodes to register")

    def _is_settled(self) -> bool:
        if fatal := re.search(r"fatal: .*", self.log()):
            raise UnavailableError(f"Slurm did not start: {fatal[0]}")
        states = self.node_states()
        return len(states) == len(self.hosts) and not any(state.startswith("unk") or "*" in state for state in states)

    def _write_config(self) -> None:
        folder, hosts = self.folder, f"node[0-{len(self.hosts) - 1}]"
        files = {gpu.id: folder / f"dev/nvidia{gpu.id}" for gpu in self._topology.gpus}
        generated = gres_conf(kind_of(self._topology, self._policy, self.hosts[0]), None, files=files)
        needed = dict(line.split("=", 1) for line in generated.slurm_conf[:-1])
        if self.version < (23, 11) or "SelectTypeParameters" not in needed:
            needed["SelectTypeParameters"] = "CR_Core"
        settings = {
            **dict(line.format(folder=folder).split("=", 1) for line in _SETTINGS),
            **needed,
            "TaskPlugin": "task/cgroup" if self._constrain else "task/none",
            **self._settings,
        }
        node = {
            "NodeName": hosts,
            "NodeHostname": "localhost",
            "NodeAddr": "127.0.0.1",
            "Port": f"[7000-{6999 + len(self.hosts)}]",
            "RealMemory": "1000",
            **dict(word.split("=", 1) for word in generated.slurm_conf[-1].split()[1:]),
            **self._node,
        }
        lines = [f"{key}={value}" for key, value in settings.items()]
        lines.append(" ".join(f"{key}={value}" for key, value in node.items()))
        lines.append("PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP")
        self.conf.write_text("".join(f"{line}\n" for line in lines))
        (folder / "gres.conf").write_text(
            generated.text() if self._gres is None else self._gres.format(dev=folder / "dev")
        )
        constrained = f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\nConstrainDevices=yes\n"
        (folder / "cgroup.conf").write_text(
            constrained if self._constrain else "CgroupPlugin=disabled\n" * (self.version >= (24, 5))
        )
        if self._hooks:
            hooks = HookSettings(str(folder / "tables"), str(folder / "hooks.log"), str(folder / "xml"))
            for path, text in hook_files(str(self.conf), hooks, self.env["PATH"]).items():
                path.parent.mkdir(exist_ok=True)
                path.write_text(text or "")
                path.chmod(0o755)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)

    def _script(self) -> str:
        lines = [
            "exec 3>&1 >&2",
            "ip link set lo up",
            "ip address add 127.0.0.2/8 dev lo",  # name lookups fail while 127.0.0.1 is the only address
            "echo localhost > /proc/sys/kernel/hostname",
            "mount -t tmpfs tmpfs dev",  # the temporary directory may forbid device files
            *(f"mknod -m 666 dev/nvidia{gpu.id} c {_DEVICE_MAJOR} {gpu.id}" for gpu in self._topology.gpus),
        ]
        if self._constrain:
            own = re.search(r"^[0-9]+:devices:/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
            self._cgroup = _CGROUPS / (own[1] if own else "") / self.folder.name
            self._cgroup.mkdir()
            lines.append(f"mount --bind {quote(str(self._cgroup))} cgroup/devices")
        munge = " ".join(f'--{option}="$PWD/munge.{name}"' for option, name in _MUNGE_FILES.items())
        lines += [f"munged --force {munge}", "slurmctld -D </dev/null 3>&- &"]
        lines += [f"slurmd -D -N {host} </dev/null 3>&- &" for host in self.hosts]
        return "\n".join([*lines, "echo started >&3", "cat >/dev/null"])

    def _remove_cgroup(self) -> bool:
        assert self._cgroup is not None
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        return not self._cgroup.exists()


def _search_path() -> str:
    prefix = os.environ.get(PREFIX_VARIABLE)
    own = [f"{prefix}/bin", f"{prefix}/sbin"] if prefix else []
    return ":".join([*own, os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
