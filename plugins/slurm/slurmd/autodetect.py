"""Model AutoDetect= in gres.conf: which plugin a node uses, and which of the node's GPUs that plugin gives to Slurm."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rverify.base.text import named_ids, natural_key, plural, quoted
from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.lines import Line
from rverify.plugins.slurm.conf.releases import OLDEST, Release
from rverify.plugins.slurm.slurmd.devices import Device
from rverify.plugins.slurm.slurmd.divided_cards import is_from_driver, without_extra_tiles
from rverify.plugins.slurm.slurmd.identity import identify
from rverify.rspec.idset import IdSet
from rverify.topology.faults import ERROR, WARNING, Fault
from rverify.topology.model import Gpu, Topology

_MIG_TYPE = re.compile(r"[0-9]g\.[0-9]+gb|(^|_)[0-9]g\.?$", re.IGNORECASE)
# These backends report a card's name as Slurm's plugins see it. Others take it from the PCI database.
_BACKENDS_WITH_DRIVER_NAMES = ("nvml", "cuda", "rsmi", "ze")


class Plugin(NamedTuple):
    """One of the values of AutoDetect=."""

    name: str
    vendor: str | None  # None if it tries every vendor
    since: Release = OLDEST
    reports_links: bool = True


# Slurm searches the value for these names, in this order.
_PLUGINS = (
    Plugin("full", None, Release(26, 5)),
    Plugin("nvml", "nvidia"),
    Plugin("rsmi", "amd"),
    Plugin("oneapi", "intel"),
    Plugin("nrt", "aws", Release(23, 11)),
    Plugin("nvidia", "nvidia", Release(24, 11), reports_links=False),
)
_OFF = Plugin("off", None)


class AutoDetect(NamedTuple):
    """An AutoDetect= setting, and the line that gives it."""

    plugin: Plugin
    line: Line

    def __str__(self) -> str:
        return f"AutoDetect={self.plugin.name}"


class Detection(NamedTuple):
    """A node's GPUs in the order that AutoDetect gives them, and the faults found on the way."""

    devices: list[Device]
    faults: list[Fault]


def setting_in_force(lines: Sequence[Line], release: Release | None, faults: list[Fault]) -> AutoDetect | None:
    """Return the AutoDetect that a node's lines of gres.conf give it, or None if that is off or absent.

    A line that names the node overrides one for all nodes. Settings that Slurm refuses or drops are added to `faults`.
    """
    for_all_nodes: AutoDetect | None = None
    for_this_node: AutoDetect | None = None
    for line in lines:
        value = line.values.get("autodetect")
        if not value:
            continue
        plugin = _find_plugin(value.lower(), release)
        if line.first_key == "name":
            text = "Slurm drops AutoDetect= on a line that starts with Name=. Give it its own line, or use NodeName=."
            faults.append(line.fault("autodetect-invalid", text))
        elif plugin is None:
            names = ", ".join(known.name for known in _plugins_of(release))
            text = f"Slurm knows no AutoDetect={value}, and drops it. Use one of {names}, off."
            faults.append(line.fault("autodetect-invalid", text))
        elif line.first_key != "nodename":
            for_all_nodes = AutoDetect(plugin, line)
        elif for_this_node and for_this_node.plugin != plugin:
            text = f"{for_this_node.line.place} gives this node {for_this_node}, so slurmd does not start."
            faults.append(line.fault("autodetect-invalid", f"{text} Keep one of the two."))
        else:
            for_this_node = AutoDetect(plugin, line)
    setting = for_this_node or for_all_nodes
    return None if setting is None or setting.plugin == _OFF else setting


def is_mig_type(type_: str | None) -> bool:
    """Return whether a GPU type names a MIG profile, as `1g.5gb` and `a100_3g` do."""
    return bool(_MIG_TYPE.search(type_ or ""))


def detected_name(gpu: Gpu) -> str:
    """Return the name that AutoDetect gives a GPU, such as `nvidia_a100-sxm4-40gb`. A type must be a part of it."""
    name = (gpu.model or "").lower().replace(" ", "_")
    if not gpu.is_mig:
        return name
    card_name = name.partition("_mig_")[0].partition("-")[0]
    return f"{card_name}_{gpu.profile}"


