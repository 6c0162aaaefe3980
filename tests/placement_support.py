"""Random clusters and requests, and a plain model that keeps its own books."""

from collections import Counter
from itertools import combinations

from support import node

from rverify import IdSet
from rverify.placement.model.node import Node
from rverify.placement.model.request import Request

GIB = 1 << 30
MACHINES = [node(name) for name in ("two-cpu", "mixed-vendor", "interleaved")]
TYPES = ("a", "b")


def sometimes(rng, **values):
    return {key: value for key, value in values.items() if rng.random() < 0.35}


def random_cluster(rng):
    nodes = [Node(rank, f"n{rank}", rng.choice(MACHINES)) for rank in range(rng.randint(1, 3))]
    rules = [
        {
            "hosts": each.host,
            "resources": {"disk": rng.randint(0, 5)},
            **sometimes(rng, max_sessions=rng.randint(1, 5), weight=rng.randint(0, 2), job_types=[rng.choice(TYPES)]),
            "gpus": [
                {
                    "ids": gpu,
                    "max_sessions": rng.randint(1, 3),
                    "enabled": rng.random() < 0.9,
                    **sometimes(rng, priority=rng.randint(0, 2), job_types=[rng.choice(TYPES)]),
                }
                for gpu in range(4)
            ],
        }
        for each in nodes
    ]
    types = {name: sometimes(rng, max_per_node=2, max_sessions=2, gpus=[0, 2, 3], gpu_preference=[3]) for name in TYPES}
    return nodes, {"mode": rng.choice(["load", "priority", "pack"]), "nodes": rules, "job_types": types}


def random_request(rng):
    gpus = rng.choice([0, 1, 1, 1, 2, 3])
    on_gpus = (
        sometimes(rng, gpu_memory=rng.choice([6, 10]) * GIB, resource=rng.choice(["amd", "nvidia"])) if gpus else {}
    )
    request = Request.of(
        nodes=rng.choice([1, 1, 1, 2, 3]),
        cores=rng.randint(0, 3),
        gpus=gpus,
        sessions=rng.choice([None, 1, 1, 2]) if gpus else None,
        type=rng.choice([None, *TYPES, *TYPES]),
        **on_gpus,
        **sometimes(rng, resources={"disk": rng.randint(1, 3)}),
    )
    return request._replace(spread=request.least > 1 and rng.random() < 0.4)


class Books:
    """What is allowed, straight from the policy's text."""

    def __init__(self, nodes, policy):
        self.nodes, self.policy = nodes, policy

    def is_sound(self, rank, held):
        """`held` is the (need, core count, GPUs) of each job on the node."""
        rule, types, topology = self.policy["nodes"][rank], self.policy["job_types"], self.nodes[rank].topology
        needs = [need for need, _, _ in held]
        return (
            sum(cores for _, cores, _ in held) <= len(topology.cores)
            and sum(dict(need.resources).get("disk", 0) for need in needs) <= rule["resources"]["disk"]
            and sum((need.sessions or 1) * len(gpus) for need, _, gpus in held) <= rule.get("max_sessions", 99)
            and all(need.type in rule.get("job_types", [need.type]) for need in needs)
            and all(
                n <= types.get(name, {}).get("max_per_node", 99) for name, n in Counter(n.type for n in needs).items()
            )
            and all(
                self._gpu_is_sound(gpu, rule["gpus"][gpu.id], [n for n, _, gpus in held if gpu.id in gpus])
                for gpu in topology.gpus
            )
        )

    def _gpu_is_sound(self, gpu, rule, needs):
        for need in needs:
            job_type = self.policy["job_types"].get(need.type, {})
            if not (
                rule["enabled"]
                and (need.sessions or len(needs) == 1)
                and need.resource in (None, gpu.resource)
                and need.type in rule.get("job_types", [need.type])
                and gpu.id in job_type.get("gpus", [gpu.id])
                and sum(other.sessions or 1 for other in needs if other.type == need.type)
                <= job_type.get("max_sessions", 99)
            ):
                return False
        return sum(n.sessions for n in needs) <= rule["max_sessions"] and sum(n.gpu_memory for n in needs) <= gpu.memory

    def check(self, grants):
        for each in self.nodes:
            here = [grant for grant in grants if grant.rank == each.rank]
            assert self.is_sound(each.rank, self._held(grants, each.rank))
            assert len(IdSet.union(grant.cores for grant in here)) == sum(len(grant.cores) for grant in here)
            assert all((len(g.cores), len(set(g.gpus))) == (g.need.cores, g.need.gpus) for g in here)

    def could_place(self, request, grants):
        def fits(rank, need):
            held = self._held(grants, rank)
            return any(
                self.is_sound(rank, [*held, (need, need.cores, gpus)]) for gpus in combinations(range(4), need.gpus)
            )

        counts = range(1, request.least + 1) if request.spread else [1]
        most = (max([0, *(n for n in counts if fits(each.rank, request.need.times(n)))]) for each in self.nodes)
        return sum(most) >= request.least

    def _held(self, grants, rank):
        return [(grant.need, len(grant.cores), grant.gpus) for grant in grants if grant.rank == rank]
