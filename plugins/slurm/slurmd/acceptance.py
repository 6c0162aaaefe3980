"""Find what slurmctld refuses or drops when a node registers: wrong counts, types, cores and links."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rverify.base.text import plural, quoted
from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.gres_lines import SHARED_GRES, GresRecord
from rverify.plugins.slurm.conf.node_lines import NodeLine
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.plugins.slurm.slurmd.sharing import has_per_gpu_counts, multiple_files_faults, sharing_faults
from rverify.rspec.idset import IdSet
from rverify.topology.faults import ERROR, WARNING, Fault

_INVAL = "so Slurm marks the node INVAL"


def acceptance_faults(config: NodeConfig) -> Iterator[Fault]:
    """Yield every fault that keeps a node from coming up with the GRES that its files describe."""
    registration = config.registration
    yield from registration.faults
    yield from _malformed_entries(config.node)
    yield from _lines_without_name(config)
    for name in registration.gres:
        yield from _faults_of_one_gres(config, name)
    shared_names = [name for name in SHARED_GRES if name in config.conf.gres_types]
    yield from multiple_files_faults(registration, shared_names, config.release)
    yield from _core_faults(config)
    yield from _select_linear_faults(config)
    yield from _too_many_links(config)
    yield from _cloud_autodetect_faults(config)
    yield from _shards_beside_mps(config)


def socket_faults(config: NodeConfig, cores: IdSet, subject: str) -> Iterator[Fault]:
    """Yield a fault if a GPU's cores are neither one whole socket nor all sockets. `subject` starts its message.

    The controller takes the sockets from the NodeName line, whatever the hardware has.
    """
    node = config.node
    socket_size = node.cores_per_socket
    whole_sockets = _widen_to_sockets(cores, socket_size)
    if whole_sockets != cores:
        since = releases.WHOLE_SOCKETS
        severity = releases.error_from(config.release, since)
        fix = f"Use Cores={whole_sockets}, or SlurmdParameters=numa_node_as_socket with a socket for each NUMA node"
        if config.socket_unit != "package":
            fix = f"SlurmdParameters changes what counts as a socket, so take {node.line.place} from `slurmd -C` again"
            if not config.release:
                severity = WARNING
        text = f"{subject} splits a socket. From {since}, Slurm marks the node INVAL for it. {fix}."
        yield Fault("cores-split-socket", severity, IdSet(), text)
    elif socket_size < len(cores) < node.cores:
        since = releases.ONE_SOCKET_OR_ALL
        fix = "Name one socket or all" if socket_size > 1 else "Give Sockets= and CoresPerSocket=, not only CPUs="
        text = f"{subject} is {len(cores) // socket_size} of the {node.sockets} sockets on {node.line.place}."
        text += f" From {since}, Slurm marks the node INVAL for it. {fix}."
        yield Fault("cores-split-socket", releases.error_from(config.release, since), IdSet(), text)


def _widen_to_sockets(cores: IdSet, socket_size: int) -> IdSet:
    """Return all cores of the sockets that `cores` touch. With 8 cores to a socket, 6-9 gives 0-15."""
    spans = []
    for first, last in cores.spans:
        first_socket = first // socket_size
        last_socket = last // socket_size
        spans.append((first_socket * socket_size, (last_socket + 1) * socket_size - 1))
    return IdSet.from_spans(spans)


def _lines_without_name(config: NodeConfig) -> Iterator[Fault]:
    for gres_line in config.conf.gres_lines_of(config.host):
        line = gres_line.line
        describes_a_gres = bool(set(line.values) - {"nodename", "autodetect"})
        if line.first_key == "nodename" and describes_a_gres and "name" not in line.values:
            yield line.fault("gres-line-invalid", "this line has no Name=, so Slurm drops it. Add Name=gpu.")


def _faults_of_one_gres(config: NodeConfig, name: str) -> Iterator[Fault]:
    node = config.node
    gres = config.registration.gres[name]
    types = {entry.type for entry in node.entries_by_type(name) if entry.amount}
    if name not in config.conf.gres_types:
        yield from _not_in_gres_types(config, name)
    elif None in types and len(types) > 1:
        text = f"some {name} entries of Gres= have a type and others none, so slurmd does not start."
        yield node.line.fault("gres-entry-invalid", f"{text} Give each a type.")
    elif any(entry.partition(":")[0] == name for entry in node.invalid_gres):
        return  # the invalid entry has its own fault, and without it the counts cannot agree
    elif name in SHARED_GRES:
        yield from sharing_faults(config.registration, name, config.release)
    elif gres.listed or gres.merged:
        yield from _count_faults(config, name)


def _malformed_entries(node: NodeLine) -> Iterator[Fault]:
    fix = "Write NAME:TYPE:COUNT, with the count last."
    for entry in node.invalid_gres:
        yield node.line.fault("gres-entry-invalid", f"Slurm drops or misreads {quoted(entry)} in Gres=. {fix}")
    if swapped := node.gpu_with_count_first:
        text = f"Slurm takes the count in {quoted(swapped)} for a type, which works only for a node's only GPU. {fix}"
        yield node.line.fault("gres-entry-invalid", text, WARNING)


def _not_in_gres_types(config: NodeConfig, name: str) -> Iterator[Fault]:
    listed = config.registration.gres[name].listed
    is_declared = config.node.total(name) > 0
    if listed or is_declared:
        other_case = next((known for known in config.conf.gres_types if known.lower() == name.lower()), None)
        fix = f"Spell it {other_case}, in that letter case" if other_case else "Add it"
        line = config.node.line if is_declared else listed[0].line
        yield line.fault("gres-type-missing", f"GresTypes lacks {name}, so Slurm drops it. {fix}.")


def _count_faults(config: NodeConfig, name: str) -> Iterator[Fault]:
    """Compare Gres= with gres.conf for a GRES that is not shared. Only the first kind of mismatch is reported."""
    node = config.node
    gres = config.registration.gres[name]
    declared_count = node.total(name)
    listed_count = gres.listed_count
    counts = config.registration.describe_counts(name)
    needs_files = name == "gpu" and not config.autodetect
    without_file = next((record for record in gres.listed if not record.files), None)
    unlisted = [record for record in gres.merged if record.line is node.line]  # in Gres=, and not in gres.conf
    used_count = sum(record.amount for record in gres.merged if record.line is not node.line)
    # The merge ignores the letter case of a type, and the controller does not.
    declared_types = {entry.type for entry in node.entries_by_type(name)}
    wrong_case = next((record for record in gres.merged if record.type not in declared_types), None)
    split_records = _type_in_several_parts(gres.merged) if name != "gpu" else []

    if needs_files and without_file and declared_count:
        text = "Slurm drops GPUs that have no File=, and marks the node INVAL. Give File=, or set AutoDetect=."
        yield without_file.line.fault("gpu-without-file", text)
    elif needs_files and listed_count < declared_count:
        fix = "Make them agree" if gres.listed else "List each with Name=gpu File=, or set AutoDetect="
        yield Fault("gres-count-mismatch", ERROR, IdSet(), f"{counts}, {_INVAL}. {fix}.")
    elif needs_files and unlisted:
        yield from _too_few_of_a_type(node, gres.listed, unlisted)
    elif wrong_case:
        text = f"Type={wrong_case.type} is in another letter case on {node.line.place}, and Slurm takes them for two."
        yield wrong_case.line.fault("gres-type-mismatch", f"{text} Spell them alike.")
    elif split_records:
        amounts = " and ".join(str(record.amount) for record in split_records)
        text = f"{name}:{split_records[0].type} comes in parts of {amounts}, and Slurm keeps only the last."
        fix = f"Give it one line, with the count that {node.line.place} has"
        yield split_records[0].line.fault("gres-count-mismatch", f"{text} {fix}.")
    elif used_count < listed_count:
        first = gres.listed[0]
        if declared_count or first.line.first_key == "nodename":
            effect = "of which Slurm drops what is not declared. Make them agree"
        elif first.files:
            effect = "for every node. slurmd stops where the files are absent, so start the line with NodeName="
        else:
            return  # a line without NodeName= or File= is harmless on a node that does not declare the GRES
        yield first.line.fault("gres-count-mismatch", f"{counts}, {effect}.", WARNING)
    elif unlisted and name != "gpu" and any(record.files for record in gres.listed):
        yield Fault("gres-count-mismatch", WARNING, IdSet(), f"{counts}, so some have no device. Make them agree.")


def _too_few_of_a_type(node: NodeLine, listed: Sequence[GresRecord], unlisted: Sequence[GresRecord]) -> Iterator[Fault]:
    """Yield a fault for each type of GPU of which gres.conf has fewer than Gres=, though it has enough in all."""
    listed_types = ", ".join(dict.fromkeys(record.type or "none" for record in listed))
    short_types = {record.type for record in unlisted}
    for entry in node.entries_by_type("gpu"):
        if entry.type in short_types:
            found = sum(record.amount for record in listed if (record.type or "").lower() == (entry.type or "").lower())
            text = f"Gres= has {entry}, and gres.conf has {found} of that type, {_INVAL}."
            yield node.line.fault("gres-type-mismatch", f"{text} The types there are: {listed_types}.")


def _type_in_several_parts(merged: Sequence[GresRecord]) -> list[GresRecord]:
    """Return the records of the first type that has more than one. Return none if the GRES has device files.

    If Gres= declares more than gres.conf lists, the difference counts as one more record.
    """
    if any(record.files for record in merged):
        return []
    for record in merged:
        same_type = [other for other in merged if other.type == record.type]
        if record.type and len(same_type) > 1:
            return same_type
    return []


def _core_faults(config: NodeConfig) -> Iterator[Fault]:
    """Check Cores= on each line that slurmd uses. A shard has the cores of its GPU, whatever its own line says."""
    node = config.node
    used_lines = {record.line.place for gres in config.registration.gres.values() for record in gres.merged}
    for record in config.registration.records:
        cores = record.cores
        line = record.line
        if not cores or record.name in SHARED_GRES or line.place not in used_lines:
            continue
        ids = config.ids_of([gpu for gpu in config.gpus if gpu.line is line])
        if cores.last >= node.cores:
            text = f"this line has Cores={cores}, and {node.line.place} has {plural(node.cores, 'core')}."
            fix = "Cores= takes logical core indexes, not CPU numbers"
            yield line.fault("cores-out-of-range", f"{text} {fix}.", ERROR, ids)
        elif record.files or config.autodetect:
            for fault in socket_faults(config, cores, f"Cores={cores}"):
                yield line.fault(fault.code, fault.detail, fault.severity, ids)


def _select_linear_faults(config: NodeConfig) -> Iterator[Fault]:
    """Find types of GPU that no job can get under select/linear.

    That plugin gives a job all of a node's cores, and every one of them must be in the Cores= of a GPU of the type.
    """
    if not config.conf.has("selecttype", "linear"):
        return
    all_cores = IdSet(range(config.node.cores))
    for type_ in dict.fromkeys(gpu.type for gpu in config.gpus):
        gpus = [gpu for gpu in config.gpus if gpu.type == type_]
        uncovered = all_cores - IdSet.union(gpu.cores or all_cores for gpu in gpus)
        if uncovered:
            name = f"gpu:{type_}" if type_ else "gpu"
            text = f"no {name} has the cores {uncovered}, so under select/linear no job can have one."
            yield gpus[0].line.fault("needs-cons-tres", f"{text} Set SelectType=select/cons_tres, or leave Cores= out.")


def _too_many_links(config: NodeConfig) -> Iterator[Fault]:
    """Find the first Links= that has more entries than the node has GPUs."""
    gpu_count = config.node.total("gpu")
    too_long = next((gpu for gpu in config.gpus if len(gpu.links) > gpu_count), None)
    if too_long is None:
        return
    is_checked = any(gpu.cores or gpu.type for gpu in config.gpus)
    if releases.or_assumed(config.release) >= releases.SHARED_GPUS_ALWAYS_CHECKED:
        is_checked = is_checked or any(config.node.total(name) for name in SHARED_GRES)
    effect = _INVAL if is_checked else "which Slurm ignores only as long as no line has Cores= or a type"
    text = f"Links= has {len(too_long.links)} entries for {plural(gpu_count, 'GPU')}, {effect}."
    yield too_long.line.fault("links-invalid", f"{text} Give one for each.", ERROR if is_checked else WARNING)


def _cloud_autodetect_faults(config: NodeConfig) -> Iterator[Fault]:
    setting = config.autodetect
    is_cloud_node = config.node.line.values.get("state", "").upper() == "CLOUD"
    if setting and config.conf.gres_types and is_cloud_node:
        fixed_in = releases.CLOUD_SURVIVES_AUTODETECT
        text = f"the controller cannot use {setting} for a State=CLOUD node, and before {fixed_in} does not start."
        severity = releases.error_before(config.release, fixed_in)
        yield setting.line.fault("autodetect-invalid", f"{text} List the GPUs, with AutoDetect=off.", severity)


def _shards_beside_mps(config: NodeConfig) -> Iterator[Fault]:
    """Find a node that has both shards and MPS. The controller ties only the later one in GresTypes to the GPUs."""
    gres_types = list(dict.fromkeys(config.conf.gres_types))
    # The controller first moves the names that precede gpu to the end.
    gpu_position = gres_types.index("gpu") if "gpu" in gres_types else 0
    reordered = gres_types[gpu_position:] + gres_types[:gpu_position]
    names = [name for name in reordered if name in SHARED_GRES and config.node.total(name)]
    if len(names) < 2:
        return
    earlier = names[0]
    has_files = any(record.files for record in config.registration.gres[earlier].merged)
    loses_counts = has_files and not has_per_gpu_counts(config.registration)
    effect = f"drops each GPU's {earlier} count" if loses_counts else "does not keep their jobs off one another's GPU"
    text = f"with both {' and '.join(names)} on a node, Slurm {effect}. Use one of them."
    yield config.node.line.fault("gres-lines-conflict", text, ERROR if loses_counts else WARNING)
