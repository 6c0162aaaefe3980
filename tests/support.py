"""What the tests share: paths, and the real command driven from outside."""

import io
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from rverify import RverifyError, load_topology
from rverify.cli.group import cli

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "fixtures"
RVERIFY = str(Path(sys.executable).with_name("rverify"))

# Dumps of real machines belong to other projects, so they are not in the repository.
SYSTEMD = shutil.which("systemd", path="/usr/lib/systemd:/lib/systemd")
REAL = Path(os.environ.get("RVERIFY_REAL_TOPOLOGIES", ROOT.parent / "shared" / "topologies"))
EVERY_XML = [*sorted(FIXTURES.glob("*.xml")), *sorted(REAL.glob("*.xml"))]

# The same as parameters, for a test that takes long on each. `make test` leaves the real dumps to `make test-all`.
EVERY_XML_PARAM = [
    pytest.param(path, id=path.stem, marks=pytest.mark.stress if path.parent == REAL else ()) for path in EVERY_XML
]


def seeds(count, *, quick):
    """Give a test the parameter `seed`. `make test` runs the first `quick` seeds, and `make test-all` the rest too."""
    rest = [pytest.param(seed, marks=pytest.mark.stress) for seed in range(quick, count)]
    return pytest.mark.parametrize("seed", [*range(quick), *rest])


def xml(name):
    return FIXTURES / f"{name}.xml"


def node(name):
    return load_topology(xml(name))


def rverify(*args, status=0, stdin="", env=None, timeout=120):
    done = subprocess.run(
        [RVERIFY, *map(str, args)],
        input=stdin,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stdout + done.stderr
    return done


def rverify_in_process(*args, status=0, stdin="", env=None):
    """Run a command as `rverify` does, but without the start of another Python. `status=None` takes any status."""
    given = io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8")
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    environment = mock.patch.dict(os.environ, env) if env else nullcontext()  # undoing it empties os.environ briefly
    with environment, mock.patch("sys.stdin", given), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            cli.main(list(map(str, args)), "rverify")
        except SystemExit as ending:
            returncode = ending.code
        except RverifyError as error:
            print("rverify:", error, file=stderr)
            returncode = getattr(error, "status", 2)
    output = [stream.buffer.getvalue().decode() for stream in (stdout, stderr)]
    assert status in (None, returncode), "".join(output)
    return subprocess.CompletedProcess(args, returncode, *output)


def reported(*args, **options):
    return json.loads(rverify(*args, "--json", **options).stdout)


def write(path, value):
    """Text as it is, and anything else as JSON."""
    path.write_text(value if isinstance(value, str) else json.dumps(value))
    return path


def r_dict(*groups, hosts="n0", **execution):
    """Each group is (ranks, cores) or (ranks, cores, gpus)."""
    lite = [{"rank": ranks, "children": dict(zip(("core", "gpu"), ids))} for ranks, *ids in groups]
    return {"version": 1, "execution": {"R_lite": lite, "nodelist": [hosts], **execution}}


def codes(report, severity="error"):
    findings = report["findings"] if isinstance(report, dict) else report.to_dict()["findings"]
    return {finding["code"]: finding["ids"] for finding in findings if finding["severity"] == severity}


def limits(*counts, **policy):
    """A policy with one session limit for all GPUs, or one for each."""
    rules = [{"max_sessions": n, **({"ids": gpu} if len(counts) > 1 else {})} for gpu, n in enumerate(counts)]
    return {**policy, "nodes": [{"gpus": rules}, *policy.get("nodes", ())]}


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result
