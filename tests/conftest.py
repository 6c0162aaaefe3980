import functools
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import watchdog
from driver_support import Hardware, build_nvml
from hypothesis import HealthCheck, settings
from support import SYSTEMD, wait_until

from rverify import FluxInstance, SlurmCluster

settings.register_profile(
    "quick", max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# The fixtures that start a resource manager, and the mark that a test gets for using one.
_MARK_OF_FIXTURE = {
    "flux_instance": "flux",
    "module_flux_instance": "flux",
    "slurm_cluster": "slurm",
    "module_slurm_cluster": "slurm",
}


@functools.cache
def _why_missing(mark):
    return {"flux": FluxInstance, "slurm": SlurmCluster}[mark].missing()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that start Flux or Slurm, so that `make test` can leave them to `make test-all`."""
    for item in items:
        for fixture in set(item.fixturenames) & set(_MARK_OF_FIXTURE):
            item.add_marker(_MARK_OF_FIXTURE[fixture])
        # Tests that share a running instance go to one worker, in order, so that it starts once.
        if any(fixture.startswith("module_") for fixture in item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Skip a test whose resource manager is absent, with the reason."""
    for mark in ("flux", "slurm"):
        if item.get_closest_marker(mark) and _why_missing(mark):
            pytest.skip(_why_missing(mark))


@pytest.fixture(autouse=True, scope="session")
def _outside_any_allocation():
    """The tests give the same results inside a job, or in a shell that has the plugins loaded."""
    with pytest.MonkeyPatch.context() as patch:
        for name in set(os.environ) - {"FLUX_MODPROBE_PATH"}:  # which can leave Fluxion out of a whole run
            if name.startswith(("FLUX_", "SLURM_", "HWLOC_", "UCX_", "NCCL_", "ZE_")) or "VISIBLE_DEVICES" in name:
                patch.delenv(name)
        patch.delenv("RVERIFY_STATE_DIR", raising=False)
        # Flux runs its start-up scripts with a socket as input. An outermost bash would then read the user's .bashrc.
        patch.setenv("SHLVL", "1")
        yield


@pytest.fixture(autouse=True, scope="session")
def _commands_heed_signals():
    """Commands get SIGINT and SIGHUP even if the tests ignore those, as they do in the background or under nohup."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # a child inherits SIG_IGN, but not a handler


@pytest.fixture(autouse=True, scope="session")
def _no_process_left_behind():
    """Kill whatever the tests have started once this process ends, even by SIGKILL."""
    tag = uuid.uuid4().hex
    words = [sys.executable, watchdog.__file__, f"{watchdog.TAG_VARIABLE}={tag}"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True), pytest.MonkeyPatch.context() as patch:
        patch.setenv(watchdog.TAG_VARIABLE, tag)
        yield


@pytest.fixture(scope="session")
def stand_in_nvml(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler to build the stand-in for NVML")
    return build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def hardware(tmp_path, monkeypatch, stand_in_nvml):
    """Made-up hardware, which is the live machine of every command that the test starts."""
    return Hardware(tmp_path, stand_in_nvml).make_live(monkeypatch)


@pytest.fixture
def cgroup():
    """An empty cgroup of the test's own, in which systemd keeps track of its units."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    roots = [mount[1] for mount in mounts if mount[2] == "cgroup2" and os.access(mount[1], os.W_OK)]
    if os.geteuid() != 0 or not SYSTEMD or not roots:
        pytest.skip("needs root, systemd, and a cgroup2 file system that can be written")
    folder = Path(roots[0], f"rverify-test-{uuid.uuid4().hex}")
    folder.mkdir()
    yield folder
    wait_until(lambda: "populated 0" in (folder / "cgroup.events").read_text())
    for path, _, _ in os.walk(folder, topdown=False):
        os.rmdir(path)
