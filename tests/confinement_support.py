"""What the tests of `enforce.devices` share: a made-up /dev, and a job that says what it can open there."""

import json
import os
import shlex
import stat
import subprocess
import sys

import pytest
from container_support import Container
from support import RVERIFY, write

from rverify.local.confine.plan import why_no_namespaces

CONFINING = {"enforce": {"devices": True}}
_UNUSED_MAJOR = 60  # Linux keeps it for local use, so no driver is behind it

# Root becomes an ordinary user of a user namespace. It has no capability, and still owns the test's files.
AS_A_USER = ("unshare", "--map-user=1000", "--map-group=1000")

# It prints one line of JSON: the made-up device files that it can open, its masks, and its job's id.
REPORT = f"""
import errno, json, os, stat
opens = []
for folder, folders, names in os.walk("/dev"):
    folders[:] = set(folders) - {{".rverify", "shm", "pts"}}
    for path in (os.path.join(folder, name) for name in names):
        try:
            info = os.stat(path)
            if stat.S_ISCHR(info.st_mode) and os.major(info.st_rdev) == {_UNUSED_MAJOR}:
                os.open(path, os.O_RDWR)
        except OSError as error:
            if error.errno == errno.ENXIO:
                opens.append(path[len("/dev/"):])
env = {{name: value for name, value in os.environ.items() if "VISIBLE" in name or name.startswith(("ZE_A", "CUDA_M"))}}
print(json.dumps({{"opens": sorted(opens), "env": env, "job": os.environ.get("RVERIFY_JOB_ID")}}), flush=True)
"""
REPORTER = (sys.executable, "-S", "-c", REPORT)

_SETUP = """
mkdir {new}; mount -t tmpfs -o mode=755 tmpfs {new}; cd {new}
cp -a /dev/null /dev/zero /dev/full /dev/urandom /dev/tty /dev/ptmx .
mkdir pts shm
mount --rbind /dev/pts pts
mount -t tmpfs -o mode=1777 tmpfs shm
ln -s /proc/self/fd fd; ln -s fd/0 stdin; ln -s fd/1 stdout
mount --no-mtab --move {new} /dev
mount --make-rshared /"""


def skip_without_namespaces():
    if cause := why_no_namespaces():
        pytest.skip(cause)


class Host(Container):
    """A mount namespace with a /dev of its own. Its mounts are shared among themselves, as under systemd."""

    def __init__(self, folder):
        if os.geteuid() != 0:
            pytest.skip("needs root, to make device files")
        if subprocess.run([*AS_A_USER, "unshare", "--map-current-user", "--mount", "true"]).returncode:
            pytest.skip("needs the right to make user namespaces")
        super().__init__("--mount", setup=_SETUP.format(new=shlex.quote(str(folder / "new-dev"))))
        self.folder = folder
        self.dev = f"/proc/{self._holder.pid}/root/dev"
        self.prefix = ()  # the words before each `rverify`
        self._minors = {}

    def add_devices(self, *paths, mode=0o666, group=0, same_as=None):
        """Make device files, each with a number of its own unless it is to be the same as another."""
        for path in paths:
            minor = self._minors.setdefault(same_as or path, len(self._minors))
            file = f"{self.dev}/{path}"
            os.makedirs(os.path.dirname(file), exist_ok=True)
            os.mknod(file, stat.S_IFCHR, os.makedev(_UNUSED_MAJOR, minor))
            os.chown(file, 0, group)
            os.chmod(file, mode)

    def add_link(self, path, target):
        os.makedirs(os.path.dirname(f"{self.dev}/{path}"), exist_ok=True)
        os.symlink(target, f"{self.dev}/{path}")

    def words_to_enter_a_copy(self):
        """Return the words that run a command in a new namespace with the same device files at the top of /dev."""
        setup = _SETUP.format(new=shlex.quote(str(self.folder / "copied-dev")))
        devices = "".join(f"mknod /dev/{path} c {_UNUSED_MAJOR} {minor}\n" for path, minor in self._minors.items())
        return ["unshare", "--mount", "sh", "-ec", f'{setup}\n{devices}cd /; exec "$@"', "-"]

    def words(self, *args):
        return [*self.enter, *map(str, (*self.prefix, RVERIFY, *args))]

    def rverify(self, *args, status=0, **options):
        done = subprocess.run(self.words(*args), capture_output=True, text=True, timeout=120, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def ask(self, *args, **options):
        return json.loads(self.rverify(*args, "--json", **options).stdout)

    def init(self, *flags, **policy):
        return self.rverify("init", write(self.folder / "policy.yaml", {**CONFINING, **policy}), *flags)

    def report(self, *words):
        """Return what REPORT prints under `rverify run WORDS --`."""
        return json.loads(self.rverify("run", *words, "--", *REPORTER).stdout)

    def shell(self, script, *flags, **options):
        """Run a script as a job, and return its output."""
        return self.rverify("run", *flags, "--", "sh", "-ec", script, **options).stdout


as_both = pytest.mark.parametrize(
    "prefix", [pytest.param((), marks=pytest.mark.stress), AS_A_USER], ids=["root", "user"]
)
CONTROL_FILES = ["nvidia-uvm", "nvidia-uvm-tools", "nvidiactl"]
REPORT_LINE = shlex.join(REPORTER)


def gpu_files(report):
    return [path for path in report["opens"] if path not in (*CONTROL_FILES, "kfd")]


def hold(host, *flags):
    """Start a job that runs until its input is closed."""
    words = host.words("run", *flags, "--", "sh", "-c", "echo up; exec cat")
    holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout.readline() == b"up\n"
    return holder
