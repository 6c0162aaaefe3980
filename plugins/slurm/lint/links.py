"""Find a Links= that Slurm accepts, but by which jobs of several GPUs get cards that are not linked.

Such a node comes up, so these are warnings.
"""

from __future__ import annotations

from collections.abc import Iterator

from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.gres_lines import OWN_LINK
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.slurmd.devices import Device
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.topology.faults import WARNING, Fault


def link_faults(config: NodeConfig, release: Release | None) -> Iterator[Fault]:
    """Yield the faults in one node's Links=. `release` is None if it is not known."""
    if config.autodetect:
        return  # the driver's links count, whatever the lines say
    yield from _links_in_another_order(config)
    if release is not None and release >= releases.LEAST_LINKED_GPUS_FIRST:
        yield from _unlinked_gpus_preferred(config, release)


def _links_in_another_order(config: NodeConfig) -> Iterator[Fault]:
    """Find the first GPU whose own entry in Links= is not at the index that Slurm gives it."""
    for index, gpu in enumerate(config.gpus):
        if not gpu.links:
            continue
        own_entry = gpu.links.index(OWN_LINK)
        if own_entry != index:
            text = (
                f"this GPU has Slurm's index {index}, and Links= has its -1 at index {own_entry}."
                f" Slurm takes the entries for other GPUs, and from {releases.LEAST_LINKED_GPUS_FIRST} a job of several"
                " GPUs may never start. Give each GPU a line, and order the entries by type as in Gres=, then by line."
            )
            yield gpu.line.fault("links-invalid", text, WARNING, config.ids_at([index]))
            return


def _unlinked_gpus_preferred(config: NodeConfig, release: Release) -> Iterator[Fault]:
    """Find a node where some GPUs have more links between them than others, so that Slurm prefers the others."""
    first = next((gpu for gpu in config.gpus if _has_unequal_links(gpu)), None)
    if first:
        text = (
            f"by Links=, Slurm {release} gives a job the GPUs with the fewest links between them, unless it asks with"
            " --gpus. Take Links= out, or run `rverify slurm gres-conf` again."
        )
        yield first.line.fault("unlinked-gpus-preferred", text, WARNING, IdSet(config.ids))


def _has_unequal_links(gpu: Device) -> bool:
    """Return whether a GPU has more links to some of the other GPUs than to the rest."""
    return len(set(gpu.links) - {OWN_LINK}) > 1