def detection_order(id_: int, is_mig: bool, release: Release | None) -> tuple[bool, int]:
    """Return the key by which AutoDetect sorts a GPU: the driver's order, in which MIG instances may come last."""
    return (is_mig and releases.or_assumed(release) >= releases.MIG_AFTER_WHOLE_CARDS, id_)


def detect(
    setting: AutoDetect, declared: Sequence[Device], topology: Topology | None, release: Release | None
) -> Detection:
    """Match the declared GPUs with those of a topology, as the plugin would, and put them in its order.

    A GPU to which gres.conf gives no file must be found on the node. If it is not, it still stays in the list, so that
    one mistake gives only one fault.
    """
    if not declared or setting.plugin.vendor == "aws":
        return Detection(list(declared), [])
    if topology is None or not topology.has_io:
        return Detection(_in_presumed_order(declared, release), [])
    vendor = setting.plugin.vendor or next(iter(topology.vendors), None)
    present = [gpu for gpu in without_extra_tiles(topology) if gpu.vendor == vendor]
    if not present:
        return Detection(list(declared), list(_wrong_vendor_faults(setting, declared, topology)))
    if mig_fault := _mig_fault(setting, declared, present):
        return Detection(list(declared), [mig_fault])

    matched = _match_by_type(declared, present)
    unmatched = [device for index, device in enumerate(declared) if index not in matched]
    not_found = [device for device in unmatched if not device.files]
    faults = list(_type_faults(setting, not_found, declared, present))
    faults += _core_faults(setting, [declared[index] for index in matched], present)
    if len(declared) < len(present) and not not_found:
        matched_ids = {gpu.id for gpu in matched.values()}
        undeclared = [gpu for gpu in present if gpu.id not in matched_ids]
        has_links = any(not gpu.is_mig for gpu in matched.values())  # MIG instances have none
        faults.append(_undeclared_fault(setting, undeclared, has_links))

    devices = []
    for index in sorted(matched, key=lambda index: detection_order(matched[index].id, matched[index].is_mig, release)):
        device = declared[index]
        devices.append(device if device.files else device._replace(detected=matched[index]))
    # Slurm keeps a GPU with files that the plugin does not match, and sorts those by their files.
    unmatched.sort(key=lambda device: (not device.files, natural_key(",".join(device.files))))
    return Detection(devices + unmatched, faults)


def _in_presumed_order(declared: Sequence[Device], release: Release | None) -> list[Device]:
    """Sort GPUs as the plugin would, going by the comments and files of their lines. Without files, keep the order."""
    if not all(device.files for device in declared):
        return list(declared)
    pairs = list(zip(declared, identify(declared, None)))
    pairs.sort(key=lambda pair: detection_order(pair[1].ids.first, pair[0].is_mig, release))
    return [device for device, _ in pairs]


def _plugins_of(release: Release | None) -> list[Plugin]:
    return [plugin for plugin in _PLUGINS if releases.has_feature(release, plugin.since)]


def _find_plugin(value: str, release: Release | None) -> Plugin | None:
    if value == "off":
        return _OFF
    return next((plugin for plugin in _plugins_of(release) if plugin.name in value), None)


def _type_fits(device: Device, gpu: Gpu) -> bool:
    return (device.type or "").lower() in detected_name(gpu)


def _match_by_type(declared: Sequence[Device], present: Sequence[Gpu]) -> dict[int, Gpu]:
    """Give each declared GPU a card whose name contains its type. The keys are positions in `declared`."""

    def precedence(index: int) -> tuple[bool, int]:
        # GPUs with files choose first. Then longer types do, as in Slurm, or `a100` could take the `a100_80gb` card.
        device = declared[index]
        return (not device.files, -len(device.type or ""))

    free = list(present)
    matched = {}
    for index in sorted(range(len(declared)), key=precedence):
        device = declared[index]
        candidates = [gpu for gpu in free if not gpu.model or _type_fits(device, gpu)]
        if device.files:
            # Prefer the card that has these files, and then the one whose position is the number in their name.
            candidates.sort(key=lambda gpu: (gpu.device_files != device.files, gpu.index != device.card_minor))
        if candidates:
            matched[index] = candidates[0]
            free.remove(candidates[0])
    return matched


