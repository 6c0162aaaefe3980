"""`rverify calibrate` within a job of a real Flux."""

import json

from support import RVERIFY, limits, xml


def test_it_measures_a_gpu_that_the_job_has_whole_and_refuses_a_share(start, tmp_path):
    flux = start("two-socket", policy=limits(2))
    calibrate = [RVERIFY, "calibrate", "--topology", xml("two-socket"), "--state-dir", tmp_path / "state"]
    calibrate += ["--json", "--max-copies", "1", "--", "true"]
    report = json.loads(flux.run("flux", "run", "-g1", *calibrate).stdout)
    assert [gpu["max_sessions"] for gpu in report["gpus"]] == [1, None, None, None]
    shared = flux.run("flux", "run", "-g1", "--gpu-sessions=1", *calibrate, check=False)
    assert shared.returncode == 2
    assert "this Flux job shares its GPUs" in shared.stderr
