"""Print the progress of `calibrate` on standard error, and build its JSON."""

from __future__ import annotations

from collections.abc import Sequence

from rverify.base.records import to_json
from rverify.base.text import printable, shortened
from rverify.base.units import format_duration
from rverify.cli.render.stderr import write_stderr
from rverify.local.calibrate import records
from rverify.local.calibrate.policy import describe_result, priorities_of
from rverify.local.calibrate.records import GpuResult, Running, Settings, Trial, Tried
from rverify.topology.model import Gpu

_ERROR_LINES_SHOWN = 10
_MAX_ERROR_LINE_LENGTH = 300


def tell(message: str) -> None:
    """Write one line of progress."""
    write_stderr(f"rverify: {printable(message)}\n")


class ProgressPrinter:
    """Writes a line for each step of a calibration, on a terminal and in a log alike."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def show_note(self, gpu: Gpu, text: str) -> None:
        """Show a sentence about a GPU."""
        tell(f"GPU {gpu.id}: {text}")

    def show_running(self, gpu: Gpu, running: Running) -> None:
        """Show that a long trial still runs. Its beginning needs no line, since it follows the last result at once."""
        if not running.seconds:
            return
        text = f"{_copies(running.copies)}: {running.still_running} still running"
        text += f" after {format_duration(running.seconds)}"
        if running.copies == 1 and self._settings.within is None:
            text += ". The command must end by itself, and --within limits how long it may take"
        self.show_note(gpu, text)

    def show_trial(self, gpu: Gpu, trial: Trial) -> None:
        """Show the result of a trial."""
        outcome = trial.detail or f"succeeded in {trial.seconds:.2f}s"
        self.show_note(gpu, f"{_copies(trial.copies)}: {outcome}")

    def show_result(self, result: GpuResult) -> None:
        """Show a GPU's limit, or why it has none, and the last errors of the copy that set it."""
        self.show_note(result.gpu, describe_result(result))
        trial = result.bounding_trial if isinstance(result, Tried) else None
        lines = [line for line in trial.error_output.splitlines() if line.strip()] if trial else []
        for line in lines[-_ERROR_LINES_SHOWN:]:
            write_stderr(f"  | {printable(shortened(line.expandtabs(), _MAX_ERROR_LINE_LENGTH))}\n")


def _copies(count: int) -> str:
    return "1 copy" if count == 1 else f"{count} copies"


def calibration_json(
    results: Sequence[GpuResult], settings: Settings, command: Sequence[str], policy: str | None
) -> dict[str, object]:
    """Return what `calibrate --json` prints. `policy` is the text of the policy, if any GPU got a limit."""
    priorities = priorities_of(results)
    return {
        "version": 1,
        "command": list(command),
        "within": settings.within,
        "max_copies": settings.max_copies,
        "gpus": [_gpu_json(result, priorities.get(result.gpu.id)) for result in results],
        "policy": policy,
    }


def _gpu_json(result: GpuResult, priority: int | None) -> dict[str, object]:
    measured = result if isinstance(result, Tried) else None
    has_limit = measured is not None and measured.limit is not None
    return {
        "id": result.gpu.id,
        "model": result.gpu.model,
        "uuid": result.gpu.uuid,
        "max_sessions": measured.limit if measured else None,
        "priority": priority,
        "seconds_alone": measured.times_alone[0] if measured and has_limit else None,
        "bound": measured.bound if measured else None,
        "may_be_higher": measured is not None and measured.bound not in records.GPU_FAILURES,
        "summary": describe_result(result),
        "trials": to_json(measured.trials) if measured else [],
    }
