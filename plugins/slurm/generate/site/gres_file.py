"""Put the GPU and shard lines of some hosts into the site's gres.conf, and keep all else in it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rverify.base.text import shortened
from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.hostnames import compress, expand
from rverify.plugins.slurm.conf.lines import Line
from rverify.plugins.slurm.generate.site.conf_text import ConfText, append_lines, without_node_name
from rverify.plugins.slurm.generate.site.site_conf import SiteConf
from rverify.plugins.slurm.slurmd.identity import ID_COMMENT

_HEADER = "# `rverify slurm gres-conf` writes the GPU and shard lines of its hosts, and keeps all other lines."
_OLD_HEADER = "# Written by `rverify slurm gres-conf`."  # as earlier versions of rverify wrote it
# The header, and the block of `GresConf.comments` that follows it.
_GENERATED_COMMENTS = re.compile(
    rf"^(?:(?:{re.escape(_HEADER)}|{re.escape(_OLD_HEADER)})\r?\n)?"
    r"# slurm\.conf needs:\r?\n(?:#   (?:\w+=|Include ).*\n)*# cgroup\.conf needs:\r?\n#   ConstrainDevices=yes\r?\n",
    re.MULTILINE,
)
_AUTODETECT_OFF = "AutoDetect=off"


class HostGres(NamedTuple):
    """One host's new lines for gres.conf, without NodeName=."""

    lines: tuple[str, ...]
    replaces: tuple[str, ...]  # the names of the GRES whose old lines are removed
    has_gpus: bool  # whether AutoDetect could find any
    has_autodetect: bool  # whether `lines` turn it on


def lines_with_hostlists(lines_by_host: Mapping[str, Sequence[str]]) -> list[str]:
    """Write lines of gres.conf once for each group of hosts that have the same ones."""
    hosts_by_lines: dict[tuple[str, ...], list[str]] = {}
    for host, lines in lines_by_host.items():
        hosts_by_lines.setdefault(tuple(lines), []).append(host)
    hostlists = {compress(hosts): lines for lines, hosts in hosts_by_lines.items()}
    return [f"NodeName={hosts} {line}" for hosts, lines in hostlists.items() for line in lines]


