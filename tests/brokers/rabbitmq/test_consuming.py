import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from shunter.brokers.rabbitmq import consumer as consumer_module
from shunter.brokers.rabbitmq.feed import MAX_BYTES, PREFETCH_BYTES
from shunter.errors import ChannelFull
from shunter.outcomes import ACK, RELEASE, Forward, Requeue
from tests.brokers.rabbitmq.tools import (
    FAILED,
    dead_letters,
    declared,
    drain,
    fill,
    ids,
    parcels,
    reader,
    take,
)
from tests.support.waiting import eventually

MEGABYTE = b"x" * 2**20


def fetch_ahead(broker, consumer, count):
    """Have `count` messages arrive, and not be handed out."""
    fill(broker, consumer.channel, 1)
    consumer.settle({ACK: take(consumer)})  # Until it has seen one, it expects large ones.
    assert consumer.receive(count) == []
    fill(broker, consumer.channel, count)
    eventually(lambda: consumer.holdings()[0].ready == count or consumer._resting)


def test_acknowledging_some_leaves_exactly_the_others(broker):
    channel = declared(broker)
    fill(broker, channel, 10)
    with closing(reader(broker, channel)) as consumer:
        batch = take(consumer, 10)
        consumer.settle({ACK: [batch[index] for index in (9, 1, 0, 4, 2, 7)]})
    again = drain(broker, channel, 4)
    assert [(it.id, it.lost) for it in again] == [("m3", 1), ("m5", 1), ("m6", 1), ("m8", 1)]
    assert not broker.unfinished([channel])


def test_a_burst_of_acknowledgements_just_before_closing_is_kept(broker):
    channel = declared(broker)
    fill(broker, channel, 1000)
    with closing(reader(broker, channel)) as consumer:
        batch = take(consumer, 1000)
        consumer.rest()
        consumer.settle({ACK: batch[1:]})
    assert {it.lost for it in batch} == {0}
    assert ids(drain(broker, channel, 1)) == ["m0"]
    assert broker.depth(channel) == 0


def test_releasing_and_resting_count_no_lost_lease(broker, bare):
    channel = declared(broker)
    consumer = reader(broker, channel)
    fetch_ahead(broker, consumer, 20)
    consumer.settle({RELEASE: take(consumer, 15)})
    consumer.rest()
    assert bare.count("kfz") == 20
    assert {(it.attempt, it.lost) for it in drain(broker, channel, 20)} == {(1, 0)}


def test_what_nobody_asks_for_goes_back_uncounted(broker, bare):
    channel = declared(broker)
    fetch_ahead(broker, reader(broker, channel), 5)
    eventually(lambda: bare.count("kfz") == 5)
    assert {it.lost for it in drain(broker, channel, 5)} == {0}


def test_a_crash_after_resting_touches_only_the_message_that_runs(broker, connect, proxy):
    channel = declared(broker)
    consumer = reader(connect(proxy.url), channel)
    fetch_ahead(broker, consumer, 50)
    consumer.rest()
    (alone,) = take(consumer)
    proxy.cut()
    assert [it.id for it in drain(broker, channel, 50) if it.lost] == [alone.id]


@pytest.mark.parametrize("arguments", [None, {}, {"queue_type": "quorum", "delivery_limit": 2}])
def test_every_lost_lease_is_counted_and_no_limit_drops_the_message(broker, bare, arguments):
    if arguments is not None:
        bare.declare("theirs", **arguments)
    channel = declared(broker, queue=None if arguments is None else "theirs")
    fill(broker, channel, 1)
    for crashes in range(25 if arguments is None else 5):
        with closing(reader(broker, channel)) as consumer:
            assert take(consumer)[0].lost == crashes


def test_a_varying_demand_does_not_restart_the_consumer(broker, monkeypatch):
    channel = declared(broker)
    fill(broker, channel, 3000)
    consumer = reader(broker, channel)
    consumer.settle({ACK: take(consumer, 200)})
    starts = []
    subscribe = consumer._feed.subscribe
    monkeypatch.setattr(consumer._feed, "subscribe", lambda size: starts.append(size) or subscribe(size))
    for limit in [200, 3, 150, 40, 7] * 7:
        consumer.settle({ACK: take(consumer, limit)})
    assert len(starts) <= 2


def test_large_bodies_are_fetched_a_few_at_a_time(broker, bare):
    channel = declared(broker)
    fill(broker, channel, 40, MEGABYTE)
    consumer = reader(broker, channel)
    eventually(lambda: consumer.receive(1000))
    assert bare.count("kfz") >= 40 - 2 * PREFETCH_BYTES // 2**20


def test_large_bodies_that_follow_small_ones_do_not_flood_memory(broker, monkeypatch):
    monkeypatch.setattr(consumer_module, "UNASKED", 600)
    channel = declared(broker)
    consumer = reader(broker, channel)
    fill(broker, channel, 1)
    consumer.settle({ACK: take(consumer)})
    assert consumer.receive(1000) == []
    fill(broker, channel, 70, MEGABYTE)
    eventually(lambda: not consumer._feed.prefetch)
    assert consumer.holdings()[0].ready <= MAX_BYTES // 2**20 + 1
    assert len(set(ids(take(consumer, 70)))) == 70


