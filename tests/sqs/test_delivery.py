"""Retries, lost leases and polls, whose counts SQS cannot tell apart by itself."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from shunter.brokers.sqs import codec, poller
from shunter.brokers.sqs.api import SqsError
from shunter.errors import BrokerError, UnknownChannel
from shunter.outcomes import ACK, RELEASE, Requeue
from tests.sqs.support import FAILED, FIFO, KFZ, dead_letters, parcel, reader, take, take_head
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

both = pytest.mark.parametrize("channel", [KFZ, FIFO], ids=["standard", "fifo"])


def crash(consumer, delivery, boto):
    """End a lease as its running out would, without the wait."""
    consumer.close()
    url = consumer._queues.require(consumer.channel).address.url
    boto.change_message_visibility(QueueUrl=url, ReceiptHandle=delivery.token.handle, VisibilityTimeout=0)


@both
def test_releases_count_as_nothing(broker, open_broker, channel):
    broker.send(channel, [parcel()])
    for _ in range(7):
        consumer = reader(open_broker(), channel)
        (delivery,) = take(consumer)
        assert (delivery.attempt, delivery.lost) == (1, 0)
        consumer.settle({RELEASE: [delivery]})


@both
def test_each_crash_counts_once_whichever_process_comes_next(broker, open_broker, boto, channel):
    channel = replace(channel, lease=0.001)
    broker.send(channel, [parcel()])
    for lost in range(4):
        consumer = reader(open_broker(), channel)
        (delivery,) = take(consumer)
        assert (delivery.attempt, delivery.lost) == (1, lost)
        crash(consumer, delivery, boto)


@both
def test_many_looks_by_somebody_else_make_no_suspect(broker, boto, url_of, channel):
    broker.send(channel, [parcel()])
    for _ in range(8):
        boto.receive_message(QueueUrl=url_of(channel.name + ".fifo" * channel.fifo), VisibilityTimeout=0)
    assert take(reader(broker, replace(channel, lease=0.001)))[0].lost == 1


def test_a_follower_is_first_seen_at_attempt_one_after_its_head_failed_three_times(
    broker, open_broker, boto, url_of
):
    broker.send(FIFO, [parcel(b"1", group="a"), parcel(b"2", group="a")])
    for attempt in 1, 2, 3:
        process = open_broker()
        consumer = reader(process, FIFO)
        head = take_head(consumer)
        assert (head.body, head.attempt, head.lost) == (b"1", attempt, 0)
        consumer.rest()
        consumer.settle({FAILED if attempt == 3 else Requeue(error="no"): [head]})
        process.close()
    follower = take_head(reader(open_broker(), FIFO))
    assert (follower.body, follower.attempt, follower.lost) == (b"2", 1, 0)
    assert follower.token.receives > 3
    assert [letter.attempts for letter in dead_letters(broker, FIFO)] == [3]
    assert not any("note" in key for key in boto.list_queue_tags(QueueUrl=url_of("akte.fifo"))["Tags"])


def test_followers_outlive_their_lease_behind_a_slow_head(broker, sqs_server):
    channel = replace(FIFO, lease=1)
    broker.send(channel, [parcel(b"1", group="a"), parcel(b"2", group="a")])
    consumer = reader(broker, channel)
    head = take_head(consumer)
    first_end = head.token.expires
    eventually(lambda: consumer.extend([head]) or time.monotonic() > first_end)
    assert consumer.settle({ACK: [head]}) == []
    follower = take_head(consumer)
    assert (follower.body, follower.token.receives) == (b"2", 1)


def test_more_failing_groups_than_tags_keep_their_counts(broker, boto, url_of):
    broker.send(FIFO, [parcel(group=str(number)) for number in range(60)])
    consumer = reader(broker, FIFO)
    consumer.settle({Requeue(error="no"): take(consumer, 60)})
    assert {(d.attempt, d.lost, len(d.errors)) for d in take(consumer, 60)} == {(2, 0, 1)}
    assert len(boto.list_queue_tags(QueueUrl=url_of("akte.fifo"))["Tags"]) <= 50


def test_more_failing_groups_than_tags_all_end_although_no_process_lives_to_count(broker, open_broker):
    channel, groups = FIFO, [str(number) for number in range(60)]
    broker.send(channel, [parcel(group=group) for group in groups])
    left, rounds = len(groups), 0
    while left:
        rounds += 1
        assert rounds <= 6  # Each 25 need two rounds.
        consumer = reader(open_broker(), channel)
        taken = take(consumer, left)
        consumer.rest()
        assert max(delivery.lost for delivery in taken) <= 1
        spent = [delivery for delivery in taken if delivery.attempt == 2]
        consumer.settle({FAILED: spent, Requeue(error="no"): [d for d in taken if d.attempt == 1]})
        eventually(lambda poller=consumer.poller: not poller.running)
        left -= len(spent)
    assert sorted(letter.group for letter in dead_letters(broker, channel)) == sorted(groups)


@both
@pytest.mark.parametrize("awaited", [True, False])
def test_another_process_knows_whether_a_retry_is_awaited(broker, open_broker, channel, awaited):
    broker.send(channel, [parcel()])
    consumer = reader(broker, channel)
    consumer.settle({Requeue(600, awaited=awaited): take(consumer)})
    other = open_broker()
    assert other.unfinished([channel]) == awaited
    stats = other.stats([channel])[channel.name]
    assert (stats.ready, stats.leased, stats.delayed) == (0, 0, 1)


def test_a_long_delay_goes_in_hops_and_arrives_as_new(broker, monkeypatch, sqs_server):
    monkeypatch.setattr(codec, "MAX_DELAY", 1)
    sent, before = parcel(), sqs_server.requests()
    broker.send(KFZ, [sent], delay=3)
    assert not broker.unfinished([KFZ])
    (delivery,) = take(reader(broker, KFZ))
    assert time.time() >= sent.timestamp + 3
    assert (delivery.id, delivery.attempt, delivery.lost) == (sent.id, 1, 0)
    assert (sqs_server.requests() - before)["SendMessageBatch"] > 1


def test_no_single_delay_is_longer_than_sqs_allows(broker):
    assert broker.send(KFZ, [parcel()], delay=30 * 86400) == {}
    assert broker.stats([KFZ])["kfz"].delayed == 1


def test_a_retry_does_not_restart_the_channels_ttl(broker):
    channel = replace(KFZ, ttl=600)
    broker.send(channel, [parcel()])
    consumer = reader(broker, channel)
    (first,) = take(consumer)
    consumer.settle({Requeue(error="no"): [first]})
    assert take(consumer)[0].expires_at == first.expires_at


@both
@pytest.mark.parametrize("idle_polls", [5, 0], ids=["short", "long"])
def test_a_poll_that_outlives_its_reader_returns_what_it_gets_uncounted(
    broker, open_broker, monkeypatch, channel, idle_polls
):
    monkeypatch.setattr(poller, "IDLE_POLLS", idle_polls)
    gone = reader(broker, channel)
    assert gone.receive(10) == []
    eventually(lambda: not gone.fetching())
    gone.close()
    broker.send(channel, [parcel()])
    eventually(lambda: not gone.poller.running)
    assert broker.stats([channel])[channel.name].ready == 1
    (delivery,) = take(reader(open_broker(), channel))
    assert (delivery.attempt, delivery.lost) == (1, 0)


def test_an_idle_reader_has_one_poll_in_flight_and_soon_the_longest(broker, monkeypatch):
    monkeypatch.setattr(poller, "IDLE_POLLS", 0)
    waits, receive = [], broker._api.receive
    monkeypatch.setattr(broker._api, "receive", lambda *a, **k: waits.append(a[2]) or receive(*a, **k))
    consumer = reader(broker, KFZ)
    eventually(lambda: consumer.receive(1000) or len(waits) > 1)
    assert waits == [1, 20]
    broker.send(KFZ, [parcel()])
    assert take(consumer)[0].token.left > poller.GLIMPSE


def test_a_backlog_is_fetched_with_several_requests_at_once(broker, monkeypatch):
    broker.send(KFZ, [parcel() for _ in range(100)])
    polls, receive = SimpleNamespace(now=[], most=0), broker._api.receive

    def counted(*request, **options):
        polls.now.append(1)
        polls.most = max(polls.most, len(polls.now))
        try:
            return receive(*request, **options)
        finally:
            polls.now.pop()

    monkeypatch.setattr(broker._api, "receive", counted)
    take(reader(broker, KFZ), 100)
    assert polls.most > 1


def test_what_nobody_asks_for_goes_back(broker, sqs_server):
    broker.send(KFZ, [parcel()])
    before = sqs_server.requests()
    assert reader(broker, KFZ).receive(1) == []
    eventually(lambda: (sqs_server.requests() - before)["DeleteMessageBatch"])
    assert broker.stats([KFZ])["kfz"].ready == 1


def test_an_outage_fails_a_send_as_not_sent_and_reading_resumes_afterwards(broker, sqs_server):
    broker.send(KFZ, [parcel(b"before")])
    consumer = reader(broker, KFZ)
    sqs_server.stop()
    try:
        assert not broker.send(KFZ, [parcel()], timeout=0.5)[0].outcome_unknown
        with pytest.raises(BrokerError):
            take(consumer)
    finally:
        sqs_server.start()
    assert take(consumer)[0].body == b"before"


def test_a_send_into_silence_times_out_with_its_outcome_unknown(broker, open_broker, sqs_server, monkeypatch):
    with Proxy(sqs_server.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        sender = open_broker()
        assert sender.send(KFZ, [parcel()]) == {}
        proxy.swallow()
        assert sender.send(KFZ, [parcel()], timeout=1)[0].outcome_unknown


def test_queues_deleted_mid_run_lose_no_message(broker, boto, url_of):
    broker.send(KFZ, [parcel(b"kept")])
    consumer = reader(broker, KFZ)
    deliveries = take(consumer)
    boto.delete_queue(QueueUrl=url_of("kfz-dead"))
    assert consumer.settle({FAILED: deliveries}) == []
    boto.delete_queue(QueueUrl=url_of("kfz"))
    assert isinstance(broker.send(KFZ, [parcel()])[0], UnknownChannel)
    assert [letter.body for letter in dead_letters(broker, KFZ)] == [b"kept"]


def test_nothing_is_fetched_ahead_for_a_reader_that_is_slow_to_come_back(broker):
    broker.send(KFZ, [parcel() for _ in range(100)])
    consumer = reader(broker, KFZ)
    eventually(lambda: consumer.receive(1000))
    consumer._handed_at -= 60
    for _ in range(3):
        eventually(lambda: not consumer.poller.running)
        batch = eventually(lambda: consumer.receive(1000))
        consumer._handed_at -= 60
    assert (len(batch), consumer.poller.running) == (10, False)


def test_concurrent_single_sends_share_a_request_and_each_learns_its_own_fate(broker, monkeypatch):
    broker.send(KFZ, [parcel()])
    (shared,), sizes = broker._shared.values(), []

    def refuse_number_three(action, url, entries, **limits):
        sizes.append(len(entries))
        eventually(lambda: sum(sizes) + len(shared._waiting) == 8)
        return {at: SqsError("refused") for at, entry in enumerate(entries) if entry["MessageBody"] == "3"}

    monkeypatch.setattr(broker._api, "batch", refuse_number_three)
    with ThreadPoolExecutor(8) as threads:
        fates = list(threads.map(lambda number: broker.send(KFZ, [parcel(b"%d" % number)]), range(8)))
    assert len(sizes) <= 2
    assert [number for number, errors in enumerate(fates) if errors] == [3]