class GresFile:
    """The new text of gres.conf and of the files that it includes, with new lines for some hosts."""

    def __init__(self, site: SiteConf, hosts: Mapping[str, HostGres]) -> None:
        self.warnings: list[str] = []
        self._site = site
        self._hosts = hosts
        self._path = os.path.join(site.folder, "gres.conf")
        self._texts = {self._path: ConfText(self._path)}
        self._new_lines: list[str] = []
        old_lines = [gres_line.line for gres_line in site.gres_lines]
        for line in old_lines:
            if line.syntax_error:
                warning = f"{line.place} is kept as it is, though it may list these hosts' GPUs"
                self.warnings.append(f"{warning}: {line.syntax_error}")
        self._warn_of_autodetect()
        wanted = {host: self._wanted_lines(host) for host in hosts}
        # If every host has its lines already, they stay where they are, so that a second run changes nothing.
        if any(self._old_lines(host) != lines for host, lines in wanted.items()):
            for line in old_lines:
                self._remove_hosts(line)
            self._new_lines = lines_with_hostlists(wanted)

    def new_texts(self, comments: Sequence[str]) -> dict[Path, str]:
        """Return the new text of each file. `comments` take the place of those that an earlier run wrote."""
        texts = {path: text.text() for path, text in self._texts.items()}
        # The new comments go where the first old block was, or else at the end. Any further block is dropped.
        before, *after = _GENERATED_COMMENTS.split(texts[self._path])
        with_comments = append_lines(before, [_HEADER, *comments]) + "".join(after)
        texts[self._path] = append_lines(with_comments, self._new_lines)
        return {Path(path): text for path, text in texts.items()}

    def _is_replaced(self, line: Line, host: str) -> bool:
        """Return whether a line that applies to one of the hosts is replaced by that host's new lines."""
        if line.values.get("name") in self._hosts[host].replaces:
            return True
        return line.first_key == "nodename" and "autodetect" in line.values

    def _lines_of(self, host: str) -> list[Line]:
        return [gres_line.line for gres_line in self._site.gres_lines_of(host)]

    def _old_lines(self, host: str) -> list[str]:
        """Return the host's lines that would be replaced, spelled so that they can be compared with the new ones."""
        old = []
        for line in self._lines_of(host):
            if not self._is_replaced(line, host):
                continue
            # A line without NodeName= must never compare as equal.
            text = without_node_name(line) if line.first_key == "nodename" else f"for every host: {line.text}"
            old.append(f"{text}  # {line.comment}" if line.comment.startswith(ID_COMMENT) else text)
        return old

    def _wanted_lines(self, host: str) -> list[str]:
        """Return a host's new lines, preceded by AutoDetect=off if the site's AutoDetect would apply to it."""
        lines = list(self._hosts[host].lines)
        if self._hosts[host].has_autodetect:
            return lines
        settings = list(self._autodetect_lines(host))
        has_own_setting = any(line.first_key == "nodename" for line in settings)
        if has_own_setting or (settings and self._hosts[host].has_gpus):
            # AutoDetect would sort the GPUs again, and drop each whose Type= or Cores= is not the driver's.
            lines.insert(0, _AUTODETECT_OFF)
        return lines

    def _autodetect_lines(self, host: str) -> Iterator[Line]:
        """Yield a host's lines that set AutoDetect. Slurm ignores it on a line that starts with Name=."""
        return (line for line in self._lines_of(host) if "autodetect" in line.values and line.first_key != "name")

    def _warn_of_autodetect(self) -> None:
        """Add a warning that names the hosts that lose AutoDetect, and the features that they lose with it."""
        hosts_by_plugin: dict[str, list[str]] = {}
        for host, gres in self._hosts.items():
            # The last setting is in force, and one that names the host overrides one for all hosts.
            settings = sorted(self._autodetect_lines(host), key=lambda line: line.first_key == "nodename")
            was_on = settings and settings[-1].values["autodetect"].lower() != "off"
            if was_on and gres.lines and not gres.has_autodetect:
                hosts_by_plugin.setdefault(settings[-1].values["autodetect"], []).append(host)
        for plugin, hosts in hosts_by_plugin.items():
            self.warnings.append(
                f"{shortened(compress(hosts))}: AutoDetect={plugin} is turned off, since it would drop or reorder the"
                " new lines. These hosts lose Slurm's own use of the driver: gres/gpuutil and gres/gpumem in sacct"
                f" (from {releases.GPU_ACCOUNTING}), --gpu-freq, acct_gather_energy/gpu, UUIDs in the masks of MIG"
                " instances, and noticing a changed card. Other hosts keep it, and so do these with --autodetect"
            )

    def _remove_hosts(self, line: Line) -> None:
        """Change a line so that it no longer applies to the hosts for which it is replaced."""
        if not line.values or line.syntax_error:
            return
        has_node_name = line.first_key == "nodename"
        line_hosts = expand(line.values["nodename"]) if has_node_name else list(self._hosts)
        leaving = {host for host in line_hosts if host in self._hosts and self._is_replaced(line, host)}
        if not leaving:
            return
        if not has_node_name:
            line_hosts = self._hosts_that_use(line)
        staying = [host for host in line_hosts if host not in leaving]
        text = self._text_of(line)
        name = line.values.get("name")
        # A line may be replaced only for its AutoDetect=, and also list another GRES, which those hosts must keep.
        still_listed = [host for host in leaving if name and name not in self._hosts[host].replaces]
        if still_listed:
            rest = " ".join(str(pair) for key, pair in line.pairs().items() if key not in ("nodename", "autodetect"))
            for_others = [f"NodeName={compress(staying)} {without_node_name(line)}"] if staying else []
            text.replace(line, [*for_others, f"NodeName={compress(still_listed)} {rest}"])
        elif staying:
            text.set_hosts(line, compress(staying))
        else:
            text.remove(line)

    def _hosts_that_use(self, line: Line) -> list[str]:
        """Return the hosts that need a line without NodeName=. Raise InputError if slurm.conf cannot tell."""
        site = self._site
        is_generated = any(gres_line.line.comment.startswith(ID_COMMENT) for gres_line in site.gres_lines)
        if "maxnodecount" in site.settings:
            reason = "dynamic nodes, which slurm.conf does not name, may need it"
        elif not site.exists and not is_generated:
            reason = "there is no slurm.conf here to say which others need it"
        else:
            return [host for host, node in site.nodes.items() if node.total(line.values["name"])]
        raise line.error(f"this line applies to every host, and {reason}. Start it with NodeName=HOSTS, or delete it")

    def _text_of(self, line: Line) -> ConfText:
        """Return the text of a line's file, to be changed. Raise InputError if that is outside the site's folder."""
        folder = os.path.realpath(self._site.folder)
        # A file counts as inside by its own path or by the target of its symlinks.
        is_inside = any(
            Path(resolve(line.path)).is_relative_to(resolve(self._site.folder))
            for resolve in (os.path.abspath, os.path.realpath)
        )
        if not is_inside:
            fix = "Take these hosts off the line, or move the file into that folder"
            raise line.error(f"this line lists GPUs that are written anew, and its file is outside {folder}. {fix}")
        # A file that is included under two names must have only one text.
        path = next((known for known in self._texts if os.path.samefile(known, line.path)), line.path)
        if path not in self._texts:
            self._texts[path] = ConfText(path)
        return self._texts[path]
