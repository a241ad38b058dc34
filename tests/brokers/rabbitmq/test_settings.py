"""Stored settings and notices, and what `declare` does to a queue that exists."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace

from shunter.brokers.rabbitmq import codec
from shunter.config.model import Channel
from shunter.errors import Unsupported
from shunter.outcomes import Requeue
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
    vhost_of,
    write_former,
)
from tests.support.waiting import eventually

KFZ, GLAS = Channel("kfz"), Channel("glas")


def test_every_field_but_the_broker_is_stored(broker, connect):
    channel = declared(
        broker, broker="far", fifo=True, version=2, earlier=("a",), origin="b", explicit_defaults=("ttl",)
    )
    assert connect().stored_settings([KFZ, GLAS]) == {"kfz": replace(channel, broker=None)}


def test_of_writers_with_the_same_version_the_first_wins(broker, connect):
    declared(broker, version=1)
    rivals = [connect() for _ in range(4)]

    def write(rival, size):
        declared(rival, version=2, max_size=size)
        return rival.stored_settings([KFZ])["kfz"].max_size

    with ThreadPoolExecutor(4) as pool:
        (size,) = set(pool.map(write, rivals, [1, 2, 3, 4]))
    declared(broker, version=1, fifo=True)
    assert broker.stored_settings([KFZ]) == {"kfz": Channel("kfz", max_size=size, version=2)}


def test_a_sender_makes_a_missing_queue_as_it_is_stored(broker, bare):
    channel = declared(broker, fifo=True, max_size=10)
    bare.channel.queue_delete("kfz")
    broker.declare([KFZ], update=False)
    assert broker.describe("kfz") == channel
    broker.declare([channel], update=True)  # It would refuse a queue that is not FIFO.


def test_a_delivery_limit_on_every_queue_does_not_drop_the_catalog(broker, rabbitmq_server, rabbitmq_url):
    policy = {"pattern": ".*", "definition": {"delivery-limit": 3}}
    rabbitmq_server.api.put(f"/policies/{vhost_of(rabbitmq_url)}/all", json=policy).raise_for_status()
    channel = declared(broker, max_size=10)
    assert [broker.stored_settings([KFZ]) for _ in range(12)] == [{"kfz": channel}] * 12


def test_the_catalog_of_release_0_1_is_read_taken_over_and_deleted_from(broker, connect, bare):
    bare.declare("shunter.wait.4000ms.kfz", queue_type="quorum")
    bare.publish("shunter.wait.4000ms.kfz")
    listing = {
        "channels": {"kfz": {"name": "kfz", "max_size": 10}, "glas": {"name": "glas", "ttl": 5}},
        "wait_queues": {"kfz": ["shunter.wait.4000ms.kfz"]},
    }
    write_former(bare, "shunter.catalog", listing)
    assert broker.stored_settings([KFZ]) == {"kfz": Channel("kfz", max_size=10)}
    channel = declared(broker, max_size=20, version=1)
    assert broker.stats([channel])["kfz"].delayed == 1
    broker.delete(GLAS)
    assert connect().stored_settings([KFZ, GLAS]) == {"kfz": channel}


@pytest.mark.parametrize("create", [True, False])
def test_a_fifo_head_keeps_the_attempts_that_release_0_1_noted(broker, connect, bare, create):
    channel = declared(broker, fifo=True)
    bare.channel.queue_delete("shunter.attempts.kfz")
    fill(broker, channel, 1)
    with closing(reader(broker, channel)) as consumer:
        take(consumer)
        fingerprint = codec.fingerprint(*consumer._head[1:])
    note = {"fingerprint": fingerprint, "returns": 1, "id": "m0", "attempt": 3}
    write_former(bare, "shunter.head.kfz", note)
    upgraded = connect(create=create)
    upgraded.declare([channel], update=True)
    for attempt in (3, 4):
        with closing(reader(upgraded, channel)) as consumer:
            (head,) = take(consumer)
            assert (head.attempt, head.lost) == (attempt, 0)
            consumer.settle({Requeue(0, "no"): [head]})


@pytest.mark.parametrize("change", [{"fifo": True}, {"max_length": 10_000}])
def test_a_change_that_needs_a_new_queue_is_refused_and_loses_no_send(broker, bare, change):
    channel = declared(broker)
    changed = Channel("kfz", on_exhausted="dead", **change)
    with pytest.raises(Unsupported, match="rabbitmqctl delete_queue kfz"):
        broker.declare([GLAS, changed], update=True)  # Even an idle and empty one may be sent to just then.
    assert (broker.describe("kfz"), broker.describe("glas")) == (channel, None)
    done = threading.Event()

    def send():
        sent = 0
        while not done.is_set():
            bare.publish("kfz")
            sent += 1
        return sent

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            for _ in range(3):
                with pytest.raises(Unsupported):
                    broker.declare([changed], update=True)
        finally:
            done.set()
    assert sending.result() == bare.count("kfz")


def test_once_its_queue_is_deleted_a_channel_can_change_and_keeps_its_other_messages(broker, bare):
    channel = declared(broker)
    broker.bury(channel, parcels(1), FAILED)
    assert broker.send(channel, parcels(1), delay=600) == {}
    bare.channel.queue_delete("kfz")
    limited = declared(broker, max_length=5)
    assert broker.describe("kfz") == limited
    assert ids(dead_letters(broker, limited)) == ["m0"]
    assert broker.stats([limited])["kfz"].delayed == 1


def test_a_change_that_was_interrupted_before_it_was_stored_can_be_repeated(broker, bare, monkeypatch):
    declared(broker)
    bare.channel.queue_delete("kfz")
    with monkeypatch.context() as patch:
        patch.setattr(broker._topology.catalog, "update", lambda change: None)
        fill(broker, declared(broker, fifo=True), 1)
    channel = declared(broker, fifo=True)
    assert broker.describe("kfz") == channel
    assert ids(drain(broker, channel, 1)) == ["m0"]


def test_a_notice_outlives_its_poster_until_it_is_replaced_or_expires(broker, connect):
    assert broker.notices(KFZ) == {}
    poster = connect()
    poster.post_notice("day", {KFZ: "a", GLAS: "b"}, 86_400)
    poster.post_notice("day", {KFZ: "c"}, 86_400)
    poster.post_notice("gone", {KFZ: "d"}, 86_400)
    poster.post_notice("gone", {}, 0)
    poster.post_notice("brief", {KFZ: "e"}, 86_400)
    poster.post_notice("brief", {KFZ: "f"}, 0.1)
    poster.close()
    eventually(lambda: broker.notices(KFZ) == {"day": "c"})
    assert broker.notices(GLAS) == {}


def test_renewed_notices_do_not_pile_up_and_none_is_lost_in_a_clean_up(broker, connect, bare):
    broker.post_notice("day", {KFZ: "kept"}, 86_400)

    def renew(poster, key):
        for number in range(40):
            poster.post_notice(key, {KFZ: str(number)}, 600)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(renew, [connect() for _ in range(3)], "abc"))
    assert bare.count("shunter.notices") < 40
    assert broker.notices(KFZ) == {"day": "kept", "a": "39", "b": "39", "c": "39"}


def test_where_no_notices_may_be_kept_there_are_none_to_tell(connect, rabbitmq_server, rabbitmq_url):
    checker = connect(create=False)
    checker.post_notice("a", {KFZ: "1"}, 60)
    assert checker.notices(KFZ) is None
    user = rabbitmq_server.api.get("/whoami").json()["name"]
    rights = {"configure": "^kfz", "read": "^kfz", "write": ".*"}
    rabbitmq_server.api.put(f"/permissions/{vhost_of(rabbitmq_url)}/{user}", json=rights).raise_for_status()
    limited = connect()
    limited.post_notice("a", {KFZ: "1"}, 60)
    assert limited.notices(KFZ) is None
