import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from msgspec.structs import replace

from shunter.message import Headers
from shunter.outcomes import ACK, MAX_DETAIL, RELEASE, Dead, Requeue
from tests.support.rig import FAILED, as_parcel, bodies, parcel
from tests.support.waiting import eventually


@pytest.fixture
def leases_end(rig):
    if rig.broker.title == "RabbitMQ":
        pytest.skip("RabbitMQ holds a delivery for as long as its consumer lives.")


def test_an_idle_reader_is_woken_by_another_connections_send(rig):
    channel = rig.channel()
    reader = rig.reader(channel, rig.open())
    assert reader.rest() == []
    reader.woken.clear()
    assert reader.consumer.receive(1) == []
    rig.send(channel, "news")
    assert reader.woken.wait(90)
    assert bodies(reader.take(1)) == ["news"]


def test_an_acknowledged_message_is_gone(rig):
    channel = rig.channel()
    rig.send(channel, 1, 2)
    reader = rig.reader(channel)
    reader.finish(2)
    reader.consumer.close()
    assert rig.reader(channel, rig.open()).rest() == []
    rig.await_counts(channel, ready=0, leased=0, dead=0)


def test_a_leased_message_goes_to_nobody_else(rig):
    channel = rig.channel()
    rig.send(channel, "mine")
    rig.reader(channel).take(1)
    assert rig.reader(channel, rig.open()).rest() == []


def test_competing_readers_get_each_message_once(rig):
    channel = rig.channel()
    rig.send(channel, *range(100))
    seen = []

    def work(reader):
        def done():
            batch = reader.consumer.receive(7)
            assert reader.settle({ACK: batch}) == []
            seen.extend(bodies(batch))
            return len(seen) >= 100

        eventually(done)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [rig.reader(channel, rig.open()) for _ in range(3)]))
    assert sorted(map(int, seen)) == list(range(100))


def test_a_released_message_comes_back_unchanged_and_uncounted(rig):
    channel = rig.channel()
    [sent] = rig.send(channel, "again")
    reader = rig.reader(channel)
    for _ in range(3):
        [delivery] = reader.finish(1, RELEASE)
        assert (as_parcel(delivery), delivery.lost) == (sent, 0)


def test_what_was_fetched_ahead_goes_back_uncounted_on_rest(rig):
    channel = rig.channel()
    first = rig.reader(channel)
    assert first.consumer.receive(5) == []
    rig.send(channel, 1, 2, 3)
    assert first.woken.wait(90)
    first.consumer.rest()
    assert [(each.attempt, each.lost) for each in rig.reader(channel, rig.open()).take(3)] == [(1, 0)] * 3


def test_a_failure_spends_an_attempt_and_is_remembered(rig):
    channel = rig.channel()
    [sent] = rig.send(channel, "x", headers=Headers(a="b"))
    reader = rig.reader(channel)
    reader.finish(1, Requeue(error="first"))
    reader.finish(1, Requeue(error="second"))
    [delivery] = reader.take(1)
    assert [(each.attempt, each.error) for each in delivery.errors] == [(1, "first"), (2, "second")]
    assert as_parcel(delivery) == replace(sent, attempt=3, failures=delivery.failures)
    assert delivery.lost == 0


def test_a_backoff_is_kept_and_waited_for(rig):
    channel = rig.channel()
    rig.send(channel, "x")
    reader = rig.reader(channel)
    taken = reader.take(1)
    failed_at = time.time()
    reader.settle({Requeue(1, "failed"): taken})
    assert rig.broker.unfinished([channel])
    assert reader.take(1)[0].attempt == 2
    assert time.time() - failed_at >= 0.99


def test_a_retry_that_nobody_awaits_leaves_the_channel_idle(rig):
    channel = rig.channel()
    rig.send(channel, "x")
    rig.reader(channel).finish(1, Requeue(600, awaited=False))
    eventually(lambda: not rig.broker.unfinished([channel]))


def test_a_requeue_can_set_the_lost_leases_and_the_destinations_owed(rig):
    channel = rig.channel()
    rig.send(channel, "x")
    reader = rig.reader(channel)
    reader.finish(1, Requeue(lost=2, remaining=("b",)))
    [kept] = reader.finish(1, RELEASE)
    [cleared_next] = reader.finish(1, Requeue(lost=0, remaining=()))
    [cleared] = reader.take(1)
    seen = [(each.attempt, each.lost, each.remaining) for each in (kept, cleared_next, cleared)]
    assert seen == [(1, 2, ("b",)), (1, 2, ("b",)), (1, 0, ())]


