import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _outside_any_allocation():
    """The tests give the same results inside a job, or in a shell that has the plugins loaded."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("FLUX_", "SLURM_", "HWLOC_", "UCX_", "NCCL_", "ZE_")) or "VISIBLE_DEVICES" in name:
                patch.delenv(name)
        patch.delenv("RVERIFY_STATE_DIR", raising=False)
        yield
