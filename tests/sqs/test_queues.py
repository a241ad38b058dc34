"""Declaring channels, and living beside queues and programs that are not ours."""

import re

import pytest
from msgspec.structs import replace

from shunter.config.model import Channel
from shunter.errors import ConfigError, Unsupported
from shunter.outcomes import Requeue
from tests.sqs.support import FAILED, FIFO, KFZ, dead_letters, parcel, reader, take, text


def test_a_sender_with_only_the_url_finds_the_declared_settings(broker, open_broker, boto, prefix, url_of):
    boto.create_queue(QueueName=f"{prefix}legacy")
    channels = [
        replace(KFZ, max_size=100, types=tuple(f"schäden-{number}" for number in range(30))),
        Channel("schäden.glas"),
        Channel("n" * 120, fifo=True, on_exhausted="dead"),
        Channel("alt", queue=f"{prefix}legacy", max_attempts=None),
    ]
    broker.declare(channels, update=True)
    sender = open_broker()
    assert [sender.describe(channel.name) for channel in channels] == channels
    assert sender.channel_names() == sorted(["akte", *(channel.name for channel in channels)])
    assert sender.describe("kzf") is None
    for value in boto.list_queue_tags(QueueUrl=url_of("kfz"))["Tags"].values():
        assert re.fullmatch(r"[\w .:/=+@-]{1,256}", value)


def test_channels_under_a_longer_prefix_are_not_listed(broker, open_broker, sqs_url):
    open_broker(f"{sqs_url}staging-").declare([Channel("hausrat")], update=True)
    assert broker.channel_names() == ["akte", "kfz"]


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"fifo": True}, "on_exhausted: dead"),
        ({"max_length": 5}, "max_length"),
        ({"lease": 13 * 3600}, "12 hours"),
        ({"max_size": 2**21}, "max_size"),
        ({"queue": "a b"}, "80 letters"),
        ({"queue": "a.fifo"}, '"fifo" agree'),
        ({"queue": "a", "dead_letters": "a"}, "of their own"),
    ],
)
def test_a_setting_that_sqs_cannot_honour_is_refused(open_broker, settings, cure):
    with pytest.raises(Unsupported, match=cure):
        open_broker().check(Channel("kfz", **settings))


@pytest.mark.parametrize("rest", ["key:secret@eu-west-1", "eu-west-1/q", "eu-west-1?prefx=a", "?prefix=a.b"])
def test_a_wrong_url_is_refused_without_being_repeated(open_broker, rest):
    with pytest.raises(ConfigError) as refusal:
        open_broker(f"sqs://{rest}")
    assert rest not in str(refusal.value)


def test_check_only_mode_creates_and_changes_nothing(broker, open_broker, boto, prefix):
    checker = open_broker(create=False)
    checker.declare([replace(KFZ, lease=5)], update=True)
    with pytest.raises(ConfigError, match=f"{prefix}neu"):
        checker.declare([Channel("neu")], update=True)
    assert checker.describe("kfz") == KFZ
    assert len(boto.list_queues(QueueNamePrefix=prefix)["QueueUrls"]) == 4


def test_no_channel_can_be_another_ones_dead_letter_queue(broker, prefix):
    for channel in Channel("kfz-dead"), Channel("neu", dead_letters=f"{prefix}kfz"):
        with pytest.raises(ConfigError, match='"kfz"'):
            broker.declare([channel], update=True)


@pytest.mark.slow
def test_fifo_changes_only_while_the_channel_is_empty(broker):
    ordered = replace(FIFO, name="kfz")
    broker.send(KFZ, [parcel()])
    with pytest.raises(ConfigError, match="cannot change"):
        broker.declare([ordered], update=True)
    assert broker.purge(KFZ) == 1
    broker.declare([ordered], update=True)
    assert broker.describe("kfz") == ordered


