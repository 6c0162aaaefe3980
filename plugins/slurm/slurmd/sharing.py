"""Work out how Slurm spreads shards or MPS shares over a node's GPUs, and find where gres.conf says otherwise.

Throughout, `name` is that of a shared GRES: `shard` or `mps`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rverify.base.text import plural
from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.gres_lines import GresRecord
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.slurmd.devices import Device
from rverify.plugins.slurm.slurmd.registration import Registration
from rverify.topology.faults import WARNING, Fault

_INVAL = "so Slurm marks the node INVAL"


class _UnmatchedFile(NamedTuple):
    """A file on a line of shares that no GPU has, or whose GPU already has its count from another line."""

    record: GresRecord
    file: str


class _Assignment(NamedTuple):
    """The counts that Name=shard or Name=mps lines give to the GPUs, and the files that reached no GPU."""

    counts: list[int]  # by Slurm's GPU index
    unmatched: list[_UnmatchedFile]


def shares_per_gpu(registration: Registration, name: str) -> list[int]:
    """Return each GPU's count of a shared GRES as the controller has it, in the order of Slurm's indexes."""
    gres = registration.gres.get(name)
    gpus = registration.gpus
    if not gres or not gres.merged or not gpus:
        return [0] * len(gpus)
    if all(record.files for record in gres.merged) and has_per_gpu_counts(registration):
        return _assign_by_file(gres.merged, gpus).counts
    return split_evenly(registration.node.total(name), len(gpus))


def has_per_gpu_counts(registration: Registration) -> bool:
    """Return whether the controller keeps a count for each GPU. It does with AutoDetect, or any Cores= or type."""
    return bool(registration.autodetect) or any(gpu.cores or gpu.type for gpu in registration.gpus)


def split_evenly(total: int, gpu_count: int) -> list[int]:
    """Split a count over GPUs as Slurm does, with the remainder on the last ones: 10 over 4 gives 2, 2, 3, 3."""
    share, remainder = divmod(total, gpu_count)
    return [share] * (gpu_count - remainder) + [share + 1] * remainder


def sharing_faults(registration: Registration, name: str, release: Release | None) -> Iterator[Fault]:
    """Yield the faults of a node's shards or MPS shares: their counts, their files and their types."""
    node = registration.node
    gres = registration.gres[name]
    counts = registration.describe_counts(name)
    line = gres.listed[0].line if gres.listed else node.line
    if not node.total(name):
        if gres.listed:
            yield line.fault("gres-count-mismatch", f"{counts}, so Slurm drops the line. Declare them.", WARNING)
    elif not node.total("gpu"):
        text = f"Gres= has {name} and no gpu, so slurmd does not start. Declare both."
        yield node.line.fault("shard-without-gpu", text)
    elif len(gres.merged) > 1 and not all(record.files for record in gres.merged):
        if gres.listed and gres.listed_count < node.total(name):
            yield line.fault("gres-count-mismatch", f"{counts}, so slurmd does not start. Make them agree.")
        else:
            fix = f"Declare {name} once and without a type, and give each line File="
            yield line.fault("gres-lines-conflict", f"slurmd takes only one count of {name} without File=. {fix}.")
    elif registration.gpus:
        file_faults = list(_file_faults(gres.merged, registration.gpus, name))
        yield from file_faults
        if not file_faults:
            yield from _type_faults(registration, name, release)
            yield from _changed_counts(registration, name)


def multiple_files_faults(
    registration: Registration, shared_names: Sequence[str], release: Release | None
) -> Iterator[Fault]:
    """Yield a fault if an older Slurm would take each file of a MIG instance for a GPU.

    `shared_names` are the shared GRES in GresTypes. Their plugins split the files even on a node that shares nothing.
    """
    gpu = next((gpu for gpu in registration.gpus if len(gpu.files) > 1), None)
    if gpu and shared_names:
        fixed_in = releases.SHARDS_ON_MULTIPLE_FILES
        text = f"with {shared_names[0]} in GresTypes, Slurm before {fixed_in} takes each of MultipleFiles= for a GPU."
        fix = f"Upgrade, or drop {shared_names[0]}"
        yield gpu.line.fault("shards-split-gpu", f"{text} {fix}.", releases.error_before(release, fixed_in))


def _assign_by_file(records: Sequence[GresRecord], gpus: Sequence[Device]) -> _Assignment:
    """Divide each line's count among its files, and give each part to the GPU that has that file."""
    gpu_files = [gpu.detected.device_files if gpu.detected else gpu.files for gpu in gpus]
    # A GPU that only AutoDetect knows could have any file.
    with_unknown_file = [index for index, files in enumerate(gpu_files) if not files]
    counts: dict[int, int] = {}
    unmatched = []
    for record in records:
        for file in record.files:
            with_this_file = [index for index, files in enumerate(gpu_files) if files == (file,)]
            candidates = [index for index in with_this_file + with_unknown_file if index not in counts]
            if candidates:
                counts[candidates[0]] = record.amount // len(record.files)
            else:
                unmatched.append(_UnmatchedFile(record, file))
    return _Assignment([counts.get(index, 0) for index in range(len(gpus))], unmatched)


