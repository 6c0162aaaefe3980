"""A node's drain is Flux's own, and a GPU's reaches the instances that hold it."""

import json

from flux_support import child_of
from support import limits


def flux_drains(flux):
    return flux.flux("resource", "drain", "-no", "{ranks} {reason}").splitlines()


def nodes(flux):
    return [(node["state"], node["reason"]) for node in flux.ask("status")["nodes"]]


def reasons(flux):
    return [gpu["reason"] for gpu in flux.ask("status")["gpus"]]


def test_either_command_undoes_the_others_drain(start):
    flux = start("two-socket", brokers=2)
    running = flux.start("-n1", "--requires=rank:1")
    assert json.loads(flux.rverify("drain", "node1", "--reason", "bad fan", "--json").stdout)["jobs"] == [running]
    assert flux_drains(flux) == ["1 bad fan"]
    assert nodes(flux) == [("up", None), ("draining", "bad fan")]
    flux.rverify("drain", "node1")
    flux.flux("module", "reload", "sched-rverify")
    assert nodes(flux)[1] == ("draining", "bad fan")
    waiting = flux.submit("-n1", "--requires=rank:1")
    flux.reason(waiting, "drained")
    flux.flux("resource", "undrain", 1)
    flux.started(waiting)
    assert nodes(flux) == [("up", None)] * 2

    flux.flux("resource", "drain", "0-1", "new kernel")
    flux.wait_until(lambda: nodes(flux) == [("drained", "new kernel"), ("draining", "new kernel")])
    flux.rverify("undrain", "node0")
    assert flux_drains(flux) == ["1 new kernel"]
    assert flux.started(flux.submit("-n1")) == [("node0", [])]


def test_a_gpu_drain_leaves_the_node_up_in_flux(start):
    flux = start("two-socket", brokers=1)
    flux.rverify("drain", "node0", "--gpus", "0-3")
    assert flux_drains(flux) == []
    assert flux.started(flux.submit("-n1")) == [("node0", [])]


def test_a_gpu_drain_reaches_children_at_every_depth(start):
    top = start("two-socket", brokers=2, policy=limits(2))
    top.start("-n1", "-g1", "--requires=rank:1")
    middle = child_of(top, "-n1", "-c4", "-g3", "--requires=rank:1")
    inner = child_of(middle, "-n1", "-c2", "-g2")
    first, second = (gpu["id"] for gpu in inner.ask("status")["gpus"])

    top.rverify("drain", "node0", "--gpus", second, "--reason", "another node's")
    top.rverify("drain", "node1", "--gpus", first, "--reason", "ECC")
    top.wait_until(lambda: reasons(inner)[0])
    assert reasons(inner) == ["out of service in the enclosing instance: ECC", None]
    inner.rverify("undrain", "--gpus", first)  # it is not the child's to lift
    job = inner.start("-n1", "-g1")
    assert inner.where(job)[0][1] == [second]
    waiting = inner.submit("-n1", "-g1")
    inner.reason(waiting, "drained")

    for flux in (top, middle, inner):
        flux.flux("module", "reload", "sched-rverify")
    assert reasons(inner)[0]
    assert inner.field(waiting, "state") == "SCHED"
    top.rverify("undrain", "node1", "--gpus", first)
    assert inner.started(waiting)[0][1] == [first]


def test_a_gpu_drain_reaches_each_child_that_shares_it(start):
    top = start("two-socket", brokers=1, policy=limits(2, mode="pack"))
    children = [child_of(top, "-n1", "-g1", "--gpu-sessions=1") for _ in range(2)]
    top.rverify("drain", "--gpus", 0, "--reason", "ECC")
    top.wait_until(
        lambda: all(reasons(child) == ["out of service in the enclosing instance: ECC"] for child in children)
    )
