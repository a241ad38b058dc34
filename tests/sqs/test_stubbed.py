"""What SQS does and moto does not, played by botocore's Stubber."""

import time
from types import SimpleNamespace

import pytest
from botocore.stub import ANY, Stubber

from shunter.brokers.sqs import SqsBroker, leases
from shunter.brokers.sqs.api import MAX_BYTES
from shunter.brokers.sqs.leases import Lease
from shunter.brokers.sqs.tags import Label
from shunter.config.model import Channel
from shunter.errors import BrokerError, ConfigError, InvalidMessage, MessageTooLarge, Unsupported
from shunter.outcomes import ACK, Requeue
from tests.sqs.support import FAILED, FIFO, KFZ, parcel, reader

SEND, DELETE, HIDE = "send_message_batch", "delete_message_batch", "change_message_visibility_batch"
ARN = "arn:aws:sqs:eu-central-1:1:"
PLACES = 5  # The queues that may carry a channel's settings.


class Script:
    def __init__(self, client):
        self.broker = SqsBroker("sqs://eu-central-1")
        self.broker._api.client = lambda timeout, region: client
        self.broker._api.each = lambda function, items: list(map(function, items))  # Replies are in order.
        self.stubber = Stubber(client)
        self.reply = self.stubber.add_response
        self.requests = []
        client.meta.events.register("provide-client-params.sqs.*", self._record)

    def _record(self, params, event_name, **_):
        self.requests.append((event_name.rpartition(".")[2], params))

    def queue(self, name, **attributes):
        self.reply("get_queue_url", {"QueueUrl": f"http://127.0.0.1:0/1/{name}"}, {"QueueName": name})
        self.reply("get_queue_attributes", {"Attributes": {"QueueArn": ARN + name, **attributes}})

    def no_queue(self):
        self.stubber.add_client_error("get_queue_url", "AWS.SimpleQueueService.NonExistentQueue")

    def batch(self, action, failed=(), code="InternalError", sender_fault=False):
        failures = [{"Id": str(id), "Code": code, "SenderFault": sender_fault} for id in failed]
        self.reply(action, {"Successful": [], "Failed": failures})

    def batches(self):
        return [params["Entries"] for _, params in self.requests if "Entries" in params]

    def bodies(self):
        return [[entry["MessageBody"] for entry in batch] for batch in self.batches()]


@pytest.fixture
def sqs(sqs_server):
    script = Script(sqs_server.client())
    with script.stubber:
        yield script
        script.stubber.assert_no_pending_responses()
    script.broker.close()


def message(number=0, **system):
    now = str(int(time.time() * 1000))
    system |= {"SentTimestamp": now, "ApproximateFirstReceiveTimestamp": now, "ApproximateReceiveCount": "1"}
    return {"MessageId": f"m{number}", "ReceiptHandle": f"h{number}", "Body": "{}", "Attributes": system}


def leased(count=1, channel=KFZ, age=0, left=10):
    received = time.monotonic() - age
    return [Lease(channel, message(number), received, age + left).hand_out() for number in range(count)]


def numbered(count, **fields):
    return [parcel(str(number).encode(), **fields) for number in range(count)]


def test_size_is_bytes_with_attributes_against_the_queues_own_limit(sqs):
    sqs.queue("kfz", MaximumMessageSize="262144")
    sqs.batch(SEND)
    too_large = [
        parcel("ä".encode() * 140_000),
        parcel(b"x", {"h": "v" * 262_000}),
        parcel(b"\xff" * 200_000),
    ]
    errors = sqs.broker.send(KFZ, [*too_large, parcel(b"fits")])
    assert {index: type(error) for index, error in errors.items()} == dict.fromkeys(range(3), MessageTooLarge)
    assert sqs.bodies() == [["fits"]]


def test_a_send_batch_ends_at_ten_entries_or_a_mebibyte_of_bodies_and_attributes(sqs):
    sqs.queue("kfz")
    for _ in range(4):
        sqs.batch(SEND)
    assert sqs.broker.send(KFZ, numbered(11)) == {}
    assert sqs.broker.send(KFZ, [parcel("ä".encode() * 100_000, {"h": "v" * 200_000})] * 3) == {}
    assert list(map(len, sqs.batches())) == [10, 1, 2, 1]


