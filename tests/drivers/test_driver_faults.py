"""When a driver's failure drains a Slurm node, and when it must not."""

import time

import pytest
from driver_support import NO_PERMISSION, VERSION_MISMATCH

from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.hooks.driver_faults import seconds_for_drivers
from rverify.plugins.slurm.hooks.node_check import NodeCheck, node_config
from rverify.plugins.slurm.hooks.node_files import NodeFiles
from rverify.topology.drivers import nvidia
from rverify.topology.drivers.report import DriverReport
from rverify.topology.drivers.states import NO_ANSWER

HANG = (DriverReport("nvidia", failure=f"{NO_ANSWER} in 10 s"),)


@pytest.fixture
def files(tmp_path):
    return NodeFiles(str(tmp_path / "tables"), "n")


@pytest.fixture
def check(hardware, files, tmp_path):
    """Checks a node of two NVIDIA cards, given its drivers' reports."""
    hardware.nvidia(2)
    hardware.write("proc/uptime", "5000.1 9.0")
    for gpu in range(2):
        (tmp_path / f"nvidia{gpu}").touch()

    def run(reports, asked_at=None, offered=2):
        (tmp_path / "slurm.conf").write_text(f"GresTypes=gpu\nNodeName=n {'Gres=gpu:2' if offered else ''}\n")
        (tmp_path / "gres.conf").write_text(f"Name=gpu File={tmp_path}/nvidia[0-1]\n" if offered else "")
        config = node_config(SlurmConf(str(tmp_path / "slurm.conf")), "n", None, reports)
        return NodeCheck(config, reports, files, asked_at or time.time())

    return run


def refusal(error):
    """The report of a driver whose library does not start, with this error of NVML's."""
    pynvml = pytest.importorskip("pynvml")
    from rverify.topology.drivers.nvml import _start_failure

    return (DriverReport("nvidia", failure=_start_failure(pynvml.NVMLError(error))),)


@pytest.mark.parametrize(
    ("error", "uptime", "drains"),
    [
        (VERSION_MISMATCH, 20, True),
        (999, 5000, True),
        (999, 20, False),
        (NO_PERMISSION, 5000, False),
    ],
)
def test_a_refusal_drains_unless_the_node_is_booting_or_the_fault_may_be_ours(hardware, check, error, uptime, drains):
    hardware.write("proc/uptime", f"{uptime}.5 9.0")
    found = check(refusal(error))
    assert (bool(found.findings), bool(found.doubts)) == (drains, not drains)
    assert str(found.unusable) == ("0-1" if drains else "")
    assert not found.failed_cards


def test_a_node_that_offers_no_gpu_is_not_judged_by_a_driver(check):
    for reports in (refusal(VERSION_MISMATCH), HANG, HANG):
        found = check(reports, offered=0)
        assert (found.findings, found.doubts) == ([], [])


def test_only_a_second_hang_in_a_row_drains_and_that_one_gets_longer(check, files):
    assert seconds_for_drivers(files, 30) == 10
    assert not check(HANG).findings
    assert seconds_for_drivers(files, 30) == 20
    assert not check(()).findings
    assert not check(HANG).findings
    assert "did not answer in 10 s, and not the time before either" in check(HANG).findings[0]


def test_hooks_that_time_out_together_have_seen_one_hang(check):
    began = time.time()
    assert [check(HANG, began).findings for _ in range(3)] == [[]] * 3


def test_hangs_at_boot_and_crashes_never_drain(hardware, check):
    crash = (DriverReport("nvidia", failure="crashed when it was asked (Segmentation fault)"),)
    assert [check(crash).findings for _ in range(2)] == [[]] * 2
    hardware.write("proc/uptime", "20.5 9.0")
    assert [check(HANG).findings for _ in range(2)] == [[]] * 2


@pytest.mark.parametrize(
    ("has_library", "driver", "uptime", "drains"),
    [(True, None, 5000, True), (True, None, 20, False), (False, None, 5000, False), (True, "nvidia", 5000, False)],
)
def test_a_kernel_module_that_never_loaded_drains(hardware, check, monkeypatch, has_library, driver, uptime, drains):
    monkeypatch.setattr(nvidia, "uses_library", lambda: has_library)
    hardware.write("proc/uptime", f"{uptime}.5 9.0")
    hardware.on_bus(0, "0x10de", driver)
    expected = ["driver-failed: the nvidia driver has not loaded its kernel module."] if drains else []
    assert check(()).findings == expected


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "nvidia": "x"}', '{"version": 2, "nvidia": 1.0}'])
def test_a_damaged_record_counts_as_no_hang(check, files, text):
    files.write("hangs", text)
    assert not check(HANG).findings
