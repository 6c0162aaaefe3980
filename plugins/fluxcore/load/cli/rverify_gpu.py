"""The CLI plugin that adds the --gpu-* options to flux run, submit, alloc and batch.

Flux finds this file on FLUX_CLI_PLUGINPATH, and loads it for every submission and in its job validator. To keep those
fast, rverify itself (client/submission.py) is imported only for a job that uses one of the options.
"""

import os
import runpy
from typing import Any

from flux.cli.plugin import CLIPlugin

# Each option's name after "--gpu-", its metavar (None for a flag) and its help.
_OPTIONS = (
    ("sessions", "N", "Share the GPUs: take N sessions on each"),
    ("fraction", "PART", "Share the GPUs: take this part of each one's sessions, such as 0.25"),
    ("exclusive", None, "Take whole GPUs, whatever share the policy gives by default"),
    ("shared", None, "Take one session of each GPU, if the policy gives no other share by default"),
    ("memory", "SIZE", "Book this much memory on each GPU, such as 6G"),
    ("model", "NAME,...", "Use only GPUs of these models or MIG profiles, such as A100 or 1g.10gb"),
    ("resource", "NAME", "Use only GPUs with this resource name or vendor, such as amd.com/gpu or nvidia"),
    ("job-type", "NAME", "Run as this job type, which the policy declares"),
    ("affinity-key", "KEY", "Prefer the node that last ran a job with this key, then that node's group"),
    ("affinity-required", None, "Run only on that node or in its group"),
    ("max-hca", "inf|closest|N", "How many NICs each GPU may use"),
    ("needs", "NAME=AMOUNT,...", "Book counted resources on each node, such as scratch=450G"),
)
_DESTINATIONS = [name.replace("-", "_") for name, _metavar, _help in _OPTIONS]  # their attributes in `args`


def _import_submission() -> Any:
    runpy.run_path(os.path.join(os.path.dirname(__file__), "..", "bootstrap.py"))
    from rverify.plugins.fluxcore.client import submission

    return submission


class RverifyGpuOptions(CLIPlugin):  # type: ignore[misc]
    """Options for sched-rverify: GPU sharing, GPU memory and model, job types, affinity and NICs."""

    def __init__(self, prog: str, prefix: str = "gpu") -> None:
        super().__init__(prog, prefix=prefix)
        for name, metavar, help_text in _OPTIONS:
            if metavar:
                self.add_option(f"--{name}", help=help_text, metavar=metavar)
            else:  # not store_true: a flag that is not given must be None
                self.add_option(f"--{name}", help=help_text, action="store_const", const=True)

    def preinit(self, args: Any) -> None:
        """Copy each option's value into `args` itself, before Flux builds the jobspec.

        With --cc and in bulksubmit, `args` is a proxy for the real options, and Flux 0.88 copies only the proxy's own
        attributes. Without this step, our options would be silently dropped.
        """
        for name in _DESTINATIONS:
            setattr(args, name, getattr(args, name, None))

    def modify_jobspec(self, args: Any, jobspec: Any) -> None:
        """Put the options that were given into the jobspec."""
        values = {name: getattr(args, name, None) for name in _DESTINATIONS}
        given = {name: value for name, value in values.items() if value is not None}
        if given:
            _import_submission().apply_options(given, jobspec)

    def validate(self, jobspec: Any) -> None:
        """Refuse a job whose rverify attributes are wrong or can never be met. Flux's job validator calls this."""
        if "rverify" in jobspec.attributes.get("system", {}):
            _import_submission().validate(jobspec)
