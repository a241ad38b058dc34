"""Queues that others set up: in another region or account, encrypted, fair, or with a redrive policy."""

import json

import pytest

from shunter import App
from shunter.config.model import Channel
from shunter.errors import ConfigError, Unsupported
from shunter.outcomes import ACK, Requeue
from tests.sqs.support import FAILED, KFZ, dead_letters, parcel, reader, take, take_head

KEY = "arn:aws:kms:eu-central-1:123456789012:key/claims"


def create(client, name, **attributes):
    kind = {"FifoQueue": "true"} if name.endswith(".fifo") else {}
    url = client.create_queue(QueueName=name, Attributes=kind | attributes)["QueueUrl"]
    return url, attribute(client, url, "QueueArn")


def attribute(client, url, name):
    return client.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"].get(name)


def policy(arn, receives):
    return json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": receives})


def bodies(client, url):
    return [each["Body"] for each in client.receive_message(QueueUrl=url).get("Messages", ())]


@pytest.fixture(params=[{"region": "us-east-1"}, {"account": "999999999999"}], ids=["region", "account"])
def far(request, sqs_server):
    return sqs_server.client(**request.param)


def test_an_arn_leads_to_its_own_queue_and_not_to_a_namesake(broker, boto, far, prefix):
    near_url, _ = create(boto, f"{prefix}orders")
    _, arn = create(far, f"{prefix}orders")
    channel = Channel("far", queue=arn)
    broker.declare([channel], update=True)
    assert broker.send(channel, [parcel(b"far")]) == {}
    assert bodies(boto, near_url) == []
    consumer = reader(broker, channel)
    consumer.settle({Requeue(error="no"): take(consumer)})
    (again,) = take(consumer)
    assert (again.body, again.attempt, consumer.settle({ACK: [again]})) == (b"far", 2, [])


@pytest.mark.slow
def test_a_far_dead_letter_goes_back_to_its_source_and_not_to_a_namesake(sqs_url, boto, far, prefix):
    near_url, _ = create(boto, f"{prefix}orders")
    _, dead_arn = create(far, f"{prefix}dlq")
    url, _ = create(far, f"{prefix}orders", RedrivePolicy=policy(dead_arn, 1))
    far.send_message(QueueUrl=url, MessageBody="far")
    for _ in range(2):
        far.receive_message(QueueUrl=url, VisibilityTimeout=0)
    with App(broker=sqs_url) as app:
        assert app.dead_letters(dead_arn).redrive().redriven == 1
    assert (bodies(far, url), bodies(boto, near_url)) == (["far"], [])


def test_a_fifo_queue_of_another_account_is_retried_without_tags(broker, sqs_server, prefix):
    _, arn = create(sqs_server.client(account="999999999999"), f"{prefix}orders.fifo")
    channel = Channel("far", queue=arn, fifo=True, on_exhausted="dead")
    broker.declare([channel], update=True)
    broker.send(channel, [parcel()])
    consumer, before = reader(broker, channel), sqs_server.requests()
    for attempt in 1, 2, 3:
        (delivery,) = take(consumer)
        assert (delivery.attempt, delivery.lost) == (attempt, 0)
        consumer.settle({Requeue(error="no"): [delivery]})
    assert (sqs_server.requests() - before)["ListQueueTags"] == 1


def test_a_queue_that_is_hidden_from_us_names_the_permission(broker, boto, prefix, sqs_server):
    create(boto, f"{prefix}orders")
    with (
        sqs_server.limited(denied=[("GetQueueUrl", "orders")]),
        pytest.raises(ConfigError, match="GetQueueUrl"),
    ):
        broker.declare([Channel("alt", queue=f"{prefix}orders")], update=True)


def test_dead_letters_get_the_key_of_their_channels_queue(broker, boto, prefix, url_of):
    create(boto, f"{prefix}orders", KmsMasterKeyId=KEY)
    channel = Channel("alt", queue=f"{prefix}orders")
    broker.declare([channel], update=True)
    assert attribute(boto, url_of("alt-dead"), "KmsMasterKeyId") == KEY
    boto.delete_queue(QueueUrl=url_of("alt-dead"))
    broker.bury(channel, [parcel()], FAILED)
    assert attribute(boto, url_of("alt-dead"), "KmsMasterKeyId") == KEY


def test_a_key_that_is_set_later_reaches_the_dead_letters_too(broker, boto, url_of):
    boto.set_queue_attributes(QueueUrl=url_of("kfz"), Attributes={"KmsMasterKeyId": KEY})
    broker.declare([KFZ], update=True)
    assert attribute(boto, url_of("kfz-dead"), "KmsMasterKeyId") == KEY


def test_a_key_that_cannot_be_used_from_here_is_refused(broker, far, prefix):
    _, arn = create(far, f"{prefix}orders", KmsMasterKeyId="alias/claims")
    with pytest.raises(Unsupported, match="dead_letters"):
        broker.declare([Channel("far", queue=arn)], update=True)


def test_a_redrive_policy_moves_out_no_follower_that_was_never_tried(broker, boto, prefix, caplog):
    _, dead_arn = create(boto, f"{prefix}dlq.fifo")
    create(boto, f"{prefix}orders.fifo", RedrivePolicy=policy(dead_arn, 2))
    channel = Channel("alt", queue=f"{prefix}orders.fifo", fifo=True, on_exhausted="dead")
    broker.declare([channel], update=True)
    assert "after 2 receives" in caplog.text
    broker.send(channel, [parcel(b"%d" % number, group="a") for number in range(4)])
    consumer = reader(broker, channel)
    for _ in range(2):
        consumer.settle({Requeue(error="no"): [take_head(consumer)]})
    for number in 1, 2, 3:
        follower = take_head(consumer)
        assert follower.body == b"%d" % number
        consumer.settle({ACK: [follower]})
    assert [letter.body for letter in dead_letters(broker, channel)] == [b"0"]


@pytest.mark.slow
def test_a_fair_queues_tenant_is_kept_by_a_send_a_retry_and_a_redrive(sqs_url, boto, url_of):
    def tenant():
        reply = boto.receive_message(QueueUrl=url_of("kfz"), VisibilityTimeout=0, AttributeNames=["All"])
        return [message["Attributes"].get("MessageGroupId") for message in reply["Messages"]]

    with App(broker=sqs_url, channels={"kfz": {}}) as app:
        app.send("kfz", "claim", group="acme")
        assert tenant() == ["acme"]
        for outcome in Requeue(error="no"), FAILED:
            consumer = reader(app.brokers.default, KFZ)
            consumer.settle({outcome: take(consumer)})
            if outcome is FAILED:
                assert app.dead_letters("kfz").redrive().redriven == 1
            assert tenant() == ["acme"]
