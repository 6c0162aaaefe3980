"""Parse one line of gres.conf as slurmd does, and find the faults that the line has by itself."""

from __future__ import annotations

import re
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.limits import MAX_DEVICE_ID, MAX_GPUS
from rverify.base.text import plural, quoted, suggestion
from rverify.plugins.slurm.conf.counts import parse_count
from rverify.plugins.slurm.conf.hostnames import expand
from rverify.plugins.slurm.conf.lines import Line
from rverify.rspec.idset import IdSet
from rverify.topology.faults import WARNING, Fault

SHARED_GRES = ("shard", "mps")  # the GRES that divide a GPU among jobs

# The values of Flags= that choose which masks, such as CUDA_VISIBLE_DEVICES, Slurm sets for a job.
VENDOR_FLAGS = {"nvidia": "nvidia_gpu_env", "amd": "amd_gpu_env", "intel": "intel_gpu_env"}
_ENV_FLAGS = frozenset({*VENDOR_FLAGS.values(), "opencl_env"})
_NO_ENV_FLAG = "no_gpu_env"
_FLAGS = (*sorted(_ENV_FLAGS), _NO_ENV_FLAG, "countonly", "explicit", "one_sharing", "all_sharing", "env_uuid")

OWN_LINK = -1  # the entry of Links= for the line's own GPU
_MAX_LINKS = 1023  # between two GPUs
_SLURMD_FAILS = "slurmd does not start"
# A shell pattern, or a range without its brackets as in /dev/nvidia0-3. slurmd takes either for a file's name.
_UNEXPANDED_PATTERN = re.compile(r"[*?{}$]|(nvidia|renderD|card)[0-9]+-[0-9]+$")
_STEPPED_RANGE = re.compile(r"([0-9]{1,4})-([0-9]{1,4}):([1-9][0-9]{0,3})")  # as in 0-14:2
_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")


class GresRecord(NamedTuple):
    """The values of a line of gres.conf that has Name=."""

    line: Line
    name: str
    type: str | None
    amount: int  # Count=, or else the number of devices
    files: tuple[str, ...] = ()
    is_one_device: bool = False  # True for MultipleFiles=, where one device needs all of the files
    cores: IdSet | None = None
    links: tuple[int, ...] = ()  # the entries of Links=
    flags: frozenset[str] | None = None  # in lower case; None if the line has no Flags=

    @property
    def env_flags(self) -> frozenset[str]:
        """Return the flags that choose a job's masks. With none of them, Slurm sets every vendor's mask."""
        return (self.flags or frozenset()) & {*_ENV_FLAGS, _NO_ENV_FLAG}


