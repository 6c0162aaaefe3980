"""Checks of one rank: its allocation against the hardware, the nested view and the environment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rverify.base.text import named_ids, plural
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding
from rverify.topology.model import Gpu, Topology
from rverify.verify.findings import ERROR, WARNING, Fault
from rverify.verify.health import gone_cards, gone_since, health_faults

_LISTED = 4


def against_hardware(held: Holding, node: Topology, recorded: Topology | None = None) -> Iterator[Fault]:
    """`recorded` is the node, or a part of it, as it was when the allocation was made."""
    cores, gpus = held.cores - node.core_ids, held.gpus - node.gpu_ids
    if cores:
        has = named_ids("core", node.core_ids)
        yield Fault("core-missing", ERROR, cores, f"{_are('core', cores)} allocated, but the node has {has}.")
    if gpus and not node.has_io:
        yield _no_io(gpus)
    elif recorded and node.has_io and (faults := list(_since(recorded, held.gpus, node))):
        yield from faults
    elif gpus:
        has = named_ids("GPU", node.gpu_ids)
        cure = "Compare R with the hardware: rverify show"
        yield Fault("gpu-missing", ERROR, gpus, f"{_are('GPU', gpus)} allocated, but the node has {has}.\n{cure}")
    yield from health_faults(node.gpu(gpu) for gpu in held.gpus & node.gpu_ids)


def advice(held: Holding, node: Topology) -> Iterator[Fault]:
    """What is sound but slow or uncertain."""
    present = [node.gpu(gpu) for gpu in held.gpus & node.gpu_ids]
    far = [gpu for gpu in present if held.cores & node.core_ids and not gpu.cores & held.cores]
    if far:
        near = IdSet.union(gpu.cores for gpu in far)
        where = f"Local: {named_ids('core', near)}" if near else "No core of this topology is local"
        detail = f"{_subject(far)} far from every allocated core, so transfers are slower.\n{where}."
        yield Fault("gpu-remote", WARNING, _ids(far), detail)
    yield from uncertain_ids(present, node)


def uncertain_ids(gpus: list[Gpu], node: Topology) -> Iterator[Fault]:
    """Those of these GPUs' ids that are a guess, or that hwloc's backends dispute."""
    yield from _inferred(gpus)
    yield from (doubt._replace(ids=doubt.ids & _ids(gpus)) for doubt in node.doubts if doubt.ids & _ids(gpus))


def mig_faults(gpus: list[Gpu]) -> Iterator[Fault]:
    """For the GPUs of one process."""
    nvidia = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    if len(nvidia) > 1 and any(gpu.is_mig for gpu in nvidia):
        detail = f"{named_ids('GPU', _ids(nvidia))} include a MIG instance, which CUDA uses only alone."
        yield Fault("mig-combined", WARNING, _ids(nvidia), f"{detail}\nGive each process one instance.")


def against_view(held: Holding, seen: Topology, node: Topology | None) -> Iterator[Fault]:
    """Compare with what a nested instance sees: by identity if the whole node is known, else by id."""
    if node is None:
        yield from _view_by_number(held, seen)
        return
    visible = IdSet.union(core.pus for core in seen.cores)
    cores = IdSet(core for core in held.cores & node.core_ids if not node.cores[core].pus & visible)
    if cores:
        detail = f"{_are('core', cores)} allocated but not visible: the instance has CPUs {visible or '(none)'}."
        yield Fault("core-missing", ERROR, cores, detail)
    allocated = [node.gpu(gpu) for gpu in held.gpus & node.gpu_ids]
    in_view = {gpu.identity: gpu for gpu in seen.gpus}
    lost = [gpu for gpu in allocated if gpu.identity not in in_view]
    if lost:
        detail = f"{_subject(lost)} allocated but not visible.\n{_why_lost(lost, held, node, seen)}"
        yield Fault("gpu-missing", ERROR, _ids(lost), detail)
    moved = [gpu for gpu in allocated if seen.stamped and in_view.get(gpu.identity, gpu).id != gpu.id]
    if moved:
        now = ", ".join(f"{gpu.id} as {in_view[gpu.identity].id}" for gpu in moved[:_LISTED])
        detail = f"{_subject(moved)} visible under another id ({now}). Restrict the topology again."
        yield Fault("gpu-renumbered", ERROR, _ids(moved), detail)
    on_node, mine = {gpu.identity: gpu for gpu in node.gpus}, {gpu.identity for gpu in allocated}
    yield from _extra([on_node.get(identity, gpu) for identity, gpu in in_view.items() if identity not in mine])


def against_environment(
    gpus: IdSet, node: Topology, env: Mapping[str, str], accessible: IdSet | None, per_task: bool
) -> Iterator[Fault]:
    """`per_task`: a task may have been given only some of its rank's GPUs."""
    from rverify.binding.masks import read_masks

    selection = read_masks(node, env, accessible)
    expected = gpus & node.gpu_ids
    wrong = selection.gpus - expected
    if selection.is_resolved and not (per_task and selection.gpus):
        wrong |= expected - selection.gpus
    causes = [problem.detail for problem in selection.problems if problem.severity == ERROR]
    if wrong or causes:
        masks = " and ".join(f"{name}={env[name][:80]}" for name in selection.variables)
        selects = f"with {masks}, a process sees" if masks else "no mask is set, so a process sees"
        detail = f"{selects} {named_ids('GPU', selection.gpus)}; the job holds {named_ids('GPU', expected)}."
        cure = [f"Set it with: rverify env --gpus {expected}"] if expected and not causes else []
        yield Fault("env-mismatch", ERROR if expected or masks else WARNING, wrong, "\n".join([detail, *causes, *cure]))
    yield from mig_faults([node.gpu(gpu) for gpu in selection.gpus & expected])
    yield from (problem._replace(ids=expected) for problem in selection.problems if problem.severity == WARNING)


