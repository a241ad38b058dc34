from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime, timezone
from decimal import Decimal

import pika
import pytest
from msgspec.structs import astuple, replace

from shunter.config.model import Channel
from shunter.errors import ChannelFull, ConfigError, InvalidMessage, MessageTooLarge, Unsupported
from shunter.message import Headers, Parcel
from shunter.outcomes import ACK, Dead, Requeue, forwarded
from tests.brokers.rabbitmq.tools import (
    FAILED,
    dead_letters,
    declared,
    drain,
    fill,
    ids,
    parcels,
    queues,
    reader,
    take,
    vhost_of,
)
from tests.support.waiting import eventually

ODD_HEADERS = {
    "text": "ü",
    "number": 5,
    "long": 2**40,
    "flag": True,
    "void": None,
    "real": 1.5,
    "price": Decimal("12.50"),
    "raw": b"\xff\x00",
    "when": datetime(2020, 1, 2, tzinfo=timezone.utc),
    "nested": {"list": [1, "a"]},
    b"na\xefve": "x",
}


def test_a_bare_client_reads_a_plain_message(broker, bare):
    channel = declared(broker)
    broker.send(channel, [Parcel("7", b"\0\xff", "schaden", Headers(absender="portal"), timestamp=12.5)])
    _, properties, body = bare.get("kfz")
    assert (body, properties.message_id, properties.type, properties.timestamp) == (
        b"\0\xff",
        "7",
        "schaden",
        12,
    )
    assert properties.delivery_mode == 2
    assert properties.headers["absender"] == "portal"
    assert properties.headers.keys() - {"x-delivery-count"} == {"absender", "shunter-state"}


def test_a_message_with_no_properties_gets_an_id_that_outlives_retries(broker, bare):
    consumer = reader(broker, declared(broker))
    bare.publish("kfz", b"")
    bare.publish("kfz", b"")
    twins = take(consumer, 2)
    assert len(set(ids(twins))) == 2
    consumer.settle({Requeue(0, "no"): twins})
    assert ids(take(consumer, 2)) == ids(twins)


def test_native_properties_and_odd_headers_come_through_a_retry_and_a_forward(broker, bare):
    source, target = declared(broker, "in"), declared(broker, "out")
    native = {
        "content_type": "text/xml",
        "correlation_id": b"\xfe",
        "reply_to": "replies",
        "priority": 3,
        "app_id": "java",
        "message_id": b"\xff1",
        "timestamp": 1_700_000_000_123,
    }
    bare.publish("in", b"<a/>", headers=ODD_HEADERS, user_id="guest", **native)
    consumer = reader(broker, source)
    consumer.settle({Requeue(0.01): take(consumer)})
    (delivery,) = take(consumer)
    assert [delivery.headers[name] for name in ("number", "flag", "price", "nested")] == [
        *("5", "true", "12.50", '{"list":[1,"a"]}')
    ]
    assert delivery.sent_at.year == 2023
    assert broker.send(target, [forwarded(delivery, "")]) == {}
    _, properties, _ = bare.get("out")
    assert {name: properties.headers[name] for name in ODD_HEADERS} == ODD_HEADERS
    assert {name: getattr(properties, name) for name in native} == native
    assert properties.user_id is None


def test_a_priority_cannot_overtake_in_a_fifo_channel_and_is_still_kept(broker, bare):
    plain, ordered = declared(broker), declared(broker, "ordered", fifo=True)
    bare.publish("kfz", priority=9, content_type="text/xml")
    assert broker.send(ordered, drain(broker, plain, 1) * 2) == {}
    assert broker.send(plain, drain(broker, ordered, 1)) == {}
    assert bare.get("kfz")[1].priority == 9
    consumed = next(bare.channel.consume("ordered"))[1]
    assert (consumed.priority, consumed.content_type) == (None, "text/xml")


def test_cc_and_bcc_add_no_destination(broker, bare):
    channel = declared(broker)
    bare.declare("spy")
    fill(broker, channel, 1, headers=Headers(CC="spy", BCC="spy"))
    assert drain(broker, channel, 1)[0].headers == {"CC": "spy", "BCC": "spy"}
    bare.publish("kfz", headers={"CC": ["spy"]})
    bare.get("spy")
    assert broker.send(channel, drain(broker, channel, 1)) == {}
    assert drain(broker, channel, 1)[0].headers == {"CC": '["spy"]'}
    assert bare.count("spy") == 0


