"""How brokers tell the scheduler which of them are alike, so that it fetches one topology for all of them."""

from __future__ import annotations

import hashlib

from rverify.topology.model import Topology

NODE_TYPE_ATTRIBUTE = "rverify.node-type"


def node_type_key(topology: Topology) -> str:
    """A short value for the broker attribute, equal on nodes that differ only in host name and serial numbers."""
    return hashlib.sha256(repr(topology.node_type).encode()).hexdigest()[:32]
