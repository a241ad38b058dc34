"""Settings, notices and notes, which live in tags: few of them, and slow to get at."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec import Struct
from msgspec.structs import replace

from shunter import App
from shunter.brokers import wire
from shunter.brokers.sqs import codec, tags
from shunter.config.model import Channel
from shunter.errors import BrokerError
from shunter.message import Failure, as_line
from shunter.operations.doctor import doctor_of
from shunter.outcomes import ACK, Forward, Requeue
from tests.sqs.support import FIFO, KFZ, parcel, reader, take
from tests.support.waiting import eventually

both = pytest.mark.parametrize("channel", [KFZ, FIFO], ids=["standard", "fifo"])
HISTORY = {
    "version": 17,
    "earlier": tuple(f"{number:032}" for number in range(16)),
    "files": " ".join(["fffff+"] * 24),
    "origin": "f" * 16,
}


@pytest.fixture
def impatient(monkeypatch):
    call = tags.Tags._call
    monkeypatch.setattr(tags.Tags, "_call", lambda self, action, _, **rest: call(self, action, 0.6, **rest))


def test_every_setting_is_found_by_the_channels_name_alone(broker, open_broker, boto, prefix, theirs):
    boto.create_queue(QueueName=f"{prefix}legacy")
    channels = [
        replace(FIFO, **HISTORY, explicit_defaults=("lease",), types=tuple(f"t{n:018}" for n in range(62))),
        Channel("alt", queue=f"{prefix}legacy", **HISTORY),
        Channel("orders", queue=theirs[0], fifo=theirs[0].endswith(".fifo"), on_exhausted="dead", **HISTORY),
    ]
    broker.declare([replace(channel, broker="cloud") for channel in channels], update=True)
    other, names = open_broker(), [channel.name for channel in channels]
    assert other.stored_settings([Channel(name) for name in [*names, "neu"]]) == dict(
        zip(names, channels, strict=True)
    )
    assert other.channel_names() == ["akte", "alt", "kfz", "orders"]


def test_settings_are_kept_for_queues_that_others_made_under_our_names(broker, open_broker, boto, prefix):
    for name in "neu", "neu-dead":
        boto.create_queue(QueueName=prefix + name)
    for version in 1, 2:
        broker.declare([Channel("neu", version=version)], update=True)
        assert open_broker().stored_settings([Channel("neu")]) == {"neu": Channel("neu", version=version)}


def test_a_channel_whose_queue_was_deleted_has_no_settings(broker, boto, url_of):
    boto.delete_queue(QueueUrl=url_of("kfz"))
    assert broker.stored_settings([KFZ]) == {}


@pytest.mark.slow
def test_notices_outlive_a_change_of_fifo_where_a_queue_is_kept_just_for_tags(broker, prefix):
    plain = Channel("neu", dead_letters=f"{prefix}failures", on_exhausted="dead")
    broker.declare([plain], update=True)
    broker.post_notice("a", {plain: "v1"}, 600)
    broker.declare([replace(plain, fifo=True)], update=True)
    assert (broker.stored_settings([plain])["neu"].fifo, broker.notices(plain)) == (True, {"a": "v1"})


def test_only_settings_that_supersede_are_stored(broker, open_broker):
    other, second = open_broker(), replace(KFZ, version=2, max_size=200)
    broker.declare([second], update=True)
    assert other.stored_settings([KFZ]) == {"kfz": second}
    for stale in replace(KFZ, version=1), replace(KFZ, version=2), replace(FIFO, name="kfz", version=2):
        other.declare([stale], update=True)
    other.declare([replace(KFZ, version=3)], update=False)
    assert other.stored_settings([KFZ]) == {"kfz": second}
    broker.declare([replace(KFZ, version=3)], update=True)
    assert other.stored_settings([KFZ])["kfz"].version == 3


def test_a_channel_that_takes_to_an_adopted_queue_leaves_no_old_settings_behind(broker, boto, prefix):
    boto.create_queue(QueueName=f"{prefix}legacy")
    for channel in replace(KFZ, version=1, queue=f"{prefix}legacy"), replace(KFZ, version=2):
        broker.declare([channel], update=True)
        assert broker.stored_settings([KFZ]) == {"kfz": channel}


def test_throttled_tags_never_look_like_no_tags(broker, open_broker, sqs_server, impatient):
    other = open_broker()
    with sqs_server.limited(tagging=0):
        for ask in other.stored_settings, lambda channels: other.notices(channels[0]):
            with pytest.raises(BrokerError, match="30 tagging calls"):
                ask([KFZ])
    assert other.notices(KFZ) == {}


@pytest.mark.slow
def test_status_and_doctor_see_many_channels_within_the_accounts_limit(broker, sqs_url):
    broker.declare([Channel(f"c{number}") for number in range(38)], update=True)

    def count(look):
        with App(broker=sqs_url) as app:
            return len(look(app))

    def doctor(app):
        return doctor_of(app.brokers).look(app.brokers)[0].stats

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(count, [App.status, App.status, doctor])) == [40] * 3


def test_a_second_listing_reads_no_tags(broker, open_broker, sqs_server):
    other, before = open_broker(), sqs_server.requests()
    assert other.channel_names() == other.channel_names() == ["akte", "kfz"]
    assert (sqs_server.requests() - before)["ListQueueTags"] == 2


def test_a_notice_is_shown_until_it_is_replaced_taken_down_or_expires(broker, open_broker):
    other = open_broker()
    broker.post_notice("a", {KFZ: "v1", FIFO: "v2"}, 600)
    assert (other.notices(KFZ), other.notices(Channel("akte"))) == ({"a": "v1"}, {"a": "v2"})
    broker.post_notice("a", {KFZ: "v3"}, 600)
    assert (other.notices(KFZ), other.notices(FIFO)) == ({"a": "v3"}, {})
    broker.post_notice("a", {}, 0)
    broker.post_notice("b", {KFZ: "v1"}, 0.2)
    eventually(lambda: other.notices(KFZ) == {})


def test_readers_of_a_queue_with_its_own_redrive_policy_can_post_notices(open_broker, theirs):
    broker = open_broker()
    channel = Channel("orders", queue=theirs[0], fifo=theirs[0].endswith(".fifo"), on_exhausted="dead")
    broker.declare([channel], update=True)
    broker.post_notice("a", {channel: "v1"}, 600)
    assert open_broker().notices(channel) == {"a": "v1"}


def test_there_are_no_notices_where_we_may_not_tag(broker, open_broker, sqs_server):
    checker = open_broker(create=False)
    checker.post_notice("a", {KFZ: "v1"}, 600)
    assert (checker.notices(KFZ), broker.notices(KFZ)) == (None, {})
    with sqs_server.limited(denied=[("TagQueue", "")]):
        broker.post_notice("a", {KFZ: "v1"}, 600)
        assert broker.notices(KFZ) is None


@pytest.mark.slow
def test_a_crowd_of_notices_hides_no_value_and_leaves_room_for_settings(broker):
    for number in range(40):
        broker.post_notice(f"worker{number}", {FIFO: "v1"}, 600)
    for number in range(30):
        broker.post_notice(f"trying{number}", {FIFO: f"m{number}"}, 600)
    assert set(broker.notices(FIFO).values()) == {"v1", *(f"m{number}" for number in range(30))}
    largest = replace(FIFO, **HISTORY, types=tuple(f"t{number:018}" for number in range(67)))
    broker.declare([largest], update=True)
    assert broker.stored_settings([FIFO]) == {"akte": largest}


@both
def test_the_first_and_the_last_notes_reach_the_next_process(broker, open_broker, channel):
    broker.send(channel, [parcel()])
    texts = [f"refusal {number}: the ledger took no connection" for number in range(8)]
    began = time.time()
    for text in texts:
        process = open_broker()
        consumer = reader(process, channel)
        taken = take(consumer)
        consumer.rest()
        consumer.settle({Requeue(awaited=False, note=text): taken})
    (delivery,) = take(reader(open_broker(), channel))
    seen, times = [each.error for each in delivery.errors], [each.at for each in delivery.errors]
    assert (delivery.attempt, delivery.lost, seen[0], seen[-3:]) == (1, 0, texts[0], texts[-3:])
    assert [began, *times] == sorted([began, *times])


@pytest.mark.slow
def test_notes_in_many_groups_take_no_tag_from_the_counts(broker, open_broker):
    broker.send(FIFO, [parcel(group=str(number)) for number in range(30)])
    consumer = reader(broker, FIFO)
    for outcome in (
        Requeue(note="unavailable: " + "".join(map(chr, range(0x4E00, 0x4F00)))),
        Requeue(error="no"),
    ):
        taken = take(consumer, 30)
        consumer.rest()
        consumer.settle({outcome: taken})
    eventually(lambda: not consumer.poller.running)
    taken = take(reader(open_broker(), FIFO), 30)
    assert sum(delivery.attempt == 2 for delivery in taken) == 25
    assert {failure.error[:12] for delivery in taken for failure in delivery.errors} == {"unavailable:"}


def test_failures_are_cut_short_before_any_is_left_out():
    failures = "".join(as_line(Failure(number, 1, f"{number} " + "x" * 490)) for number in range(5))
    entry = codec.encode(parcel(failures=failures), False, 1400)
    state = wire.read_state(codec.read_headers(entry)[0])
    assert [failure.at for failure in parcel(failures=state.failures).errors] == list(range(5))


@both
def test_a_fetched_batch_is_handed_out_unblamed_while_the_tags_are_throttled(
    broker, boto, url_of, sqs_server, impatient, channel
):
    broker.send(channel, [parcel(group=str(number)) for number in range(5)])
    boto.receive_message(QueueUrl=url_of(channel.name + ".fifo" * channel.fifo), VisibilityTimeout=0)
    with sqs_server.limited(tagging=0):
        consumer = reader(broker, channel)
        taken = take(consumer, 5)
        assert broker.stats([channel])[channel.name].leased == 5
        assert ({delivery.lost for delivery in taken}, consumer.settle({ACK: taken})) == ({0}, [])


@pytest.mark.slow
def test_a_count_that_was_throttled_is_written_later(broker, open_broker, sqs_server, impatient):
    broker.send(FIFO, [parcel()])
    consumer = reader(broker, FIFO)
    taken = take(consumer)
    with sqs_server.limited(tagging=0):
        assert consumer.settle({Requeue(600, "no"): taken}) == []
    other = open_broker()
    eventually(lambda: other.stats([FIFO])["akte"].delayed)


class Novel(Struct, frozen=True):
    pass


@pytest.mark.parametrize("outcome", [Novel(), Forward(("akte",))])
def test_an_outcome_that_sqs_cannot_carry_out_is_an_error_and_settles_nothing(broker, outcome):
    broker.send(KFZ, [parcel()])
    consumer = reader(broker, KFZ)
    taken = take(consumer)
    with pytest.raises(TypeError):
        consumer.settle({outcome: taken})
    assert consumer.settle({ACK: taken}) == []


def test_a_backoff_is_unfinished_work_however_long_a_tagging_call_waits(broker, monkeypatch):
    broker.send(KFZ, [parcel()])
    consumer = reader(broker, KFZ)
    taken = take(consumer)
    consumer.rest()
    real = tags.Tags.read

    def after_the_backoff(*arguments, **options):
        ends = time.time() + 1.05
        eventually(lambda: time.time() > ends)
        return real(*arguments, **options)

    monkeypatch.setattr(tags.Tags, "read", after_the_backoff)
    consumer.settle({Requeue(1.0, "failed"): taken})
    assert broker.unfinished([KFZ])
