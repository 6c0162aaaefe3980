"""A quick seeded run of the fuzzer, and the inputs that longer runs have found."""

import subprocess
import sys

import pytest
from fuzzer import slurm_conf
from support import ROOT

from rverify import InputError


def test_damaged_input_gives_a_result_or_a_message():
    done = subprocess.run([sys.executable, ROOT / "tests/fuzzer.py", "300", "1"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("of 300 accepted")) == (0, 8), done.stdout + done.stderr


@pytest.mark.parametrize(("parse", "text", "cause"), [(slurm_conf, "NodeName=r[1-2]n[0-99999]", "limit of 100,000")])
def test_findings(parse, text, cause):
    with pytest.raises(InputError, match=cause):
        parse(text)
