"""Try rverify on this machine's real GPUs, and print a table for a report. `make test-gpu` runs this.

    python tests/gpu [ROW...]    ROW is the start of a row's name, such as `doctor` or `Flux`. The default is all

It changes no setting of a card, and leaves out the GPUs that are busy. It exits 1 if a row fails.

    rows.py        the list of rows, and those that test hardware and masks
    use_rows.py    the rows that test how a job's use of its GPU is seen, and enforced
    launchers.py   start a command as a job of `run`, of a lease or of Flux
    commands.py    run commands within the time limit
    hold.py        the job: it makes a context and holds some memory
    reach.py       a confined job: it overwrites its masks, and asks the runtime what is left
"""

import platform
import sys
import time

from commands import FailedError, SkippedError
from rows import Machine, all_rows

import rverify
from rverify.base.errors import RverifyError

PASSED = "passed"
FAILED = "FAILED"
SKIPPED = "skipped"


def main(wanted):
    """Run the rows whose names start with one of `wanted`, or all. Return the exit status."""
    machine = Machine.discover()
    if not machine.node.gpus and not machine.failed_drivers:
        print("make test-gpu: skipped. This machine has no GPU, so nothing was tested.")
        print("If it should have one, see what `rverify doctor --hardware-only` says.")
        return 0
    rows = {name: test for name, test in all_rows(machine).items() if name.startswith(tuple(wanted) or "")}
    if not rows:
        sys.exit(f"make test-gpu: no row is named {' or '.join(wanted)}. There are: {', '.join(all_rows(machine))}")

    print(f"rverify {rverify.__version__}, Python {platform.python_version()}, ", end="")
    print(f"Linux {platform.release()} on {platform.machine()}. {machine.describe()}\n")
    width = max(map(len, rows))
    print(f"| {'Test':{width}} | Result  | Seconds | Found |")
    print(f"|{'-' * (width + 2)}|---------|--------:|-------|")
    results = []
    for name, test in rows.items():
        start = time.monotonic()
        result, found = _outcome(test)
        results.append(result)
        cell = " ".join(found.split()).replace("|", "\\|")
        print(f"| {name:{width}} | {result:7} | {time.monotonic() - start:7.1f} | {cell} |", flush=True)
    print(f"\n{results.count(PASSED)} passed, {results.count(FAILED)} failed, {results.count(SKIPPED)} skipped")
    return 1 if FAILED in results else 0


def _outcome(test):
    """Run one row's test, and return its result and what it found."""
    try:
        return PASSED, test()
    except SkippedError as reason:
        return SKIPPED, str(reason)
    except FailedError as reason:
        return FAILED, str(reason)
    except Exception as error:  # the rest of the table is still of use
        return FAILED, f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except RverifyError as error:
        sys.exit(f"make test-gpu: {error}")