def test_a_long_delay_does_not_hold_up_a_short_one(broker):
    channel = declared(broker)
    slow, slower, quick = parcels(3)
    assert (
        broker.send(channel, [slow], delay=600) == broker.send(channel, [slower], delay=9 * 365 * 86400) == {}
    )
    sent = time.time()
    assert broker.send(channel, [quick], delay=0.3) == {}
    (arrived,) = drain(broker, channel, 1)
    assert time.time() - sent >= 0.3
    assert (arrived.id, arrived.headers, arrived.properties, arrived.deadline) == (quick.id, {}, None, None)
    assert broker.stats([channel])["kfz"].delayed == 2
    assert not broker.unfinished([channel])
    assert broker.purge(channel) == 2


def test_many_retries_through_one_wait_queue_are_not_taken_for_a_cycle(broker):
    channel = declared(broker)
    fill(broker, channel, 1)
    consumer = reader(broker, channel)
    for attempt in range(1, 6):
        (delivery,) = take(consumer)
        assert (delivery.attempt, delivery.lost, len(delivery.errors)) == (attempt, 0, attempt - 1)
        consumer.settle({Requeue(0.01, "no"): [delivery]})
        assert broker.unfinished([channel])


def test_a_full_queue_refuses_by_index_and_still_takes_its_own_back(broker):
    channel = declared(broker, max_length=2)
    fill(broker, channel, 1)
    consumer = reader(broker, channel)
    held = take(consumer)
    consumer.rest()
    outcomes = [broker.send(channel, [parcel]) for parcel in parcels(6)]
    assert outcomes[:2] == [{}, {}]
    assert isinstance(outcomes[-1][0], ChannelFull)
    assert consumer.settle({RELEASE: held}) == []
    assert consumer.holdings()[0].leased == 0


def test_a_fifo_head_is_retried_in_place_and_its_attempts_outlive_the_worker(broker):
    channel = declared(broker, fifo=True)
    fill(broker, channel, 3)
    for attempt in (1, 3):
        with closing(reader(broker, channel)) as consumer:
            for retry in (0, 1):
                (head,) = take(consumer)
                assert (head.id, head.attempt, head.lost) == ("m0", attempt + retry, 0)
                consumer.settle({Requeue(0.02, "no"): [head]})
    consumer = reader(broker, channel)
    consumer.settle({FAILED: take(consumer)})
    consumer.close()
    assert [(it.id, it.attempt, it.lost) for it in drain(broker, channel, 2)] == [("m1", 1, 0), ("m2", 1, 0)]
    (letter,) = dead_letters(broker, channel)
    assert (letter.attempts, len(letter.errors)) == (5, 5)


def test_crashes_of_a_fifo_head_touch_no_follower_and_no_standby_overtakes(broker):
    channel = declared(broker, fifo=True)
    fill(broker, channel, 3)
    active = reader(broker, channel)
    for crashes in range(4):
        assert [(it.id, it.lost) for it in take(active)] == [("m0", crashes)]
        standby = reader(broker, channel)
        assert standby.receive(10) == []
        active.rest()
        assert standby.receive(10) == []
        active.close()
        active = standby
    active.settle({ACK: take(active)})
    active.close()
    assert [(it.id, it.lost) for it in drain(broker, channel, 2)] == [("m1", 0), ("m2", 0)]


def test_a_fifo_head_that_waits_long_is_fetched_afresh_before_the_broker_times_out(broker, monkeypatch):
    monkeypatch.setattr(consumer_module, "LONGEST_HOLD", 0.1)
    channel = declared(broker, fifo=True)
    fill(broker, channel, 2)
    consumer = reader(broker, channel)
    (first,) = take(consumer)
    consumer.settle({Requeue(0.5, "no"): [first]})
    (again,) = take(consumer)
    assert (again.id, again.attempt, again.lost) == ("m0", 2, 0)
    assert again.token.since > first.token.since


@pytest.mark.parametrize("fifo", [False, True])
def test_a_note_outlives_the_worker_and_spends_no_attempt(broker, fifo):
    channel = declared(broker, fifo=fifo, brake=3)
    fill(broker, channel, 1)
    with closing(reader(broker, channel)) as consumer:
        consumer.settle({Requeue(0.05, awaited=False, note="the bank is down"): take(consumer)})
    (again,) = drain(broker, channel, 1)
    assert (again.attempt, again.lost, len(again.errors)) == (1, 0, 1)
    assert "the bank is down" in again.failures


@pytest.mark.parametrize("fifo", [False, True])
@pytest.mark.parametrize("outcome", [Forward(("other",)), "unheard of"])
def test_an_outcome_that_cannot_be_carried_out_settles_nothing(broker, fifo, outcome):
    channel = declared(broker, fifo=fifo)
    fill(broker, channel, 2)
    with closing(reader(broker, channel)) as consumer:
        *good, odd = take(consumer, 1 if fifo else 2)
        with pytest.raises(TypeError):
            consumer.settle({ACK: good, outcome: [odd]})
    assert ids(drain(broker, channel, 2)) == ["m0", "m1"]


def test_the_channel_ttl_runs_from_entry_and_not_from_each_retry(broker):
    channel = declared(broker, ttl=100)
    assert broker.send(channel, [replace(parcels(1)[0], timestamp=5.0)]) == {}
    consumer = reader(broker, channel)
    (first,) = take(consumer)
    consumer.settle({Requeue(0.01, "no"): [first]})
    assert take(consumer)[0].expires_at == first.expires_at > time.time()


def test_a_poll_fetches_no_more_than_it_asks_for(make_app, rabbitmq_url):
    """Any more would go back to the end of the queue."""
    app = make_app(rabbitmq_url, kfz={})
    app.send_many("kfz", range(300))
    taken = []
    while len(taken) < 300:
        with app.receive("kfz", max=100, wait=60) as messages:
            taken += [message.json() for message in messages]
    assert taken == list(range(300))