def _view_by_number(held: Holding, seen: Topology) -> Iterator[Fault]:
    if len(seen.cores) < len(held.cores):
        detail = f"{plural(len(held.cores), 'core')} allocated, {len(seen.cores)} visible. --topology tells which."
        yield Fault("core-missing", ERROR, held.cores - held.cores.select(seen.core_ids), detail)
    lost = held.gpus - seen.gpu_ids
    if lost and not seen.has_io:
        yield _no_io(lost)
    elif lost:
        visible = named_ids("GPU", seen.gpu_ids)
        detail = f"{_are('GPU', lost)} allocated but not visible: the instance sees {visible}.\n{_LOAD_THE_PLUGIN}"
        yield Fault("gpu-missing", ERROR, lost, detail)
    yield from _extra([gpu for gpu in seen.gpus if gpu.id not in held.gpus])
    yield from _inferred([gpu for gpu in seen.gpus if held.gpus])


_LOAD_THE_PLUGIN = "Load the Flux plugin: rverify flux env"


def _why_lost(lost: list[Gpu], held: Holding, node: Topology, seen: Topology) -> str:
    if seen.stamped or any(gpu.cores & held.cores for gpu in lost):
        return "The view was made for another allocation, or without that device."
    packages = IdSet(gpu.package for gpu in lost if gpu.package is not None)
    used = IdSet(package for core in held.cores & node.core_ids if (package := node.cores[core].package) is not None)
    near = IdSet.union(gpu.cores for gpu in lost)
    place = (
        f"on {named_ids('package', packages)}" if packages and not packages & used else f"by {named_ids('core', near)}"
    )
    they, them = ("It is", "it") if len(lost) == 1 else ("They are", "them")
    return f"{they} {place}, where the job has no cores, so the restriction dropped {them}. {_LOAD_THE_PLUGIN}"


def _extra(gpus: list[Gpu]) -> Iterator[Fault]:
    if gpus:
        detail = f"{_subject(gpus)} visible but not allocated, so the instance could use another job's GPU."
        yield Fault("gpu-extra", WARNING, _ids(gpus), detail)


def _inferred(gpus: list[Gpu]) -> Iterator[Fault]:
    ids = _ids([gpu for gpu in gpus if gpu.inferred])
    if ids:
        cure = "The runtime may count otherwise; its driver can tell. On that node: rverify dump"
        yield Fault("gpu-ids-inferred", WARNING, ids, f"{_are('GPU', ids)} numbered by PCI order.\n{cure}")


def _since(recorded: Topology, held: IdSet, node: Topology) -> Iterator[Fault]:
    """When a card goes, later ones take its id, so the id that the node lacks is not that of the card that is gone."""
    gone, has = gone_since(recorded, node), f"It now has {named_ids('GPU', node.gpu_ids)}"
    if own := [gpu for gpu in gone if gpu.id in held]:
        detail = f"{_were(own)} allocated and gone from the node."
        yield Fault("gpu-missing", ERROR, _ids(own), f"{detail}\n{has}, so later cards may have new ids: rverify show")
    elif gone and (absent := held - node.gpu_ids):
        detail = f"{_are('GPU', absent)} allocated, but {_were(gone)} gone from the node."
        yield Fault("gpu-missing", ERROR, absent, f"{detail}\n{has}, so later cards have new ids: rverify show")
    elif gone:
        now = {gpu.identity: gpu.id for gpu in node.gpus}
        if moved := IdSet(gpu.id for gpu in recorded.gpus if now.get(gpu.identity, gpu.id) != gpu.id) & held:
            detail = f"{_are('GPU', moved)} no longer what was allocated, because {_were(gone)} gone from the node."
            yield Fault("gpu-renumbered", ERROR, moved, f"{detail}\n{has}. Allocate again.")


def _were(gone: list[Gpu]) -> str:
    cards = gone_cards(gone)
    names = " and ".join(f"{named_ids('GPU', card.ids)}, {card.name}," for card in cards[:_LISTED])
    return f"{names}{' and more' * (len(cards) > _LISTED)} {'is' if len(gone) == 1 else 'are'}"


def _no_io(gpus: IdSet) -> Fault:
    detail = f"{_are('GPU', gpus)} allocated, but the XML has no I/O devices at all, so it cannot vouch for a GPU."
    return Fault("no-io-devices", ERROR, gpus, f"{detail}\nDump it again with: lstopo --whole-io --of xml")


def _are(noun: str, ids: IdSet) -> str:
    return f"{named_ids(noun, ids)} {'is' if len(ids) == 1 else 'are'}"


def _subject(gpus: list[Gpu]) -> str:
    if len(gpus) > _LISTED:
        return _are("GPU", _ids(gpus))
    return f"{' and '.join(gpu.describe() for gpu in gpus)} {'is' if len(gpus) == 1 else 'are'}"


def _ids(gpus: list[Gpu]) -> IdSet:
    return IdSet(gpu.id for gpu in gpus)