def test_bare_boto3_reads_our_body_and_headers(broker, boto, url_of):
    sent = parcel('{"ort": "Köln"}'.encode(), {"absender": "portal"}, type="schaden", group="4711")
    broker.send(FIFO, [sent])
    (message,) = boto.receive_message(
        QueueUrl=url_of("akte.fifo"), MessageAttributeNames=["All"], MessageSystemAttributeNames=["All"]
    )["Messages"]
    attributes = message["MessageAttributes"]
    assert (message["Body"], message["Attributes"]["MessageGroupId"]) == ('{"ort": "Köln"}', "4711")
    assert [attributes[name] for name in ("absender", "shunter-type", "shunter-id")] == [
        text("portal"),
        text("schaden"),
        text(sent.id),
    ]


def test_what_bare_boto3_sent_keeps_its_id_and_attribute_types_through_a_retry(broker, boto, url_of):
    attributes = {
        "absender": text("java"),
        "betrag": {"DataType": "Number", "StringValue": "12.5"},
        "siegel": {"DataType": "Binary", "BinaryValue": b"\0\xff"},
    }
    id = boto.send_message(QueueUrl=url_of("kfz"), MessageBody="ä", MessageAttributes=attributes)["MessageId"]
    consumer = reader(broker, KFZ)
    consumer.settle({Requeue(error="no"): take(consumer)})
    (again,) = take(consumer)
    assert (again.id, again.body, again.attempt) == (id, "ä".encode(), 2)
    assert again.headers == {"absender": "java", "betrag": "12.5", "siegel": "AP8="}
    consumer.settle({FAILED: [again]})
    (message,) = boto.receive_message(QueueUrl=url_of("kfz-dead"), MessageAttributeNames=["All"])["Messages"]
    assert {name: message["MessageAttributes"][name] for name in attributes} == attributes


def test_a_foreign_message_with_no_room_for_our_record_is_retried_and_buried_whole(broker, boto, url_of):
    boto.send_message(QueueUrl=url_of("kfz"), MessageBody="x" * 2**20)
    consumer = reader(broker, KFZ)
    consumer.settle({Requeue(error="no"): take(consumer)})
    (again,) = take(consumer)
    assert (again.attempt, again.lost) == (2, 0)
    consumer.settle({FAILED: [again]})
    assert [(letter.channel, len(letter.body)) for letter in dead_letters(broker, KFZ)] == [("kfz", 2**20)]


def test_all_dead_letters_of_one_fifo_group_can_be_seen_at_once(broker):
    parcels = [parcel(group="a") for _ in range(25)]
    broker.bury(FIFO, parcels, FAILED)
    assert {(letter.id, letter.group) for letter in dead_letters(broker, FIFO)} == {
        (p.id, "a") for p in parcels
    }


def test_a_foreign_dead_letter_can_be_sent_back_to_its_source(open_broker, boto, theirs):
    _, dead_name, url = theirs
    broker = open_broker()
    queue = broker.dead_queue(Channel(dead_name, dead_letters=dead_name))
    (letter,) = queue.take(10)
    assert not queue.created_by_us
    assert broker.send(broker.describe(letter.channel), [parcel(letter.body, group=letter.group)]) == {}
    assert [message["Body"] for message in boto.receive_message(QueueUrl=url)["Messages"]] == ["order"]


def test_an_adopted_queue_is_left_as_it_is_and_its_own_dead_letters_are_seen(open_broker, boto, theirs):
    name, _, url = theirs
    broker = open_broker()
    channel = Channel("orders", queue=name, fifo=name.endswith(".fifo"), on_exhausted="dead")
    before = boto.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
    broker.declare([channel], update=True)
    with pytest.raises(Unsupported, match="will not delete"):
        broker.delete(channel)
    assert boto.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"] == before
    assert not boto.list_queue_tags(QueueUrl=url).get("Tags")
    assert [(letter.channel, letter.body) for letter in dead_letters(broker, channel)] == [
        ("orders", b"order")
    ]


def test_an_adopted_queue_that_deletes_early_is_named(open_broker, theirs, caplog):
    name = theirs[0]
    channel = Channel("orders", queue=name, fifo=name.endswith(".fifo"), on_exhausted="dead")
    open_broker().declare([channel], update=True)
    assert f'"{name}" after 96 hours' in caplog.text
