"""What a broker does at start. `[rverify]` decides first, then Flux's own `[resource]`, then the parent instance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rverify.plugins.fluxcore.config import Config
from rverify.plugins.fluxcore.notes import Defaults
from rverify.rspec.hostlist import Hostlist

# The leader overrides [resource], and followers take its config, so what the site wrote is kept under this name.
_SITE_TABLE = "rverify-site-resource"
_OVERRIDES = {"norestrict": True, "noverify": True, "rediscover": True}
_KINDS = ("core", "gpu")
_TOLERANT_MODES = ("ignore", "allow-missing")


class Settings(NamedTuple):
    verify: str  # drain, warn or off
    unverified: tuple[str, ...]  # kinds that may be missing
    is_verify_asked_for: bool
    restrict: bool  # rverify makes the topology and R
    keep_parents_topology: bool
    rediscover: bool  # a child takes nothing from its parent
    is_r_configured: bool
    for_children: Defaults


def settings_of(flux_config: Mapping[str, Any], ours: Config, parents: Defaults | None) -> Settings:
    """`parents` is None in a top-level instance."""
    resource = flux_config.get("resource", {})
    inherited = parents or Defaults()
    if ours.verify:
        verify, unverified = ours.verify, tuple[str, ...]()
    elif resource.get("noverify") or resource.get("verify") is False:
        verify, unverified = "off", ()
    elif "verify" in resource:
        verify, unverified = "drain", _tolerated(resource["verify"])
    else:
        verify, unverified = inherited.verify or "drain", inherited.unverified
    restrict = inherited.restrict is not False if ours.restrict is None else ours.restrict
    follows_flux = parents is not None and not ours.restrict
    rediscover = follows_flux and bool(resource.get("rediscover"))
    return Settings(
        verify,
        unverified,
        is_verify_asked_for=bool(ours.verify) or "verify" in resource,
        restrict=restrict and not rediscover,
        keep_parents_topology=follows_flux and bool(resource.get("norestrict")),
        rediscover=rediscover,
        is_r_configured="config" in resource or "path" in resource,
        for_children=Defaults(verify, restrict, unverified),
    )


def overridden(flux_config: Mapping[str, Any], brokers: Hostlist) -> dict[str, Any]:
    """The config under which Flux's resource module takes our topology as it is."""
    site = flux_config.get("resource", {})
    resource = {**site, **_OVERRIDES}
    excluded = site.get("exclude")
    # While it rediscovers, Flux has no R in which to look host names up.
    if isinstance(excluded, str) and excluded.strip("0123456789,-[] "):
        hosts = set(Hostlist.parse(excluded))
        if hosts <= set(brokers):
            resource["exclude"] = ",".join(str(rank) for rank, host in enumerate(brokers) if host in hosts)
    return {**flux_config, "resource": resource, _SITE_TABLE: site}


def is_overridden(flux_config: Mapping[str, Any]) -> bool:
    return _SITE_TABLE in flux_config


def as_the_site_wrote(flux_config: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `overridden`."""
    config = dict(flux_config)
    if _SITE_TABLE in config:
        config["resource"] = config.pop(_SITE_TABLE)
    return config


def _tolerated(verify: object) -> tuple[str, ...]:
    modes = verify if isinstance(verify, Mapping) else {}
    return tuple(kind for kind in _KINDS if modes.get(kind, modes.get("default")) in _TOLERANT_MODES)