class GresLine:
    """A line of gres.conf, with its `faults` and, if it has Name=, its `record`.

    The record has the nearest valid value in place of a bad one, so that one mistake gives only one fault.
    """

    def __init__(self, line: Line) -> None:
        self.line = line
        self.faults: list[Fault] = []
        self.record = self._parse_record() if line.values.get("name") else None

    def _parse_record(self) -> GresRecord:
        values = self.line.values
        files = self._parse_files()
        is_one_device = "multiplefiles" in values
        return GresRecord(
            line=self.line,
            name=values["name"],
            type=values.get("type") or None,
            amount=self._parse_count(device_count=1 if is_one_device else len(files)),
            files=files,
            is_one_device=is_one_device,
            cores=self._parse_cores(),
            links=self._parse_links(),
            flags=self._parse_flags(),
        )

    def _report_invalid(self, text: str) -> None:
        self.faults.append(self.line.fault("gres-line-invalid", text))

    def _parse_files(self) -> tuple[str, ...]:
        values = self.line.values
        file_value = values.get("file") or values.get("files")
        multiple_files_value = values.get("multiplefiles")
        written = multiple_files_value or file_value or ""
        try:
            files = tuple(expand(written, MAX_GPUS))
        except InputError as error:
            self._report_invalid(f"{error.message}, so {_SLURMD_FAILS}. Write a range as /dev/nvidia[0-3].")
            return (written,)
        if file_value and multiple_files_value:
            self._report_invalid(f"this line has both File= and MultipleFiles=, so {_SLURMD_FAILS}. Keep one.")
        elif multiple_files_value and len(files) < 2:
            self._report_invalid(f"MultipleFiles= has one file, so {_SLURMD_FAILS}. Use File=.")
        for file in files:
            if not file.startswith("/") or _UNEXPANDED_PATTERN.search(file):
                fix = "Give full paths, and a range as /dev/nvidia[0-3]"
                self._report_invalid(
                    f"{quoted(file)} is not a device file. slurmd waits 20 s for it, and exits. {fix}."
                )
                break
        return files

    def _parse_count(self, device_count: int) -> int:
        default = max(device_count, 1)
        text = self.line.values.get("count")
        if not text:
            return default
        count = parse_count(text)
        if count is None:
            self._report_invalid(f"Count={text} is not a whole number, so {_SLURMD_FAILS}. Write it as 4, or as 4K.")
            return default
        if device_count and count != device_count and self.line.values["name"] not in SHARED_GRES:
            devices = plural(device_count, "device")
            fix = "Leave Count= out; to share a GPU, add shards"
            self._report_invalid(f"Count={text} does not match its {devices}, so {_SLURMD_FAILS}. {fix}.")
            return default
        return count

    def _parse_cores(self) -> IdSet | None:
        text = self.line.values.get("cores") or self.line.values.get("cpus")
        if not text:
            return None
        ranges = text.replace("[", "").replace("]", "")
        if stepped := _STEPPED_RANGE.fullmatch(ranges):
            first, last, step = map(int, stepped.groups())
            return IdSet(range(first, last + 1, step)) or None
        cores = _parse_ranges(ranges)
        if cores is None:
            fix = "Write ascending ranges with commas, as 0-7,16-23"
            self._report_invalid(f"Slurm drops or misreads Cores={text}. {fix}.")
        return cores

    def _parse_links(self) -> tuple[int, ...]:
        """Return the entries of Links=, or none if Slurm drops it."""
        text = self.line.values.get("link") or self.line.values.get("links")
        if not text:
            return ()
        entries = [entry for entry in text.split(",") if entry]
        links = [int(entry) for entry in entries if re.fullmatch(r"[-+]?[0-9]{1,9}", entry)]
        are_valid = len(links) == len(entries) and all(-2 <= link <= _MAX_LINKS for link in links)
        if are_valid and links.count(OWN_LINK) == 1:
            return tuple(links)
        fix = "Give a number of links for each GPU of the node, with -1 for this one"
        self.faults.append(self.line.fault("links-invalid", f"Slurm drops Links={text}. {fix}."))
        return ()

    def _parse_flags(self) -> frozenset[str] | None:
        text = self.line.values.get("flags", "").lower()
        if not text:
            return None
        # Slurm searches the whole value for each flag, and does not split it at the commas.
        flags = frozenset(flag for flag in _FLAGS if flag in text)
        if _NO_ENV_FLAG in flags and flags & _ENV_FLAGS:
            env_flag = min(flags & _ENV_FLAGS)
            self._report_invalid(f"Flags= has both {_NO_ENV_FLAG} and {env_flag}, so {_SLURMD_FAILS}. Keep one.")
        for word in text.split(","):
            if word and not any(flag in word for flag in _FLAGS):
                message = f"Slurm ignores the flag {quoted(word)}, and may then set no mask{suggestion(word, _FLAGS)}"
                self.faults.append(self.line.fault("flag-unknown", message, WARNING))
        return flags


def _parse_ranges(text: str) -> IdSet | None:
    """Return the numbers of `0-7,16`, or None if a part is neither a number nor an ascending range."""
    spans = []
    for part in text.split(","):
        found = _RANGE.fullmatch(part)
        if not found:
            return None
        first = int(found[1])
        last = int(found[2] or found[1])
        if not first <= last <= MAX_DEVICE_ID:
            return None
        spans.append((first, last))
    return IdSet.from_spans(spans)
