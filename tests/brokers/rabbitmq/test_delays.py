import random
import time
from contextlib import closing

import pytest

from shunter.brokers.rabbitmq import topology
from shunter.brokers.rabbitmq.delays import delay_route, position
from shunter.brokers.rabbitmq.sender import LONGEST_DELAY
from shunter.errors import UnknownChannel
from tests.brokers.rabbitmq.tools import declared, drain, ids, parcels, queues, vhost_of
from tests.support.waiting import eventually


def test_a_route_adds_up_to_its_delay_and_others_can_hold_it_up_only_a_little():
    chance = random.Random(1)
    for delay in [
        0.0001,
        0.25,
        1,
        10,
        60,
        63.999,
        LONGEST_DELAY,
        *(2 ** chance.uniform(-4, 28) for _ in range(2000)),
    ]:
        route = delay_route("kfz", delay)
        assert -1e-6 <= sum(route.seconds) - delay <= max(0.0011, delay / 64)
        first, *later = route.stops
        assert [stop.ttl for stop in later] == [seconds * 1000 for seconds in route.seconds[1:]]
        longest = first.ttl / 1000 if first.ttl else 0.25
        assert 0 <= longest - route.seconds[0] <= max(0.25, delay / 15.9)
        positions = [position(stop.queue) for stop in route.stops]
        assert (positions, len(positions) <= 9) == (sorted(set(positions)), True)


@pytest.mark.parametrize("delay", [1, 5, 10, 30, 60, 300, 600, 900, 1800, 3600, 7200, 86_400, 7 * 86_400])
def test_a_round_delay_is_exact(delay):
    assert sum(delay_route("kfz", delay).seconds) == pytest.approx(delay, abs=0.001)


def test_time_spent_on_making_the_queues_is_taken_off_the_delay():
    route = delay_route("kfz", 3.5)
    entries = [route.entry(spent) for spent in (0, 1.2, 2, 9)]
    assert [(stop.label, end) for stop, end in entries] == [
        *[("500ms", 0.5), ("1000ms", 1.5), ("2000ms", 3.5), ("over", 3.5)]
    ]


@pytest.mark.parametrize("longest", [60, 3600, 86_400])
def test_random_delays_share_few_queues_and_seldom_wait_for_one(
    broker, rabbitmq_server, rabbitmq_url, monkeypatch, longest
):
    channel, chance, waits = declared(broker), random.Random(longest), []
    monkeypatch.setattr(topology, "wait_until_saved", lambda: waits.append(1))
    for parcel in parcels(85):
        assert broker.send(channel, [parcel], delay=chance.uniform(longest / 60, longest)) == {}
    assert len(waits) <= 5
    assert sum(".delay." in name for name in queues(rabbitmq_server, rabbitmq_url)) <= 14
    broker.delete(channel)
    exchanges = rabbitmq_server.api.get(f"/exchanges/{vhost_of(rabbitmq_url)}").json()
    assert [it["name"] for it in exchanges if ".delay." in it["name"]] == []


def test_no_delayed_message_reaches_the_queue_early(broker, bare):
    """Another program may read that queue, and would not wait."""
    channel, chance, due = declared(broker), random.Random(2), {}
    for parcel in parcels(30):
        delay = chance.uniform(0.01, 1.9)
        due[parcel.id] = time.time() + delay
        assert broker.send(channel, [parcel], delay=delay) == {}
    for method, properties, _ in bare.channel.consume("kfz", auto_ack=True, inactivity_timeout=90):
        assert time.time() >= due.pop(properties.message_id)
        assert method.routing_key == "kfz"
        if not due:
            break


def test_a_deleted_step_is_made_again_before_a_message_is_sent_towards_it(broker, bare, monkeypatch):
    monkeypatch.setattr(topology, "_TRUST_BINDINGS", 0)
    channel = declared(broker)
    for parcel in parcels(2):
        assert broker.send(channel, [parcel], delay=0.75) == {}
        assert ids(drain(broker, channel, 1)) == [parcel.id]
        eventually(lambda: not broker.stats([channel])["kfz"].delayed)
        bare.channel.queue_delete("shunter.delay.over.kfz")


def test_a_delayed_send_is_not_confirmed_for_a_channel_that_is_deleted_meanwhile(connect, monkeypatch):
    with closing(connect()) as operator:
        channel = declared(operator)
        monkeypatch.setattr(topology, "wait_until_saved", lambda: operator.delete(channel))
        assert isinstance(connect().send(channel, parcels(1), delay=60)[0], UnknownChannel)
