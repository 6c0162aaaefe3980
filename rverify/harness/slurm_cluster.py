"""A throw-away Slurm cluster: real daemons, with device files in place of GPUs.

    with SlurmCluster("node.xml") as cluster:
        cluster.run("srun", "--gres=gpu:1", "printenv", "CUDA_VISIBLE_DEVICES")

The cluster lives in namespaces of its own. Its network has only loopback, so several clusters can use the same ports at
once. Its processes all end when the first one does.
"""

from __future__ import annotations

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
from rverify.base.text import natural_key
from rverify.harness.sandbox import Sandbox
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.conf.hostnames import expand
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.generate.cluster_conf import ClusterConf, Options
from rverify.plugins.slurm.generate.site.site_conf import SiteConf
from rverify.plugins.slurm.hooks.install import hook_files
from rverify.plugins.slurm.hooks.settings import HookSettings
from rverify.plugins.slurm.hooks.submission.install import PluginFiles, PluginOptions
from rverify.plugins.slurm.lint.select_parameters import DEFAULT_RESOURCE
from rverify.plugins.slurm.slurmd.line_order import LineOrder
from rverify.topology.directory import TopologyDirectory
from rverify.topology.model import Topology
from rverify.topology.reader import load_topology

PREFIX_VARIABLE = "RVERIFY_SLURM_PREFIX"
_CONTROLLER_PORT = 6817
_FIRST_NODE_PORT = 7000
_DEVICE_MAJOR = 60  # set aside for local use, so no real driver answers
_FIRST_RENDER_MINOR = 128
_CGROUPS = Path("/sys/fs/cgroup/devices")
_CGROUP_PLUGIN_CAN_BE_DISABLED = Release(24, 5)
# The supervisor runs in the first two namespaces, where clients join it. The others are for the daemons and their jobs.
_UNSHARE_NETWORK = ("unshare", "--net", "--uts")
_UNSHARE_PROCESSES = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
_MUNGE_FILES = {"key-file": "key", "socket": "socket", "pid-file": "pid", "log-file": "log", "seed-file": "seed"}
_SETTINGS = (
    "ClusterName=rverify",
    "SlurmctldHost=localhost(127.0.0.1)",
    f"SlurmctldPort={_CONTROLLER_PORT}",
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
    """A Slurm cluster with the files that `rverify slurm gres-conf` gives. Use it in a `with` block, as root.

    RVERIFY_SLURM_PREFIX names a Slurm that is not on PATH.

    Args:
        topology: one hwloc XML file for all nodes, a mapping from host to file, or a directory of HOST.xml.
        policy: the policy from which gres.conf is generated.
        nodes: the number of nodes if `topology` is one file. They are named node0, node1, ...
        constrain_devices: confine jobs with a device cgroup.
        hooks: install rverify's health check, Prolog, TaskProlog and Epilog.
        job_submit: install rverify's submission plugin, made from `policy`.
        settings: keys of slurm.conf to override.
        node: keys of its NodeName lines to override.
        gres: a text to use as gres.conf, with {dev} for the folder of device files.
    """

    _PROGRAMS: tuple[str, ...] = ("slurmctld", "slurmd", "srun", "munged", "unshare", "nsenter", "ip")

    def __init__(
        self,
        topology: FilePath | Mapping[str, FilePath],
        *,
        policy: Policy | Mapping[str, Any] | None = None,
        nodes: int = 2,
        constrain_devices: bool = False,
        hooks: bool = False,
        job_submit: bool = False,
        settings: Mapping[str, str] | None = None,
        node: Mapping[str, str] | None = None,
        gres: str | None = None,
    ) -> None:
        super().__init__("Slurm")
        self._xml_paths = _xml_path_by_host(topology, nodes)
        self.hosts = list(self._xml_paths)
        self.version = Release(0, 0)  # known once the cluster has started
        loaded = {path: load_topology(path) for path in set(self._xml_paths.values())}
        self._topologies = {host: loaded[path] for host, path in self._xml_paths.items()}
        self._policy = policy if isinstance(policy, Policy) else Policy.from_dict(policy or {})
        self._constrain_devices = constrain_devices
        self._hooks = hooks
        self._job_submit = job_submit
        self._settings = settings or {}
        self._node_settings = node or {}
        self._gres = gres
        self._cgroup: Path | None = None

    @classmethod
    def missing(cls, constrain_devices: bool = False) -> str | None:
        """Return why a cluster cannot be started here, or None if it can."""
        absent = [program for program in cls._PROGRAMS if not shutil.which(program, path=_search_path())]
        if absent:
            return f"a Slurm cluster needs {', '.join(absent)}"
        if os.geteuid():
            return "a Slurm cluster needs root"
        if subprocess.run([*_UNSHARE_NETWORK, *_UNSHARE_PROCESSES, "true"], capture_output=True).returncode:
            return "a Slurm cluster needs namespaces, which this container does not allow"
        if constrain_devices and not os.access(_CGROUPS / "tasks", os.W_OK):
            return "ConstrainDevices needs a writable cgroup v1 devices controller here"
        return None

    @property
    def conf(self) -> Path:
        """The path of the cluster's slurm.conf."""
        return self.folder / "slurm.conf"

    def node_xml(self, host: str) -> Path:
        """Return the file that stands for a node's hardware. Change it to take a GPU away."""
        return self.folder / "xml" / f"{host}.xml"

    def command(self, *words: object) -> list[str]:
        """Return the command line that runs `words` in the cluster's network. Run it with the environment `env`."""
        command = super().command(*words)
        if self._process is None:
            return command
        return ["nsenter", f"--target={self._process.pid}", "--net", "--uts", *command]

    def node_states(self) -> list[str]:
        """Return each node's state as `sinfo` prints it, in the order of `hosts`."""
        words = self.run("sinfo", "-h", "-N", "-o", "%N %T", check=False).stdout.split()
        states = dict(zip(words[::2], words[1::2]))
        # Backfill adds a - to a node that it has plans for, at a time of its own.
        return [states[host].rstrip("-") for host in self.hosts if host in states]

    def stop(self) -> None:
        """Kill the daemons and every job, and remove the cluster's cgroups."""
        super().stop()
        if self._cgroup and self._cgroup.exists():
            self.wait_until(self._remove_cgroup, "its cgroups to empty")

    def _shut_down(self, process: subprocess.Popen[str]) -> None:
        """Tell the supervisor to kill the daemons at once, since none of their state is kept."""
        process.terminate()
        process.communicate()

    def _start(self) -> None:
        if reason := self.missing(self._constrain_devices):
            raise UnavailableError(reason)
        self.folder.chmod(0o755)  # munge insists
        for name in ("dev", "xml", "state", "cgroup/devices"):
            (self.folder / name).mkdir(parents=True)
        for host, path in self._xml_paths.items():
            shutil.copyfile(path, self.node_xml(host))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "FLUX_URI"))}
        self.env = {**inherited, "PATH": _search_path(), "SLURM_CONF": str(self.conf)}

        # The configuration depends on Slurm's release, but `slurmd -V` may need a slurm.conf, so write a stub first.
        self.conf.write_text("ClusterName=rverify\nSlurmctldHost=localhost\n")
        self.version = Release.parse(self.out("slurmd", "-V"))
        self._write_config()

        if self._constrain_devices:
            self._cgroup = _own_cgroup() / self.folder.name
            self._cgroup.mkdir()
        cgroups = [self._cgroup] if self._cgroup else []
        self._spawn([*_UNSHARE_PROCESSES, "sh", "-ec", self._script()], wrapper=_UNSHARE_NETWORK, directories=cgroups)
        self.wait_until(self._is_settled, "the nodes to register")
        # Without --enable-multiple-slurmd every node registers, but Slurm can then reach only the first.
        if "Duplicated NodeHostName" in self.log():
            raise UnavailableError("several nodes on one machine need a Slurm built with --enable-multiple-slurmd")

    def _is_settled(self) -> bool:
        """Tell whether every node has registered and responds. Raise an error if a daemon has given up."""
        if fatal := re.search(r"fatal: .*|slurmd initialization failed", self.log()):
            raise UnavailableError(f"Slurm did not start: {fatal[0]}")
        if not self._controller_listens():
            return False  # `sinfo` would sleep for a second or more before it tried again
        states = self.node_states()
        is_any_silent = any(state.startswith("unk") or "*" in state for state in states)
        return len(states) == len(self.hosts) and not is_any_silent

    def _controller_listens(self) -> bool:
        """Look for slurmctld's port among the sockets of the cluster's network."""
        if self._process is None or self._process.poll() is not None:
            raise UnavailableError(f"Slurm did not start\n{self._log_tail()}")
        if any(key.lower() == "slurmctldport" for key in self._settings):
            return True  # the caller chose another port, so let `sinfo` find out
        tables = Path(f"/proc/{self._process.pid}/net").glob("tcp*")  # for IPv4 and IPv6
        return any(f":{_CONTROLLER_PORT:04X} " in table.read_text() for table in tables)

    def _write_config(self) -> None:
        """Write slurm.conf, gres.conf, cgroup.conf, the hooks and munge's key."""
        order = LineOrder(by_priority=self._constrain_devices or self._hooks, by_cores=self._constrain_devices)
        options = Options(self.version, files_of=self._device_files, order=order)
        generated = ClusterConf(self._topologies, self._policy, SiteConf(), options)
        lines = [
            *self._setting_lines(generated),
            *self._node_lines(generated),
            "PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP",
        ]
        self.conf.write_text("".join(f"{line}\n" for line in lines))
        gres_conf = generated.printed().text() if self._gres is None else self._gres.format(dev=self.folder / "dev")
        (self.folder / "gres.conf").write_text(gres_conf)
        (self.folder / "cgroup.conf").write_text(self._cgroup_conf())
        if self._hooks:
            self._write_hooks()
        if self._job_submit:
            plugin = PluginFiles(str(self.conf), files={}, unedited={})
            plugin.install(PluginOptions(self._policy, self._topologies), self.env)
            _write_files(plugin.files, 0o644)
        munge_key = self.folder / "munge.key"
        munge_key.write_bytes(os.urandom(128))
        munge_key.chmod(0o600)

    def _setting_lines(self, generated: ClusterConf) -> list[str]:
        """Return slurm.conf's general lines: the sandbox's own, then what the GPUs need, then the caller's."""
        own = dict(line.format(folder=self.folder).split("=", 1) for line in _SETTINGS)
        needed = {setting.key: ",".join(setting.entries) for setting in (generated.gres_types, *generated.settings)}
        # A test's jobs name no memory, and so would each take all of a node's.
        parameters = needed.get("SelectTypeParameters", DEFAULT_RESOURCE)
        needed["SelectTypeParameters"] = parameters.replace(DEFAULT_RESOURCE, "CR_Core")
        needed["TaskPlugin"] = "task/cgroup" if self._constrain_devices else "task/none"
        return [f"{key}={value}" for key, value in {**own, **needed, **self._settings}.items()]

    def _node_lines(self, generated: ClusterConf) -> list[str]:
        """Return the generated NodeName lines, with every node on this machine at a port of its own."""
        lines = []
        first_port = _FIRST_NODE_PORT
        for line in generated.node_lines:
            values = dict(word.split("=", 1) for word in line.split())
            last_port = first_port + len(expand(values["NodeName"])) - 1
            ports = f"[{first_port}-{last_port}]"
            values.update(NodeHostname="localhost", NodeAddr="127.0.0.1", Port=ports, RealMemory="1000")
            values.update(self._node_settings)
            lines.append(" ".join(f"{key}={value}" for key, value in values.items()))
            first_port = last_port + 1
        return lines

    def _cgroup_conf(self) -> str:
        if self._constrain_devices:
            return f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={self.folder}/cgroup\nConstrainDevices=yes\n"
        return "CgroupPlugin=disabled\n" if self.version >= _CGROUP_PLUGIN_CAN_BE_DISABLED else ""

    def _write_hooks(self) -> None:
        settings = HookSettings(
            state_dir=str(self.folder / "tables"),
            log=str(self.folder / "hooks.log"),
            topology=str(self.folder / "xml"),
        )
        _write_files(hook_files(str(self.conf), settings, self.env["PATH"]), 0o755)

    def _device_files(self, node: Topology) -> dict[int, list[str]]:
        """Return the stand-in device files of each GPU, by id.

        They are dev/nvidiaID for any vendor, unless NVIDIA's driver has its own names on record, as it does for MIG.
        """
        has_recorded_names = any(gpu.device_files for gpu in node.gpus if gpu.vendor == "nvidia")
        files = {}
        for gpu in node.gpus:
            if has_recorded_names and gpu.device_files:
                paths = list(gpu.device_files)
            elif has_recorded_names and gpu.vendor != "nvidia":
                paths = [f"/dev/dri/renderD{_FIRST_RENDER_MINOR + gpu.id}"]
            else:
                paths = [f"/dev/nvidia{gpu.id}"]
            files[gpu.id] = [f"{self.folder}/dev/{_relative_to_dev(path)}" for path in paths]
        return files

    def _script(self) -> str:
        """Return the shell script that is the first process of the cluster: it sets up and starts the daemons."""
        lines = [
            "exec 3>&1 >&2",  # all output goes to the log, but for the line that `_spawn` waits for
            "ip link set lo up",
            "ip address add 127.0.0.2/8 dev lo",  # name lookups fail while 127.0.0.1 is the only address
            "echo localhost > /proc/sys/kernel/hostname",
            # `rverify run` keeps a job's state here under its id, and every cluster counts its jobs from 1.
            "mkdir -p -m 700 /tmp/rverify-0",
            "mkdir -m 700 job-state",
            "mount --bind job-state /tmp/rverify-0",
            "mount -t tmpfs tmpfs dev",  # the temporary directory may forbid device files
        ]
        device_files = set()
        for node in self._topologies.values():
            for files in self._device_files(node).values():
                device_files.update(files)
        for minor, file in enumerate(sorted(device_files, key=natural_key)):
            lines.append(f"mkdir -p {quote(os.path.dirname(file))}")
            lines.append(f"mknod -m 666 {quote(file)} c {_DEVICE_MAJOR} {minor}")
        if self._cgroup:
            lines.append(f"mount --bind {quote(str(self._cgroup))} cgroup/devices")

        munge_options = " ".join(f'--{option}="$PWD/munge.{name}"' for option, name in _MUNGE_FILES.items())
        lines.append(f"munged --force {munge_options}")
        lines.append("slurmctld -D </dev/null 3>&- &")
        lines += [f"slurmd -D -N {quote(host)} </dev/null 3>&- &" for host in self.hosts]
        lines.append("echo started >&3")
        lines.append("read -r _")  # when this shell ends, the kernel kills the rest of its PID namespace
        return "\n".join(lines)

    def _remove_cgroup(self) -> bool:
        """Remove those of the cluster's cgroups that are empty, and tell whether all are gone."""
        assert self._cgroup is not None
        shutil.rmtree(self._cgroup, ignore_errors=True)  # a cgroup's files cannot be unlinked, and need not be
        return not self._cgroup.exists()