def _file_faults(records: Sequence[GresRecord], gpus: Sequence[Device], name: str) -> Iterator[Fault]:
    """Find shares that reach no GPU, so that the node registers fewer than Gres= declares."""
    unmatched = _assign_by_file(records, gpus).unmatched
    if unmatched:
        record, file = unmatched[0]
        if any(file in gpu.files and len(gpu.files) > 1 for gpu in gpus):
            text = f"File= cannot name a GPU that has MultipleFiles=, {_INVAL}. Give one Count=, without File=."
        elif any(file in gpu.files for gpu in gpus):
            text = f"{file} has its {name} count already, {_INVAL}. Give each GPU one."
        else:
            text = f"no GPU that Gres= declares has the file {file}, {_INVAL}. Correct File=."
        yield record.line.fault("shard-without-gpu", text)
    for record in records:
        if record.files and record.amount % len(record.files):
            text = f"{record.amount} does not divide among {plural(len(record.files), 'file')}, {_INVAL}."
            yield record.line.fault("gres-count-mismatch", f"{text} Count= is the sum over them; make it a multiple.")


def _type_faults(registration: Registration, name: str, release: Release | None) -> Iterator[Fault]:
    """Check the types that Gres= gives to shares. A share takes the type of its GPU, whatever its own line says."""
    node = registration.node
    gpus = registration.gpus
    declared = {entry.type: entry.amount for entry in node.entries_by_type(name)}
    if None in declared:
        return
    fix = f"Declare {name} without a type"
    if not has_per_gpu_counts(registration):
        text = f"Gres= gives {name} a type, which the GPUs lack, so Slurm drops it and no job can ask for it."
        yield node.line.fault("gres-type-mismatch", f"{text} {fix}.")
        return
    shares = shares_per_gpu(registration, name)
    for type_, amount in declared.items():
        found = sum(count for gpu, count in zip(gpus, shares) if gpu.type == type_)
        if found < amount:
            text = f"Gres= has {name}:{type_}:{amount}, and GPUs of that type get {found}, {_INVAL}."
            yield node.line.fault("gres-type-mismatch", f"{text} {fix}.")
            return
    left_out = next((gpu for gpu in gpus if gpu.type not in declared), None)
    if left_out:
        since = releases.EVERY_TYPE_DECLARED
        text = f"Gres= gives {name} types, and leaves out {left_out.type}."
        text += f" From {since}, Slurm marks the node INVAL for it. {fix}."
        yield node.line.fault("gres-type-mismatch", text, releases.error_from(release, since))


def _changed_counts(registration: Registration, name: str) -> Iterator[Fault]:
    """Find a node that comes up, but whose GPUs get other counts than gres.conf gives them."""
    node = registration.node
    gres = registration.gres[name]
    if not gres.listed:
        return
    line = gres.listed[0].line
    counts = registration.describe_counts(name)
    written = _assign_by_file(gres.listed, registration.gpus)
    actual = shares_per_gpu(registration, name)
    totals_agree = gres.listed_count == node.total(name)
    # Unmatched files can explain why the totals differ, and then they are reported below, not the changed counts.
    # They do not explain it if the matched files alone add up to Gres=.
    blames_unmatched = not totals_agree and bool(written.unmatched) and sum(written.counts) != node.total(name)

    if gres.listed[0].files and written.counts != actual and not blames_unmatched:
        if not totals_agree:
            cause = f"{counts}. Make them agree"
        elif not any(record.files for record in gres.merged):
            cause = f"{node.line.place} gives {name} a type that these lines lack. Drop the type"
        else:
            cause = "the GPUs have neither Cores= nor a type that Gres= declares. Add one of them"
        before = ", ".join(map(str, written.counts))
        after = ", ".join(map(str, actual))
        code = "shard-counts-ignored" if totals_agree else "gres-count-mismatch"
        yield line.fault(code, f"Slurm silently turns the {name} counts {before} into {after}, because {cause}.")
        return
    for record, file in written.unmatched:
        is_on_several_lines = sum(file in other.files for other in gres.listed) > 1
        if is_on_several_lines:
            text = f"{file} has its {name} count already, so Slurm drops this one. Give each GPU one."
            yield record.line.fault("gres-lines-conflict", text)
            return
    if not totals_agree:
        yield line.fault("gres-count-mismatch", f"{counts}, of which Slurm drops the rest. Make them agree.", WARNING)
