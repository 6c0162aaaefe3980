"""Work out the settings that slurm.conf needs, each merged with the value that the site has.

Slurm takes only the last line of a setting, so a line that rverify advises must repeat all of the site's entries.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.generate.site.site_conf import SiteConf
from rverify.plugins.slurm.lint.overrides import entries_of, normalized_entry
from rverify.plugins.slurm.lint.select_parameters import DEFAULT_RESOURCE, LEAST_LOADED, consumes_cpus, is_resource

# Earlier versions of rverify told every site to append these lines. A line that one of them overrides is the site's.
_ADVICE_OF_OLD_RELEASES = {
    "SelectTypeParameters": ["CR_Core", "LL_SHARED_GRES"],
    "TaskPlugin": ["task/cgroup", "task/affinity"],
    "SlurmdParameters": ["numa_node_as_socket"],
}


class Setting(NamedTuple):
    """A line of slurm.conf whose value is a comma list, such as TaskPlugin=task/cgroup,task/affinity."""

    key: str
    entries: list[str]

    def __str__(self) -> str:
        return f"{self.key}={','.join(self.entries)}"

    def is_in_force(self, site: SiteConf) -> bool:
        """Return whether the site's last line for this key has the same entries, in any order and spelling."""
        lines = site.lines_of(self.key.lower())
        in_force = entries_of(lines[-1], self.key) if lines else []
        return set(map(normalized_entry, in_force)) == set(map(normalized_entry, self.entries))


class Requirements(NamedTuple):
    """The features that the generated lines need from slurm.conf."""

    cons_tres: bool  # SelectType=select/cons_tres
    least_loaded: bool  # LL_SHARED_GRES in SelectTypeParameters
    in_line_order: bool  # no LL_SHARED_GRES, so that shards fill the GPUs in the order of the lines
    numa_as_socket: bool  # numa_node_as_socket in SlurmdParameters


class MergedSettings:
    """The `settings` that slurm.conf should have, and `warnings` about them. `release` is None if it is not known."""

    def __init__(self, site: SiteConf, requirements: Requirements, release: Release | None) -> None:
        self.warnings: list[str] = []
        self._site = site
        self._required = requirements
        self._release = release
        select_type = self._select_type()
        settings = [
            Setting("SelectType", [select_type]),
            Setting("SelectTypeParameters", self._select_parameters(select_type)),
            Setting("TaskPlugin", self._task_plugins()),
            Setting("SlurmdParameters", self._slurmd_parameters()),
        ]
        self.settings = [setting for setting in settings if setting.entries]

    def _select_type(self) -> str:
        """Return the site's SelectType, or select/cons_tres if it has none or the GPUs need that."""
        site_value = self._site.settings.get("selecttype", "")
        can_be_replaced = normalized_entry(site_value) in ("linear", "cons_res")
        if site_value and not (can_be_replaced and self._required.cons_tres):
            return site_value
        defaults_to_linear = self._release is not None and self._release < releases.CONS_TRES_BY_DEFAULT
        if site_value or (defaults_to_linear and self._site.site_pairs):
            old_value = site_value or "select/linear"
            text = f"these GPUs need select/cons_tres in place of {old_value}. Change it while no job runs"
            if normalized_entry(old_value) == "linear":
                text += ", and give OverSubscribe=EXCLUSIVE to partitions whose jobs should still get whole nodes"
            self.warnings.append(text)
        return "select/cons_tres"

    def _select_parameters(self, select_type: str) -> list[str]:
        """Return the site's SelectTypeParameters, with LL_SHARED_GRES only for a release that is known to take it."""
        words = self._site_entries("SelectTypeParameters")
        since = releases.LEAST_LOADED_SHARDS
        has_least_loaded = LEAST_LOADED.lower() in map(str.lower, words)
        without_least_loaded = [word for word in words if word.upper() != LEAST_LOADED] or [DEFAULT_RESOURCE]
        if has_least_loaded and self._required.in_line_order:
            words = without_least_loaded
            self.warnings.append(
                f"{LEAST_LOADED} must go for mode priority. Shards then fill GPUs in turn on all hosts"
            )
        elif self._release is None:
            if self._required.least_loaded and not has_least_loaded:
                fix = f"If it is {since} or later, name it with --slurm-version"
                self.warnings.append(f"mode load is left out, since Slurm's release is not known. {fix}")
        elif self._release >= since:
            if self._required.least_loaded and not has_least_loaded:
                words.append(LEAST_LOADED)
        elif has_least_loaded:
            words = without_least_loaded
            self.warnings.append(f"{LEAST_LOADED} must go: it stops every daemon of Slurm {self._release}")
        elif self._required.least_loaded:
            self.warnings.append(f"mode load needs Slurm {since}; {self._release} fills one GPU after the other")
        # select/cons_tres refuses a value that names no CPUs, cores or sockets, such as select/linear's CR_Memory.
        if words and normalized_entry(select_type) == "cons_tres" and not consumes_cpus(words):
            return [DEFAULT_RESOURCE, *(word for word in words if not is_resource(word))]
        return words

    def _task_plugins(self) -> list[str]:
        site_value = [plugin for plugin in self._site_entries("TaskPlugin") if normalized_entry(plugin) != "none"]
        return _union(site_value, ["task/cgroup"]) if site_value else ["task/cgroup", "task/affinity"]

    def _slurmd_parameters(self) -> list[str]:
        site_value = self._site_entries("SlurmdParameters")
        if self._required.numa_as_socket:
            return _union(site_value, ["numa_node_as_socket"])
        # Nothing is needed here, but several lines must become one, or the last drops the others' entries.
        has_several_lines = len(self._site.lines_of("slurmdparameters")) > 1
        return site_value if has_several_lines else []

    def _site_entries(self, key: str) -> list[str]:
        """Return a setting's entries in force, plus the site's that `_ADVICE_OF_OLD_RELEASES` has overridden."""
        values = [entries_of(line, key) for line in self._site.lines_of(key.lower())]
        if not values:
            return []
        in_force = values[-1]
        written_by_site = [entries for entries in values if entries != _ADVICE_OF_OLD_RELEASES[key]]
        if not written_by_site or written_by_site[-1] == in_force:
            return in_force
        return _union(written_by_site[-1], (entry for entry in in_force if not is_resource(entry)))


def merged_gres_types(site: SiteConf, required_names: Iterable[str]) -> Setting:
    """Return GresTypes with the required names and every name that the site's files use. No name is ever taken out."""
    # The order of an earlier run comes first, so that it stays as it is when the site deletes its own line.
    lines = [line for line in site.generated_lines if "grestypes" in line.values]
    lines += site.lines_of("grestypes")
    listed_names = [name for line in lines for name in entries_of(line, "GresTypes")]
    names = dict.fromkeys([*listed_names, *required_names])
    return Setting("GresTypes", _union(names, _names_in_use(site)))


def _names_in_use(site: SiteConf) -> Iterator[str]:
    """Yield the name of each GRES in a Gres= or in gres.conf."""
    for node in site.nodes.values():
        yield from (entry.name for entry in node.gres)
    yield from (gres_line.record.name for gres_line in site.gres_lines if gres_line.record)


def _union(first: Iterable[str], second: Iterable[str]) -> list[str]:
    """Return all of `first`, and then those of `second` that it lacks in any spelling."""
    entries = list(first)
    seen = set(map(normalized_entry, entries))
    for entry in second:
        if normalized_entry(entry) not in seen:
            entries.append(entry)
            seen.add(normalized_entry(entry))
    return entries
