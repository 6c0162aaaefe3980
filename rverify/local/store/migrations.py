"""Open what older releases stored. Each function turns an old form into the present one, and writes nothing.

Version 1 of node.json and ledger.json comes in two forms, with samples under fixtures/stored:

- The first release kept the policy and the controls in ledger.json, and had no rules.json.
- The second stayed readable by the first. So it stored what the first did not know under keys of its own
  (`also_needs`, `topology_2`, `controls_by_identity`), beside copies in the first one's form.

The next transaction saves the present form, unless a job of the older release is still alive: see `older_releases`.
"""

from __future__ import annotations

from typing import Any

from rverify.formats.stored_controls import read_controls
from rverify.local.store.rules import PolicySource, Rules, policy_digest
from rverify.placement.model.controls import Controls
from rverify.placement.model.node import Node
from rverify.placement.model.node_table import NodeTable
from rverify.placement.model.policy import Policy

_Json = dict[str, Any]
_NO_POLICY = Policy()


def node_from_version_1(old: _Json) -> _Json:
    """Return node.json in version 2, which has the topology once."""
    return {
        "version": 2,
        "boot": old["boot"],
        "stand_in": old.get("stand_in"),
        "offer": old.get("offer", {"cores": None, "gpus": None, "inherited": None}),
        "topology": old.get("topology_2") or old["topology"],
    }


def ledger_from_version_1(old: _Json) -> _Json:
    """Return ledger.json in version 2, which has neither the policy nor the controls."""
    return {
        "version": 2,
        "policy_digest": policy_digest(old["policy"]),
        "jobs": [_job_from_version_1(job) for job in old["jobs"]],
        "claims": [_job_from_version_1(job) for job in old.get("claims", ())],
        "temporary_limits": old.get("temporary_limits", {}),
        "next_id": old["next_id"],
        "log": old["log"],
        "unrecorded": old.get("unrecorded", []),
    }


def rules_from_version_1(old_ledger: _Json, node: Node) -> Rules:
    """Return the policy and the controls that a ledger.json of version 1 holds, for a directory without rules.json."""
    stored = old_ledger.get("controls_by_identity") or old_ledger.get("controls")
    controls = read_controls(stored, NodeTable([node])) if stored else Controls()
    return Rules(Policy.from_dict(old_ledger["policy"]), controls)


def with_remembered_policy_standing(rules: Rules) -> Rules:
    """Turn a policy that an older release remembered from a run's flags into a standing one, as `init` sets."""
    if rules.standing is None and rules.policy != _NO_POLICY:
        return rules._replace(standing=PolicySource())
    return rules


def _job_from_version_1(old: _Json) -> _Json:
    """Return a job with its whole need in one place, and with a dispatch."""
    absent_from_first_release = {"models": [], "fraction": 0, "memory": 0, "slots": 1}
    need = {**absent_from_first_release, **old["request"]["need"], **old.get("also_needs", {})}
    job = {key: value for key, value in old.items() if key != "also_needs"}
    job["request"] = {**old["request"], "need": need}
    job["victims"] = old.get("victims", [])
    # The first release made no offers: a job that had a start was running.
    job["turn"] = old.get("turn") or {"process": None, "taken": old["start"] is not None, "aside": None}
    return job
