"""What is said of a GPU stays with the card when GPUs are numbered anew."""

from dataclasses import replace

import pytest
from support import node

from rverify import parse_policy
from rverify.placement.model.job import Job
from rverify.placement.model.node import Node
from rverify.placement.model.request import Request
from rverify.placement.schedule.commands import Drain, Finish, Hold, PinJob, Schedule, Set, SetNodes, Submit
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot

MACHINE = node("two-socket")


def box(*cards, uuids=None):
    """The machine with these of its cards, numbered from 0."""
    gpus = tuple(replace(MACHINE.gpus[card], id=at, index=at, uuid=None) for at, card in enumerate(cards))
    return [Node(0, "box", replace(MACHINE, gpus=gpus), uuids=uuids and dict(enumerate(uuids)))]


def after(*commands, nodes=None):
    engine = Engine(Snapshot(nodes or box(0, 1, 2, 3), parse_policy({})))
    for command in commands:
        engine.apply(command, 0)
    return engine


def filled(engine, **request):
    """The GPU of each job that can still start."""
    for number in range(20):
        engine.apply(Submit(Job(f"filler{number}", Request.of(cores=0, gpus=1, **request))), 0)
    return sorted(gpu for each in engine.apply(Schedule(), 0) for gpu in each.job.grants[0].gpus)


def test_a_drain_follows_its_card():
    assert filled(after(Drain(gpus="2"), SetNodes(box(1, 2, 3)))) == [0, 2]


def test_a_drain_waits_for_a_card_that_is_away():
    engine = after(Drain(gpus="0"), SetNodes(box(1, 2, 3)))
    assert engine.drain_reasons(0) == {}
    engine.apply(SetNodes(box(0, 1, 2, 3)), 0)
    assert filled(engine) == [1, 2, 3]


@pytest.mark.parametrize(("uuids", "open_gpus"), [("ba", [0]), ("cb", [0, 1])], ids=["moved", "replaced"])
def test_a_uuid_tells_a_card_that_moved_from_a_new_one(uuids, open_gpus):
    assert filled(after(Drain(gpus="0"), SetNodes(box(0, 1, uuids=uuids)), nodes=box(0, 1, uuids="ab"))) == open_gpus


def test_a_setting_follows_its_card():
    limit = Set({"nodes": [{"gpus": [{"ids": 2, "max_sessions": 3}]}]})
    assert filled(after(limit, SetNodes(box(1, 2, 3))), sessions=1) == [0, 1, 1, 1, 2]


@pytest.mark.parametrize(("cards", "gpus"), [((1, 2, 3), [(1,)]), ((0, 1, 3), [])], ids=["renumbered", "gone"])
def test_a_pin_follows_its_card(cards, gpus):
    engine = after(Submit(Job("1", Request.of(gpus=1))), Hold("1"), PinJob("1", gpus="2"), SetNodes(box(*cards)))
    assert [each.job.grants[0].gpus for each in engine.apply(Schedule(), 0)] == gpus


def test_a_running_job_keeps_its_card_booked():
    engine = after(Submit(Job("1", Request.of(gpus=1))), PinJob("1", gpus="2"), Schedule(), SetNodes(box(1, 2, 3)))
    assert filled(engine) == [0, 2]
    engine.apply(Finish("1"), 0)
    assert [each.job.grants[0].gpus for each in engine.apply(Schedule(), 0)] == [(1,)]


def test_a_job_on_a_card_that_is_gone_books_no_other():
    assert filled(after(Submit(Job("1", Request.of(gpus=1))), Schedule(), SetNodes(box(1, 2, 3)))) == [0, 1, 2]
