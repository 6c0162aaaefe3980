"""List the edits that the admin must make in slurm.conf and cgroup.conf, which `gres-conf` never changes itself."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rverify.plugins.slurm.conf.hostnames import compress, expand
from rverify.plugins.slurm.conf.lines import Line
from rverify.plugins.slurm.generate.site.nodes_file import without_hosts
from rverify.plugins.slurm.generate.site.records import NODES_FILE
from rverify.plugins.slurm.generate.site.settings import Setting
from rverify.plugins.slurm.generate.site.site_conf import SiteConf, names_hosts

CONSTRAIN_DEVICES = "ConstrainDevices=yes"


class Edit(NamedTuple):
    """A change to the lines from `first` to `last` of a file. The field names are keys of `--json`."""

    path: str
    first: int
    last: int
    key: str  # the line's first key, as it is written
    replacement: str | None  # None to delete the lines

    @classmethod
    def for_line(cls, line: Line, replacement: str | None = None) -> Edit:
        """Return the edit that replaces or deletes a line, with the lines that continue it."""
        first_pair = next(iter(line.pairs().values()))
        return cls(line.path, line.number, line.number + line.length - 1, first_pair.key, replacement)

    def describe(self) -> str:
        """Return the instruction for the admin."""
        lines = str(self.first) if self.first == self.last else f"{self.first}-{self.last}"
        if self.replacement:
            return f"{self.path}:{lines}: replace this line with: {self.replacement}"
        return f"{self.path}:{lines}: delete this {self.key} line, which has a new one"


class AdminSteps(NamedTuple):
    """The edits to make, and the lines to add at the end of each file. The field names are keys of `--json`."""

    edits: list[Edit]
    slurm_conf: list[str]
    cgroup_conf: list[str]
    drain: list[str]  # the hosts whose jobs must end first

    def describe(self) -> Iterator[str]:
        """Yield the instructions for the admin, line by line."""
        if self.drain:
            # The controller knows a running job's GPUs only by their indexes.
            effect = "or Slurm can give out a GPU that is in use, since their order changes"
            yield f"Drain {compress(self.drain)} and let the jobs end before a daemon reads the new files, {effect}"
        yield from (edit.describe() for edit in self.edits)
        if self.cgroup_conf:
            yield f"cgroup.conf needs {' and '.join(self.cgroup_conf)}"
        if self.slurm_conf:
            yield "slurm.conf needs, at its end:"
            yield from (f"  {line}" for line in self.slurm_conf)

    def to_json(self) -> dict[str, object]:
        """Return the steps as `--json` prints them."""
        return {**self._asdict(), "edits": [edit._asdict() for edit in self.edits]}


def admin_steps(site: SiteConf, hosts: Collection[str], settings: Sequence[Setting], drain: list[str]) -> AdminSteps:
    """Return the steps that remain once rverify-nodes.conf has these hosts, beside those of earlier runs."""
    moved_hosts = {*hosts, *site.generated_pairs}
    missing = [setting for setting in settings if not setting.is_in_force(site)]
    replaced_keys = {"grestypes", *(setting.key.lower() for setting in missing)}

    # The site's lines for those settings and hosts must go, or Slurm would have them twice.
    edits = []
    for line in site.site_lines:
        if line.first_key in replaced_keys:
            others = [str(pair) for key, pair in line.pairs().items() if key not in replaced_keys]
            edits.append(Edit.for_line(line, " ".join(others) or None))
        elif names_hosts(line) and not moved_hosts.isdisjoint(expand(line.values["nodename"])):
            edits.append(Edit.for_line(line, without_hosts(line, moved_hosts)))

    slurm_conf = [str(setting) for setting in missing]
    if not site.includes_nodes_file:
        slurm_conf.append(f"Include {NODES_FILE}")

    if site.constrains_devices:
        return AdminSteps(edits, slurm_conf, [], drain)
    edits += (Edit.for_line(line) for line in site.cgroup_lines if list(line.values) == ["constraindevices"])
    return AdminSteps(edits, slurm_conf, [CONSTRAIN_DEVICES], drain)