def _write_files(files: Mapping[Path, str | None], mode: int) -> None:
    for path, text in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text or "")
        path.chmod(mode)


def _own_cgroup() -> Path:
    """Return the directory of this process's cgroup in the v1 devices controller."""
    found = re.search(r"^[0-9]+:devices:/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    return _CGROUPS / found[1] if found else _CGROUPS


def _relative_to_dev(path: str) -> str:
    """Strip /dev/ and any `..` from a path, so that no dump can make a file outside the cluster's own folder."""
    return os.path.normpath(f"/{path.lstrip('/')}").removeprefix("/dev/").lstrip("/")


def _xml_path_by_host(topology: FilePath | Mapping[str, FilePath], nodes: int) -> dict[str, str]:
    if isinstance(topology, Mapping):
        return {host: os.fspath(path) for host, path in topology.items()}
    if os.path.isdir(topology):
        return {host: os.path.join(topology, f"{host}.xml") for host in TopologyDirectory(topology)}
    return {f"node{number}": os.fspath(topology) for number in range(nodes)}


def _search_path() -> str:
    """Return a PATH that has Slurm's daemons, with those under RVERIFY_SLURM_PREFIX first."""
    prefix = os.environ.get(PREFIX_VARIABLE)
    preferred = [f"{prefix}/bin", f"{prefix}/sbin"] if prefix else []
    return ":".join([*preferred, os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
