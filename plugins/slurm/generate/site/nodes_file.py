"""Put the NodeName lines of some hosts into rverify-nodes.conf, and keep those of earlier runs and the site's edits."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from rverify.plugins.slurm.conf.hostnames import expand
from rverify.plugins.slurm.conf.lines import Line
from rverify.plugins.slurm.conf.marks import added_entries, mark_for
from rverify.plugins.slurm.generate.site.conf_text import ConfText, append_lines
from rverify.plugins.slurm.generate.site.node_pairs import Pairs, grouping_key, joined_line, pairs_of, split_by_host
from rverify.plugins.slurm.generate.site.records import RECORD_MARK, HostRecord, record_lines
from rverify.plugins.slurm.generate.site.settings import Setting
from rverify.plugins.slurm.generate.site.site_conf import SiteConf, names_hosts

_HEADER = "# Written by `rverify slurm gres-conf`."
_RECORDS_HEADER = (
    "# What came from rverify and its policy. A later run keeps all else, so the lines above may be edited."
)
_RECORD_LINES = re.compile(rf"^(?:{re.escape(_RECORDS_HEADER)}|{RECORD_MARK}.*?)\r?(?:\n|\Z)", re.MULTILINE)


class HostLine(NamedTuple):
    """One host's NodeName line, and the record of which of its values rverify chose."""

    pairs: Pairs
    comment: str
    record: HostRecord


def grouped_lines(hosts: Mapping[str, HostLine]) -> list[str]:
    """Write one NodeName line for each group of hosts that have the same values and comment."""
    groups: dict[tuple[tuple[object, ...], str], dict[str, Pairs]] = {}
    for host, line in hosts.items():
        key = (grouping_key(line.pairs), line.comment)
        groups.setdefault(key, {})[host] = line.pairs
    return [_with_comment(joined_line(pairs_by_host), comment) for (_, comment), pairs_by_host in groups.items()]


def without_hosts(line: Line, hosts: Container[str]) -> str | None:
    """Write a NodeName line again without some of its hosts. Return None if it has no others."""
    others = {host: pairs for host, pairs in split_by_host(line, pairs_of(line)).items() if host not in hosts}
    return joined_line(others) if others else None


def nodes_file_text(site: SiteConf, hosts: Mapping[str, HostLine], gres_types: Setting) -> str:
    """Return the new text of rverify-nodes.conf, with these hosts and this GresTypes."""
    text = ConfText(site.nodes_path)
    for line in site.generated_lines:
        if line.path != site.nodes_path:
            raise line.error("rverify-nodes.conf includes this file; move that Include to slurm.conf")
    new_lines = []

    # Add GresTypes, or change it where it stands.
    types_lines = [line for line in site.generated_lines if line.first_key == "grestypes"]
    if not types_lines:
        new_lines.append(_gres_types_line(site, gres_types, ""))
    elif types_lines[-1].values["grestypes"] != ",".join(gres_types.entries):
        new_line = _gres_types_line(site, gres_types, types_lines[-1].comment)
        text.replace(types_lines[-1], [new_line], moves_last_comment=True)

    # If any host has changed, all are taken off their old lines and grouped again at the end.
    if any(site.generated_pairs.get(host) != line.pairs for host, line in hosts.items()):
        for line in site.generated_lines:
            if names_hosts(line) and any(host in hosts for host in expand(line.values["nodename"])):
                _remove_hosts(text, line, hosts)
        new_lines += grouped_lines(hosts)

    # The records are written anew. Those of hosts that the site has deleted from the file are dropped.
    records = {host: record for host, record in site.records.items() if host in site.generated_pairs}
    records.update({host: line.record for host, line in hosts.items()})
    kept = _RECORD_LINES.sub("", text.text()) or f"{_HEADER}\n"
    return append_lines(kept, [*new_lines, _RECORDS_HEADER, *record_lines(records)])


def _gres_types_line(site: SiteConf, gres_types: Setting, comment: str) -> str:
    """Write the GresTypes line. An entry that `slurm install` added keeps its mark, so that an uninstall finds it."""
    text = _with_comment(str(gres_types), comment)
    for line in site.lines_of("grestypes"):
        for entry in added_entries(line, gres_types.key):
            mark = mark_for(gres_types.key, entry)
            if mark not in text:
                text += mark
    return text


def _remove_hosts(text: ConfText, line: Line, hosts: Container[str]) -> None:
    """Take some hosts off a line. Its comment stays with the other hosts, and the new lines repeat it."""
    rest = without_hosts(line, hosts)
    text.replace(line, [_with_comment(rest, line.comment)] if rest else [], moves_last_comment=True)


def _with_comment(text: str, comment: str) -> str:
    return f"{text}  # {comment}" if comment else text