def test_one_settlement_carries_out_different_outcomes(rig):
    channel = rig.channel()
    rig.send(channel, "done", "again", "dead")
    reader = rig.reader(channel)
    by_body = {each.body: [each] for each in reader.take(3)}
    assert reader.settle({ACK: by_body[b"done"], RELEASE: by_body[b"again"], FAILED: by_body[b"dead"]}) == []
    assert bodies(reader.take(1) + reader.rest()) == ["again"]
    assert bodies(rig.dead_letters(channel, 1)) == ["dead"]


def test_settling_twice_harms_no_other_message(rig):
    channel = rig.channel()
    rig.send(channel, "first")
    reader = rig.reader(channel)
    first = reader.finish(1)
    rig.send(channel, "second")
    second = reader.take(1)
    reader.settle({ACK: first})
    reader.consumer.extend(first)
    assert reader.settle({RELEASE: second}) == []
    assert bodies(reader.take(1)) == ["second"]


def test_a_message_left_unsettled_comes_back_as_a_lost_lease(rig):
    channel = rig.channel(lease=1)
    rig.send(channel, "x")
    for lost in range(2):
        reader = rig.reader(channel, rig.open())
        [delivery] = reader.take(1)
        assert (delivery.attempt, delivery.lost) == (1, lost)
        reader.consumer.close()


@pytest.mark.usefixtures("leases_end")
def test_an_extended_lease_outlasts_one_that_is_not(rig):
    channel = rig.channel(lease=2)
    rig.send(channel, "one", "other")
    holder = rig.reader(channel)
    kept, dropped = holder.take(2)
    holder.consumer.rest()
    rival = rig.reader(channel, rig.open())
    taken = eventually(lambda: holder.consumer.extend([kept]) or rival.consumer.receive(2))
    assert bodies(taken + rival.rest()) == bodies([dropped])
    assert holder.settle({ACK: [kept]}) == []


def test_a_dead_letter_keeps_the_original_whole_with_the_reason_beside_it(rig):
    channel = rig.channel()
    [sent] = rig.send(channel, b"\xff\0", type="claim", headers=Headers(a="b"), group="g", redrives=1)
    reader = rig.reader(channel)
    reader.finish(1, Requeue(error="first"))
    reader.finish(1, FAILED)
    [letter] = rig.dead_letters(channel, 1)
    assert as_parcel(letter) == replace(sent, attempt=letter.attempt, failures=letter.failures)
    assert (letter.channel, letter.reason, letter.attempts) == ("claims", "failed", 2)
    assert (letter.cause, letter.detail) == (FAILED.cause, FAILED.detail)
    assert [failure.error for failure in letter.errors] == ["first", FAILED.error]
    assert letter.died_at == pytest.approx(time.time(), abs=120)
    assert reader.rest() == []


def test_no_error_text_can_stop_a_message_from_dying(rig):
    channel = rig.channel(max_size=200_000)
    [sent] = rig.send(channel, b"\xff" * channel.max_size)
    text = "\0\ud800 ü" * 1_000_000
    rig.reader(channel).finish(1, Dead("failed", text, text, text))
    [letter] = rig.dead_letters(channel, 1)
    assert letter.body == sent.body
    assert letter.detail.startswith("\\x00\\ud800 ü")
    assert len(letter.detail) < 4 * MAX_DETAIL


def test_a_refused_copy_can_be_buried_even_if_its_channel_is_gone(rig):
    channel = rig.channel()
    rig.broker.delete(channel)
    rig.broker.bury(channel, [parcel("orphan")], Dead("no-receiver", "gone", "The channel is gone."))
    rig.broker.declare([channel], update=False)
    [letter] = rig.dead_letters(channel, 1)
    assert (letter.body, letter.reason, letter.attempts) == (b"orphan", "no-receiver", 0)


def test_an_unknown_outcome_is_never_acknowledged(rig):
    class Shelve(msgspec.Struct, frozen=True):
        pass

    channel = rig.channel()
    rig.send(channel, "kept")
    reader = rig.reader(channel)
    taken = reader.take(1)
    with pytest.raises(TypeError, match="Shelve"):
        reader.settle({Shelve(): taken})
    assert reader.settle({RELEASE: taken}) == []
    assert bodies(reader.take(1)) == ["kept"]


def test_a_note_joins_the_failures_and_spends_no_attempt(rig):
    channel = rig.channel()
    rig.send(channel, "noted")
    reader = rig.reader(channel)
    for number in range(4):
        reader.finish(1, Requeue(note=f"waiting: try {number}"))
    [again] = reader.take(1)
    assert (again.attempt, [each.error for each in again.errors]) == (1, ["waiting: try 0", "waiting: try 3"])
