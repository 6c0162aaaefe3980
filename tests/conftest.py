import os
import shutil

import pytest
from driver_support import Hardware, build_nvml
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _outside_any_allocation():
    """The tests give the same results inside a job, or in a shell that has the plugins loaded."""
    with pytest.MonkeyPatch.context() as patch:
        for name in set(os.environ) - {"FLUX_MODPROBE_PATH"}:  # which can leave Fluxion out of a whole run
            if name.startswith(("FLUX_", "SLURM_", "HWLOC_", "UCX_", "NCCL_", "ZE_")) or "VISIBLE_DEVICES" in name:
                patch.delenv(name)
        patch.delenv("RVERIFY_STATE_DIR", raising=False)
        yield


@pytest.fixture(scope="session")
def stand_in_nvml(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler to build the stand-in for NVML")
    return build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def hardware(tmp_path, monkeypatch, stand_in_nvml):
    """Made-up hardware, which is the live machine of every command that the test starts."""
    made_up = Hardware(tmp_path, stand_in_nvml)
    for name, value in made_up.env.items():
        monkeypatch.setenv(name, value)
    return made_up
