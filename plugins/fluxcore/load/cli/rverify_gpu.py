"""The --gpu-* options of flux run, submit, alloc and batch. rverify is imported only if one of them is used."""

import os
import runpy
from typing import Any

from flux.cli.plugin import CLIPlugin

_OPTIONS = (
    ("sessions", "N", "Share the GPUs: take N sessions on each"),
    ("fraction", "PART", "Share the GPUs: take this part of each one's sessions, such as 0.25"),
    ("memory", "SIZE", "Book this much memory on each GPU, such as 6G"),
    ("model", "NAME,...", "Only GPUs of these models or MIG profiles, such as A100 or 1g.10gb"),
    ("resource", "NAME", "Only GPUs of this name, such as amd.com/gpu or nvidia"),
    ("job-type", "NAME", "The job's type in the policy"),
    ("affinity-key", "KEY", "Prefer the node, then the group, that last ran this key"),
    ("affinity-required", None, "Run nowhere else than that node or group"),
    ("max-hca", "inf|closest|N", "How many NICs each GPU may use"),
    ("needs", "NAME=AMOUNT,...", "Counted resources on each node, such as scratch=450G"),
)
_NAMES = [name.replace("-", "_") for name, _, _ in _OPTIONS]


def _submission() -> Any:
    runpy.run_path(os.path.join(os.path.dirname(__file__), "..", "bootstrap.py"))
    from rverify.plugins.fluxcore.client import submission

    return submission


class RverifyGpuOptions(CLIPlugin):  # type: ignore[misc]
    """Options for sched-rverify: GPU sharing, GPU memory and kind, job types, affinity and NICs."""

    def __init__(self, prog: str, prefix: str = "gpu") -> None:
        super().__init__(prog, prefix=prefix)
        for name, metavar, text in _OPTIONS:
            how: dict[str, object] = {"metavar": metavar} if metavar else {"action": "store_const", "const": True}
            self.add_option(f"--{name}", help=text, **how)

    def preinit(self, args: Any) -> None:
        # With --cc and in bulksubmit, `args` only forwards to the real options, and Flux 0.88 then copies just what it
        # holds itself. Without this, the options would be dropped in silence.
        for name in _NAMES:
            setattr(args, name, getattr(args, name, None))

    def modify_jobspec(self, args: Any, jobspec: Any) -> None:
        given = {name: value for name in _NAMES if (value := getattr(args, name, None)) is not None}
        if given:
            _submission().apply_options(given, jobspec)

    def validate(self, jobspec: Any) -> None:
        if "rverify" in jobspec.attributes.get("system", {}):
            _submission().validate(jobspec)