def test_a_native_expiration_never_discards_in_silence(broker, bare):
    channel = declared(broker)
    bare.publish("kfz", expiration="600000")
    assert drain(broker, channel, 1)[0].ttl == 600
    bare.publish("kfz", b"late", expiration="1")
    assert [(it.body, it.reason, it.channel) for it in dead_letters(broker, channel)] == [
        (b"late", "expired", "kfz")
    ]


def test_headers_too_deep_for_the_driver_leave_a_dead_letter(broker, bare, monkeypatch):
    channel = declared(broker)
    deep = {}
    for _ in range(40):
        deep = {"a": deep}
    with monkeypatch.context() as patch:
        patch.setattr(pika.data, "_MAX_FIELD_NESTING_DEPTH", 100)
        bare.publish("kfz", b"deep", headers=deep)
    fill(broker, channel, 1)
    assert ids(drain(broker, channel, 1)) == ["m0"]
    assert [(it.body, it.reason) for it in dead_letters(broker, channel)] == [(b"deep", "invalid")]


def test_the_largest_message_that_send_takes_dies_whole_and_can_be_redriven(broker):
    channel = declared(broker)

    def sized(size):
        return replace(parcels(1, b"x" * channel.max_size)[0], headers=Headers(big="h" * size))

    size = next(size for size in range(96_100, 90_000, -25) if not broker.send(channel, [sized(size)]))
    assert size < 96_100
    consumer = reader(broker, channel)
    for _ in range(30):
        consumer.settle({Requeue(0, "\x01" * 500): take(consumer)})
    consumer.settle({Dead("failed", "c" * 500, "😀" * 20_000, "last"): take(consumer)})
    (letter,) = dead_letters(broker, channel)
    assert (letter.body, letter.headers, letter.attempts) == (sized(size).body, sized(size).headers, 31)
    redriven = Parcel(letter.id, letter.body, headers=letter.headers, failures=letter.failures, redrives=1)
    assert broker.send(channel, [redriven]) == {}
    assert take(consumer)[0].headers == letter.headers


@pytest.mark.parametrize(
    ("headers", "refusal"), [({"big": "h" * 200_000}, MessageTooLarge), ({"n" * 256: "v"}, InvalidMessage)]
)
def test_headers_that_cannot_be_sent_spare_their_batch_and_can_still_be_buried(broker, headers, refusal):
    channel = declared(broker)
    batch = parcels(3)
    batch[1] = replace(batch[1], headers=Headers(headers), type="t" * 300)
    assert {index: type(error) for index, error in broker.send(channel, batch).items()} == {1: refusal}
    broker.bury(channel, [batch[1]], FAILED)
    (letter,) = dead_letters(broker, channel)
    assert (letter.id, letter.body, letter.headers, letter.type) == ("m1", b"{}", headers, "t" * 300)
    assert ids(drain(broker, channel, 2)) == ["m0", "m2"]


@pytest.mark.parametrize("arguments", [{}, {"queue_type": "quorum", "delivery_limit": 2}])
def test_a_foreign_dead_letter_queue_can_be_read_again_and_again_and_redriven(broker, bare, arguments):
    bare.declare("graveyard", **arguments)
    bare.declare("orders", dead_letter_exchange="", dead_letter_routing_key="graveyard")
    for body in (b"a", b"b", b"c"):
        bare.publish("orders", body, content_type="text/plain", headers={"n": 1})
        bare.channel.basic_reject(bare.get("orders", auto_ack=False)[0].delivery_tag, requeue=False)
    eventually(lambda: bare.count("graveyard") == 3)
    graveyard = Channel("graveyard", dead_letters="graveyard")
    looks = [dead_letters(broker, graveyard, 3) for _ in range(5)]
    assert {tuple((it.ref, it.body) for it in look) for look in looks} == {
        tuple((it.ref, body) for it, body in zip(looks[0], (b"a", b"b", b"c"), strict=True))
    }
    with closing(broker.dead_queue(graveyard)) as queue:
        (letter,) = queue.take(1)
        assert not queue.created_by_us
        assert (letter.channel, letter.reason, letter.attempts) == ("orders", "rejected", 1)
        assert broker.send(broker.describe(letter.channel), [Parcel(*astuple(letter)[:8])]) == {}
        queue.remove([letter])
    _, properties, body = bare.get("orders")
    assert (body, properties.content_type, properties.headers["n"]) == (b"a", "text/plain", 1)
    assert "x-death" not in properties.headers
    eventually(lambda: bare.count("graveyard") == 2)


