"""`make test-gpu` on stand-ins: each row passes on a sound machine, and fails on a broken one."""

import subprocess
import sys

import pytest
from confinement_support import skip_without_namespaces
from driver_support import NvidiaCard, uuid
from runtime_support import amd_cards, cuda_device, hip_device, intel_cards, level_zero_device
from support import ROOT

PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
_HOLD_GPU_0 = "import rverify, sys\nwith rverify.lease(pin=0): print(flush=True); sys.stdin.read()"


def run_rows(*names, status=0):
    """Return what is printed, and each row's result by its name."""
    done = subprocess.run([sys.executable, ROOT / "tests/gpu", *names], capture_output=True, text=True, timeout=280)
    assert (done.returncode, done.stderr) == (status, ""), done.stdout
    cells = [line.split("|") for line in done.stdout.splitlines() if line.startswith("| ")]
    return done.stdout, {row[1].strip(): row[2].strip() for row in cells[1:]}


@pytest.fixture
def nvidia(hardware, runtimes):
    """Two sound NVIDIA cards. NVML lists the last process that allocated memory."""
    hardware.nvidia(2)
    files = [f"dev/nvidia{NvidiaCard(card).minor}" for card in range(2)]
    for file in files:
        hardware.write(file)
    runtimes.offer(*(f"{cuda_device(card)} needs {hardware.root / file}" for card, file in enumerate(files)))
    runtimes.on_allocation('sed -i -e "/^process/d" -e "/ $1 /a process $2 $3" "$STAND_IN_NVML"')


def test_without_a_gpu_it_says_so(hardware):
    hardware.hwloc_sees(0)
    printed, results = run_rows()
    assert "This machine has no GPU, so nothing was tested" in printed
    assert results == {}


def test_a_context_is_made_and_traced(nvidia, runtimes):
    printed, results = run_rows("show", "run: status", "lease: context")
    assert list(results.values()) == [PASSED] * 3
    assert "2 x Stand-in A, nvidia driver 570.0" in printed
    assert "GPU 1: 256M traced to the job's process" in printed
    assert runtimes.events().count("context") == 2


def test_a_confined_job_reaches_only_its_own_gpu(nvidia):
    skip_without_namespaces()
    printed, results = run_rows("confined: context")
    assert list(results.values()) == [PASSED], printed
    assert "GPU 1: a context and 256M, on the right card; 1 other GPU out of reach" in printed


@pytest.mark.stress
def test_the_confined_row_fails_if_the_runtime_needs_no_device_file(nvidia, runtimes):
    skip_without_namespaces()
    runtimes.offer(cuda_device(1), cuda_device(0))  # so that the job's mask, 0, is right
    assert "GPU 1: the job can reach GPU 0" in run_rows("confined: context", status=1)[0]


@pytest.mark.flux
def test_every_row_passes_on_a_sound_machine(nvidia):
    skip_without_namespaces()
    printed, results = run_rows()
    assert list(results.values()) == [PASSED] * 20, printed
    assert uuid(1) not in printed


@pytest.mark.stress
def test_the_rows_of_use_fail_if_the_driver_reports_too_little_memory(nvidia, runtimes):
    runtimes.on_allocation('sed -i -e "/^process/d" -e "/ $1 /a process $2 1048576" "$STAND_IN_NVML"')
    printed, results = run_rows("run: stray", "run: over", status=1)
    assert list(results.values()) == [FAILED] * 2, printed


@pytest.mark.stress
def test_the_row_of_an_idle_job_is_skipped_on_a_gpu_that_is_at_work(nvidia, hardware):
    hardware.nvml_says(NvidiaCard(0, busy=5), NvidiaCard(1, busy=5))
    printed, results = run_rows("run: idle")
    assert list(results.values()) == [SKIPPED], printed
    assert "another program keeps the GPU busy" in printed


@pytest.mark.flux
def test_the_rows_of_jobs_fail_if_the_runtime_offers_another_card(nvidia, runtimes):
    runtimes.offer(cuda_device(1), cuda_device(0))
    printed, results = run_rows("doctor", "run: context", "lease", "Flux: nested", status=1)
    assert list(results.values()) == [FAILED] * 6, printed


@pytest.mark.stress
def test_other_ways_to_fail(nvidia, runtimes, hardware):
    runtimes.offer("full", cuda_device(0), cuda_device(1))
    assert "cuMemAlloc_v2 gave error 2" in run_rows("lease: context", status=1)[0]
    hardware.nvml_says("refuse 18")
    assert run_rows("show", status=1)[1] == {"show": FAILED}
    hardware.nvml_says("refuse 9")  # the driver is not loaded
    assert "no driver describes GPUs 0-1" in run_rows("show", status=1)[0]


@pytest.mark.stress
def test_a_dump_that_differs_fails(nvidia, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/gpu")
    import rows

    shown = iter([{"gpus": [{"memory": 1}], "nics": []}, {"gpus": [{"memory": None}], "nics": []}])
    monkeypatch.setattr(rows, "run_for_json", lambda words: next(shown))
    with pytest.raises(rows.FailedError, match="differs from the machine in: gpus"):
        rows.all_rows(rows.Machine.discover())["dump"]()


@pytest.mark.stress
def test_a_busy_gpu_and_an_absent_runtime_are_skipped(nvidia, runtimes, hardware):
    hardware.nvml_says(NvidiaCard(0), NvidiaCard(1, used=15 << 30))
    with subprocess.Popen([sys.executable, "-c", _HOLD_GPU_0], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert list(run_rows("run: context", "lease: context")[1].values()) == [SKIPPED] * 2
    runtimes.offer("error 34")
    assert "CUDA is only a toolkit's stub" in run_rows("run: context")[0]
    assert "context" not in runtimes.events()


@pytest.mark.stress
def test_amd(hardware, runtimes):
    amd_cards(hardware, 2)
    runtimes.offer(hip_device(0), hip_device(1))
    processes = hardware.root / "sys/class/kfd/kfd/proc"
    runtimes.on_allocation(f"rm -rf {processes}; mkdir -p {processes}/$2; echo $3 > {processes}/$2/vram_1002")
    printed, results = run_rows("lease")
    assert list(results.values()) == [PASSED] * 3, printed


@pytest.mark.stress
def test_intel(hardware, runtimes):
    intel_cards(hardware, 1, tiles=2)
    runtimes.offer(level_zero_device(0, 0), level_zero_device(0, 1))
    runtimes.on_allocation("")
    printed, results = run_rows("lease")
    assert list(results.values()) == [PASSED, SKIPPED, PASSED], printed