def test_deletes_and_extensions_go_ten_at_a_time(sqs):
    sqs.queue("kfz")
    for action in [HIDE] * 3 + [DELETE] * 3:
        sqs.batch(action)
    consumer, deliveries = reader(sqs.broker, KFZ), leased(25)
    consumer.extend(deliveries)
    assert consumer.settle({ACK: deliveries}) == []
    assert list(map(len, sqs.batches())) == [10, 10, 5] * 2


def test_an_entry_that_meets_a_server_fault_is_sent_again_alone(sqs):
    sqs.queue("kfz")
    sqs.batch(SEND, failed=[3])
    sqs.batch(SEND)
    assert sqs.broker.send(KFZ, numbered(10)) == {}
    assert sqs.bodies()[1] == ["3"]


def test_an_entry_that_keeps_failing_is_the_only_one_reported(sqs):
    sqs.queue("kfz")
    for _ in range(4):
        sqs.batch(SEND, failed=[3])
    ((index, error),) = sqs.broker.send(KFZ, numbered(10)).items()
    assert (index, isinstance(error, BrokerError), error.outcome_unknown) == (3, True, False)


def test_an_entry_that_sqs_calls_invalid_is_refused_and_not_retried(sqs):
    sqs.queue("kfz")
    sqs.batch(SEND, failed=[1], code="InvalidMessageContents", sender_fault=True)
    assert {i: type(e) for i, e in sqs.broker.send(KFZ, numbered(3)).items()} == {1: InvalidMessage}


def test_no_fifo_message_overtakes_a_refused_one_of_its_group(sqs):
    sqs.queue("akte.fifo")
    sqs.batch(SEND)
    for _ in range(4):
        sqs.batch(SEND, failed=[0])
    sqs.batch(SEND)
    names = ["a1", "b1", "a2", "b2", "a3", "b3"]
    errors = sqs.broker.send(FIFO, [parcel(name.encode(), group=name[0]) for name in names])
    assert list(errors) == [2, 4]
    assert sqs.bodies() == [["a1", "b1"], ["a2", "b2"], ["a2"], ["a2"], ["a2"], ["b3"]]


def test_a_deduplication_id_is_reused_only_to_repeat_one_request(sqs):
    sqs.queue("akte.fifo")
    sqs.stubber.add_client_error(SEND, "InternalError", http_status_code=500)
    sqs.batch(SEND)
    sqs.batch(SEND)
    same = [parcel(group="a")]
    assert sqs.broker.send(FIFO, same) == sqs.broker.send(FIFO, same) == {}
    first, repeat, second = (batch[0]["MessageDeduplicationId"] for batch in sqs.batches())
    assert first == repeat != second


def test_a_server_fault_leaves_the_outcome_unknown_even_if_a_refusal_follows(sqs):
    sqs.queue("kfz")
    sqs.stubber.add_client_error(SEND, "InternalError", http_status_code=500)
    sqs.stubber.add_client_error(SEND, "AccessDenied", http_status_code=403)
    error = sqs.broker.send(KFZ, [parcel()])[0]
    assert error.outcome_unknown
    assert "sqs:SendMessage " in str(error)


def test_throttling_is_waited_out(sqs):
    sqs.queue("kfz")
    sqs.stubber.add_client_error(SEND, "RequestThrottled")
    sqs.batch(SEND)
    assert sqs.broker.send(KFZ, [parcel()]) == {}


def test_a_message_whose_dead_letter_was_refused_is_not_deleted_and_none_is_buried_twice(sqs):
    sqs.queue("kfz")
    sqs.queue("kfz-dead")
    sqs.batch(SEND, failed=[1], code="KmsDisabled", sender_fault=True)
    for action in DELETE, SEND, DELETE:
        sqs.batch(action)
    consumer, settlement = reader(sqs.broker, KFZ), {FAILED: leased(2)}
    with pytest.raises(BrokerError, match="KmsDisabled"):
        consumer.settle(settlement)
    assert consumer.settle(settlement) == []
    _, deleted, buried_later, deleted_later = sqs.batches()
    assert [entry["ReceiptHandle"] for entry in deleted + deleted_later] == ["h0", "h1"]
    assert (len(deleted), len(buried_later)) == (1, 1)