def test_identical_dead_letters_without_an_id_never_share_one(broker, bare):
    bare.declare("graveyard")
    bare.publish("graveyard")
    bare.publish("graveyard")
    letters = []
    for _ in range(2):
        with closing(broker.dead_queue(Channel("graveyard", dead_letters="graveyard"))) as queue:
            letters += eventually(lambda: queue.take(1))
            queue.remove(letters[-1:])
    assert len(set(ids(letters))) == 2


def test_looking_at_our_dead_letters_keeps_their_order(broker):
    channel = declared(broker)
    broker.bury(channel, parcels(60), FAILED)
    assert (
        ids(dead_letters(broker, channel, 60)) == ids(dead_letters(broker, channel, 60)) == ids(parcels(60))
    )


def test_dead_letters_removed_just_before_closing_stay_removed(broker):
    channel = declared(broker)
    broker.bury(channel, parcels(400), FAILED)
    with closing(broker.dead_queue(channel)) as queue:
        queue.remove(queue.take(300))
    assert ids(dead_letters(broker, channel, 100)) == ids(parcels(400)[300:])


def test_a_sender_with_only_the_url_learns_the_declared_settings(broker, connect):
    channel = declared(broker, fifo=True, max_size=10, types=("a",), ttl=5.0)
    assert connect().describe("kfz") == channel
    assert connect().channel_names() == ["kfz"]
    assert connect().describe("kfx") is None


def test_workers_that_start_at_once_lose_none_of_each_others_channels(connect):
    brokers = [connect() for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(declared, brokers, "abcdef"))
    assert brokers[0].channel_names() == list("abcdef")


def test_an_existing_queue_is_adopted_only_when_asked(broker, bare):
    bare.declare("kfz", max_priority=5)
    with pytest.raises(Unsupported, match='set "queue: kfz"'):
        declared(broker)
    with pytest.raises(ConfigError, match='no queue "kfx"'):
        declared(broker, queue="kfx")
    channel = declared(broker, queue="kfz")
    fill(broker, channel, 1)
    broker.delete(channel)
    assert bare.count("kfz") == 0


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_an_adopted_queue_at_the_limit_of_a_policy_is_full(broker, bare, rabbitmq_server, rabbitmq_url, kind):
    policy = {"pattern": "theirs", "definition": {"max-length": 2, "overflow": "reject-publish"}}
    rabbitmq_server.api.put(f"/policies/{vhost_of(rabbitmq_url)}/limit", json=policy).raise_for_status()
    bare.declare("theirs", queue_type=kind)
    channel = declared(broker, queue="theirs")
    assert isinstance(eventually(lambda: broker.send(channel, parcels(1)))[0], ChannelFull)


def test_a_channel_cannot_be_named_like_another_ones_dead_letter_queue(broker):
    declared(broker)
    with pytest.raises(ConfigError, match="would hold both"):
        declared(broker, "kfz-dead")


def test_check_only_mode_creates_nothing_and_still_retries(connect, bare, rabbitmq_server, rabbitmq_url):
    broker = connect(create=False)
    bare.declare("kfz")
    with pytest.raises(ConfigError, match='no queue "kfz-dead"'):
        declared(broker)
    bare.declare("kfz-dead")
    channel = declared(broker)
    with pytest.raises(Unsupported, match="delay"):
        broker.send(channel, parcels(1), delay=1)
    fill(broker, channel, 2)
    with closing(reader(broker, channel)) as consumer:
        consumer.settle({Requeue(600, "no"): take(consumer)})
        consumer.settle({Requeue(0.05, "no"): take(consumer)})
        (again,) = take(consumer)
        assert (again.id, again.attempt) == ("m1", 2)
        consumer.settle({ACK: [again]})
    consumer = reader(broker, channel)
    eventually(lambda: not consumer.receive(5) and consumer.holdings()[0].delayed == 1)
    assert queues(rabbitmq_server, rabbitmq_url) == {"kfz", "kfz-dead"}


def test_deleting_a_channel_leaves_none_of_its_queues(broker, rabbitmq_server, rabbitmq_url):
    channel = declared(broker)
    broker.send(channel, parcels(1), delay=60)
    broker.delete(channel)
    assert queues(rabbitmq_server, rabbitmq_url) == {"shunter.channels"}


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "a", "fifo": True},
        {"name": "a", "queue": "b", "fifo": True, "on_exhausted": "dead"},
        {"name": "a", "queue": "b", "max_length": 5},
        {"name": "amq.a"},
        {"name": "ü" * 120},
    ],
)
def test_a_promise_that_cannot_be_kept_is_refused(broker, settings):
    with pytest.raises(Unsupported):
        broker.check(Channel(**settings))