def _wrong_vendor_faults(setting: AutoDetect, declared: Sequence[Device], topology: Topology) -> Iterator[Fault]:
    if not topology.gpus:
        return
    right_plugin = next((plugin.name for plugin in _PLUGINS if plugin.vendor in topology.vendors), None)
    text = f"{setting} finds nothing on a node whose GPUs are {' and '.join(topology.vendors)}."
    fix = f"Use AutoDetect={right_plugin}" if right_plugin else "List each GPU with File="
    severity = WARNING if all(device.files for device in declared) else ERROR
    yield setting.line.fault("autodetect-wrong-vendor", f"{text} {fix}.", severity, topology.gpu_ids)


def _mig_fault(setting: AutoDetect, declared: Sequence[Device], present: Sequence[Gpu]) -> Fault | None:
    """Return a fault if Gres= declares MIG instances that the plugin cannot find, or that the topology cannot show."""
    instance = next((device for device in declared if not device.files and is_mig_type(device.type)), None)
    if instance is None:
        return None
    if setting.plugin.name == "nvidia":
        return setting.line.fault("autodetect-invalid", f"{setting} finds no MIG instances. Use AutoDetect=nvml.")
    if present[0].vendor == "nvidia" and not any(gpu.is_mig or is_from_driver(gpu) for gpu in present):
        text = f"hwloc does not show MIG instances, so {instance.type} is not checked. Dump with: rverify dump"
        return instance.line.fault("mig-unknown", text, WARNING)
    return None


def _type_faults(
    setting: AutoDetect, not_found: Sequence[Device], declared: Sequence[Device], present: Sequence[Gpu]
) -> Iterator[Fault]:
    """Yield a fault for each declared type of which the plugin finds too few cards."""
    if len(declared) > len(present) and all(_type_fits(device, gpu) for device in not_found for gpu in present):
        return  # the types are right and a GPU is missing, which lint's comparison with the hardware reports
    counts_by_name = Counter(map(detected_name, present))
    found = ", ".join(f"{count} of {name}" for name, count in counts_by_name.items())
    is_certain = all(gpu.backend in _BACKENDS_WITH_DRIVER_NAMES for gpu in present)
    one_of_each_type = {device.type: device for device in not_found if device.type}
    for type_, device in one_of_each_type.items():
        wanted = plural(sum(other.type == type_ for other in declared), "GPU")
        text = f"Slurm wants {wanted} of the type {quoted(type_)}, and {setting} finds {found}"
        if not is_certain:
            text += ", if the driver names them as this dump does, which is a guess"
        fix = "A type must be a part of the card's name"
        yield device.line.fault("gres-type-mismatch", f"{text}. {fix}.", ERROR if is_certain else WARNING)


def _core_faults(setting: AutoDetect, devices: Sequence[Device], present: Sequence[Gpu]) -> Iterator[Fault]:
    """Yield a fault for each GPU whose Cores= is not what the driver reports for any card."""
    reported = dict.fromkeys(gpu.cores for gpu in present if gpu.cores)
    for device in devices:
        if reported and device.cores and device.cores not in reported:
            text = f"{setting} drops a GPU whose Cores={device.cores} is not exactly what the driver reports"
            choices = " or ".join(map(str, reported))
            yield device.line.fault("cores-not-local", f"{text}, which is {choices}. Leave Cores= out.")


def _undeclared_fault(setting: AutoDetect, undeclared: Sequence[Gpu], has_links: bool) -> Fault:
    ids = IdSet(gpu.id for gpu in undeclared)
    text = f"{setting} finds {named_ids('GPU', ids)}, which Gres= does not declare"
    if not (has_links and setting.plugin.reports_links):
        return setting.line.fault("gpu-extra", f"{text} and any job can open. Declare every GPU.", WARNING, ids)
    # The plugin writes a Links= entry for every card that it sees, and the controller refuses more entries than Gres=
    # has GPUs. Only a dump from the driver tells which cards the plugin sees.
    is_certain = all(map(is_from_driver, undeclared))
    effect = "Slurm marks the node INVAL"
    if not is_certain:
        effect += " if the driver shows slurmd every card, which is a guess"
    fix = "Declare every GPU, or list those to use with File= and AutoDetect=off"
    return setting.line.fault("gpu-extra", f"{text}. {effect}. {fix}.", ERROR if is_certain else WARNING, ids)
