"""The keys of the TaskProlog's table, for the type checker. Nothing imports this at run time."""

from __future__ import annotations

from typing import TypedDict


class VendorRules(TypedDict):
    """The variables that one vendor's runtime reads."""

    vendor: str
    mask: str  # the variable that selects its GPUs
    settings: dict[str, str]  # variables that must go with the mask
    hidden: dict[str, str]  # variables that hide all of its GPUs
    borrowed: str | None  # another vendor's mask, which the runtime reads too
    shield: str | None  # a second mask, applied after `mask`; while it is set, `borrowed` is not read
    order: str | None  # the variable in `settings` that fixes the GPUs' order; a stored table may lack the key
    ignores_mask_order: bool  # the runtime numbers a mask's GPUs in ascending order


class FabricRules(TypedDict):
    """A variable that selects the NICs of one kind of fabric."""

    kind: str
    variable: str
    prefix: str  # goes before the list of NICs


class NodeRules(TypedDict):
    """The rules for the vendors and fabrics that a node has."""

    vendors: list[VendorRules]
    fabrics: list[FabricRules]
    stale: list[str]  # masks that must not be inherited, since they would filter the task's GPUs again


class Gpu(TypedDict):
    """One row of the table."""

    vendor: str
    index: int  # its number in its runtime, where every GPU can be opened
    uuid: str | None
    file: str | None  # the device file that a cgroup allows or denies
    nics: dict[str, list[str]]  # by kind of fabric
    # A stored table may lack these two.
    cpu_rings: list[str]  # ever wider sets of CPUs around it, as hexadecimal masks; the first has its local CPUs
    kind: str | None  # equal for GPUs that may take each other's places; None for one that must keep its own


class Numbering(TypedDict):
    """Slurm's numbering of the GPUs, on a node where that differs from the runtimes'."""

    mask: str  # the variable that has Slurm's numbers
    copy: str  # the variable in which Slurm's numbers are saved when `mask` is rewritten
    rows: list[int]  # the row of each of Slurm's GPUs
    uuids: dict[str, str]  # by row, for GPUs that no index selects
    counts_from_zero: bool  # Slurm numbers only the task's own GPUs, as it does under ConstrainDevices


class Table(TypedDict):
    """The whole file."""

    version: int
    rules: NodeRules
    gpus: list[Gpu]
    numbering: Numbering | None  # a stored table may lack the key