def test_a_delete_that_fails_in_a_successful_reply_is_repeated(sqs):
    sqs.queue("kfz")
    sqs.batch(DELETE, failed=[1])
    sqs.batch(DELETE)
    assert reader(sqs.broker, KFZ).settle({ACK: leased(2)}) == []
    assert [entry["ReceiptHandle"] for entry in sqs.batches()[1]] == ["h1"]


def test_a_message_no_longer_in_flight_has_lost_its_lease(sqs):
    sqs.queue("kfz")
    sqs.batch(HIDE, failed=[0], code="AWS.SimpleQueueService.MessageNotInflight", sender_fault=True)
    consumer, deliveries = reader(sqs.broker, KFZ), leased()
    consumer.extend(deliveries)
    assert consumer.settle({ACK: deliveries}) == deliveries


def test_a_receipt_handle_is_never_used_after_its_lease(sqs):
    sqs.queue("kfz")
    consumer, late = reader(sqs.broker, KFZ), leased(3, age=60, left=-1)
    consumer.extend(late)
    assert consumer.settle({ACK: late[:1], FAILED: late[1:2], Requeue(5): late[2:]}) == late
    assert sqs.batches() == []


def test_an_extension_stops_short_of_twelve_hours_from_the_receive(sqs):
    sqs.queue("kfz")
    sqs.batch(HIDE)
    channel = Channel("kfz", lease=3600)
    reader(sqs.broker, channel).extend(leased(1, channel, age=43_000))
    assert 100 < sqs.batches()[0][0]["VisibilityTimeout"] < 200


def test_a_fifo_retry_beyond_twelve_hours_is_hidden_again_until_it_is_due(sqs, monkeypatch):
    sqs.queue("akte.fifo")
    sqs.reply("list_queue_tags", {})
    sqs.reply("tag_queue", {})
    sqs.batch(HIDE)
    consumer = reader(sqs.broker, FIFO)
    consumer.settle({Requeue(20 * 3600): leased(1, FIFO)})

    later = SimpleNamespace(time=lambda: time.time() + 12 * 3600, monotonic=time.monotonic)
    monkeypatch.setattr(leases, "time", later)
    sqs.reply("list_queue_tags", {})
    sqs.reply("tag_queue", {})
    sqs.batch(HIDE)
    assert consumer._leases().screen([leased(1, FIFO)[0].token]) == []
    assert [round(batch[0]["VisibilityTimeout"] / 3600) for batch in sqs.batches()] == [12, 8]
    assert sqs.batches()[0][0]["VisibilityTimeout"] <= 43_200


def test_without_the_right_to_send_a_retry_waits_in_place(sqs):
    sqs.queue("theirs")
    sqs.stubber.add_client_error(SEND, "AccessDenied", http_status_code=403)
    sqs.stubber.add_client_error("list_queue_tags", "AccessDenied", http_status_code=403)
    sqs.batch(HIDE)
    consumer = reader(sqs.broker, Channel("kfz", queue="theirs"))
    assert consumer.settle({Requeue(7, "no"): leased()}) == []
    assert sqs.batches()[-1] == [{"Id": "0", "ReceiptHandle": "h0", "VisibilityTimeout": 7}]


def test_a_fifo_channel_gets_two_fifo_queues_that_keep_messages_for_fourteen_days(sqs):
    for _ in range(PLACES):
        sqs.no_queue()
    for name in "akte-dead.fifo", "akte.fifo":
        expected = {"QueueName": name, "Attributes": ANY, "tags": ANY}
        sqs.reply("create_queue", {"QueueUrl": f"http://127.0.0.1:0/1/{name}"}, expected)
        sqs.reply("get_queue_attributes", {})
    sqs.broker.declare([FIFO], update=True)
    for _, request in sqs.requests[-4::2]:
        assert request["Attributes"]["MessageRetentionPeriod"] == "1209600"
        assert request["Attributes"]["FifoQueue"] == "true"
        assert "RedrivePolicy" not in request["Attributes"]


def test_a_name_that_was_just_deleted_says_how_long_to_wait(sqs):
    for _ in range(PLACES):
        sqs.no_queue()
    sqs.stubber.add_client_error("create_queue", "AWS.SimpleQueueService.QueueDeletedRecently")
    with pytest.raises(BrokerError, match="60 seconds"):
        sqs.broker.declare([KFZ], update=True)


