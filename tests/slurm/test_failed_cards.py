"""The hooks' record of failed cards, over times that the live tests cannot wait for."""

import time

import pytest

from rverify import IdSet
from rverify.plugins.slurm.hooks.failed_cards import FailedCards
from rverify.plugins.slurm.hooks.node_files import NodeFiles

FIRST = IdSet([0])
HOUR = 3600


@pytest.fixture
def files(tmp_path):
    return NodeFiles(str(tmp_path / "tables"), "n")


@pytest.fixture
def cards(files):
    """A record in which GPU 0 has just failed under a job."""
    cards = FailedCards(files)
    cards.note_faults(FIRST, lambda since: {0: ["7 (user1)"], 1: ["8 (user2)"]})
    return cards


@pytest.mark.parametrize(("hours_later", "stays_out"), [(0.1, True), (23, True), (25, False), (-0.1, False)])
def test_soon_is_within_a_day_after_the_resume(cards, files, hours_later, stays_out):
    cards.note_drain()
    cards.note_resume(1000 * HOUR)
    cards.save()
    assert FailedCards(files).failed_again(FIRST, (1000 + hours_later) * HOUR) == stays_out


def test_a_fault_for_which_the_node_was_never_drained_leads_to_no_resume(cards):
    cards.note_resume(time.time())
    assert not cards.failed_again(FIRST, time.time())


def test_a_slow_hook_does_not_resume_on_what_it_saw_before_the_fault(cards):
    assert cards.has_fault_since(time.time() - 5)
    assert not cards.has_fault_since(time.time())


def test_the_controller_is_asked_for_a_cards_jobs_until_it_answers_and_then_no_more(cards):
    both = IdSet([0, 1])
    cards.note_faults(both, lambda since: None)
    cards.note_faults(both, lambda since: {1: ["9_2 (user2)"]})
    cards.note_faults(both, lambda since: pytest.fail("asked again"))
    assert cards.describe() == "GPUs 0-1 were held by jobs 7 (user1), 9_2 (user2)."


def test_the_jobs_of_a_much_shared_card_are_counted_beyond_the_first(files):
    cards = FailedCards(files)
    cards.note_faults(FIRST, lambda since: {0: [f"{job} (user1)" for job in range(100)]})
    assert cards.describe().count("(user1)") == 100
    assert cards.describe(limit=2) == "GPU 0 was held by jobs 0 (user1), 1 (user1) and 98 more."


@pytest.mark.parametrize("text", ["", "null", '{"version": 1}', '{"version": 1, "holders": {"x": 1}}'])
def test_a_damaged_record_is_an_empty_one(files, text):
    files.write("cards", text)
    assert not FailedCards(files).are_out