def test_a_dead_letter_queue_that_takes_less_than_its_channel_is_refused(sqs):
    for _ in range(2):
        sqs.no_queue()
    sqs.queue("kfz-dead", MaximumMessageSize="262144")
    sqs.reply("list_queue_tags", {})
    for _ in range(2):
        sqs.no_queue()
    sqs.queue("theirs", MaximumMessageSize=str(MAX_BYTES))
    with pytest.raises(Unsupported, match="MaximumMessageSize"):
        sqs.broker.declare([Channel("kfz", queue="theirs")], update=True)


def test_listing_asks_for_pages_and_follows_them(sqs):
    sqs.reply("list_queues", {"NextToken": "more"}, {"MaxResults": 1000})
    sqs.reply("list_queues", {}, {"MaxResults": 1000, "NextToken": "more"})
    assert sqs.broker.channel_names() == []


def test_only_an_empty_long_poll_ends_the_dead_letters_and_each_names_its_source(sqs):
    sqs.queue("shared")
    sqs.reply("list_queue_tags", {})
    for number, source in enumerate(["orders", "refunds"]):
        sqs.reply("receive_message", {"Messages": [message(number, DeadLetterQueueSourceArn=ARN + source)]})
        sqs.queue(source)
        sqs.reply("receive_message", {})
    sqs.reply("receive_message", {})
    sqs.reply("get_queue_attributes", {"Attributes": {"ApproximateNumberOfMessagesNotVisible": "2"}})
    queue = sqs.broker.dead_queue(Channel("shared", dead_letters="shared"))
    assert [[letter.channel for letter in queue.take(10)] for _ in range(3)] == [["orders"], ["refunds"], []]
    assert sqs.requests[-2][1]["WaitTimeSeconds"] > 0


def test_a_count_that_still_includes_removed_letters_is_no_sign_of_more(sqs):
    counted = {"Attributes": {"ApproximateNumberOfMessages": "1"}}
    sqs.queue("kfz-dead")
    sqs.reply("list_queue_tags", {})
    sqs.reply("receive_message", {"Messages": [message()]})
    sqs.reply("list_dead_letter_source_queues", {"queueUrls": []})
    sqs.reply("get_queue_attributes", counted)
    sqs.batch(DELETE)
    sqs.reply("receive_message", {})
    sqs.reply("get_queue_attributes", counted)
    queue = sqs.broker.dead_queue(KFZ)
    queue.remove(queue.take(1))
    assert queue.take(1) == []


def test_a_backoff_is_awaited_while_the_counts_of_sqs_still_lag(sqs):
    sqs.queue("theirs")
    sqs.batch(SEND)
    sqs.batch(DELETE)
    sqs.reply("get_queue_attributes", {"Attributes": {"ApproximateNumberOfMessagesDelayed": "0"}})
    channel = Channel("kfz", queue="theirs")
    reader(sqs.broker, channel).settle({Requeue(60, "no"): leased()})
    assert sqs.broker.unfinished([channel])


def test_a_queue_that_is_still_coming_into_being_is_waited_for(sqs):
    for _ in range(PLACES):
        sqs.no_queue()
    for name in "kfz-dead", "kfz":
        sqs.reply("create_queue", {"QueueUrl": f"http://127.0.0.1:0/1/{name}"})
        sqs.reply("get_queue_attributes", {})
    sqs.stubber.add_client_error(SEND, "AWS.SimpleQueueService.NonExistentQueue")
    sqs.batch(SEND)
    sqs.broker.declare([KFZ], update=True)
    assert sqs.broker.send(KFZ, [parcel()]) == {}


def test_a_count_that_lags_does_not_let_a_change_of_fifo_delete_a_message(sqs):
    sqs.no_queue()
    sqs.queue("akte")
    sqs.reply("list_queue_tags", {"Tags": Label("channel", Channel("akte")).tags()})
    for _ in range(3):
        sqs.no_queue()
    sqs.reply("get_queue_attributes", {"Attributes": {"ApproximateNumberOfMessages": "0"}})
    sqs.reply("receive_message", {"Messages": [message()]})
    with pytest.raises(ConfigError, match="cannot change"):
        sqs.broker.declare([FIFO], update=True)
