import json
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pika

from shunter.config.model import Channel
from shunter.errors import BrokerError
from shunter.message import Parcel
from shunter.outcomes import ACK, Dead
from tests.support.waiting import eventually

FAILED = Dead("failed", "ValueError", "Traceback", error="ValueError")


class BareClient:
    """Another team's service, which knows nothing of Shunter."""

    def __init__(self, url):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            self.connection = pika.BlockingConnection(pika.URLParameters(url))
        self.channel = self.connection.channel()
        self.channel.confirm_delivery()

    def declare(self, queue, **arguments):
        arguments = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
        self.channel.queue_declare(queue, durable=True, arguments=arguments)

    def publish(self, queue, body=b"{}", **properties):
        self.channel.basic_publish("", queue, body, pika.BasicProperties(**properties), mandatory=True)

    def get(self, queue, auto_ack=True):
        def fetch():
            reply = self.channel.basic_get(queue, auto_ack)
            return reply[0] and reply

        return eventually(fetch)

    def count(self, queue):
        return self.channel.queue_declare(queue, passive=True).method.message_count

    def close(self):
        if self.connection.is_open:
            self.connection.close()


def write_former(bare, queue, value):
    """Store a value as release 0.1 does."""
    bare.declare(queue, queue_type="classic", single_active_consumer=True)
    bare.publish(queue, json.dumps(value).encode(), headers={"shunter-revision-1": 7}, delivery_mode=2)


def vhost_of(url):
    return url.rpartition("/")[2]


def queues(server, url):
    return {queue["name"] for queue in server.api.get(f"/queues/{vhost_of(url)}").json()}


def declared(broker, /, name="kfz", **settings):
    if settings.get("fifo"):
        settings["on_exhausted"] = "dead"
    channel = Channel(name, **settings)
    broker.declare([channel], update=True)
    return channel


def parcels(count, body=b"{}", **fields):
    return [Parcel(f"m{number}", body, timestamp=time.time(), **fields) for number in range(count)]


def fill(broker, channel, count, body=b"{}", **fields):
    assert broker.send(channel, parcels(count, body, **fields)) == {}


def reader(broker, channel):
    return broker.consume(channel, lambda: None)


def take(consumer, count=1):
    taken = []

    def complete():
        while len(taken) < count and (batch := consumer.receive(count - len(taken))):
            taken.extend(batch)
        return len(taken) == count

    eventually(complete)
    return taken


def drain(broker, channel, count):
    with closing(reader(broker, channel)) as consumer:
        taken = []
        while len(taken) < count:
            batch = take(consumer, 1 if channel.fifo else count)
            assert consumer.settle({ACK: batch}) == []
            taken += batch
        return taken


def try_to_receive(consumer, limit=100):
    with suppress(BrokerError):
        return consumer.receive(limit)
    return []


def move_through(broker, channel, disturb):
    """Send and receive 2,000 messages while `disturb` is called twice. The ids that were received."""
    seen = set()

    def send(prefix):
        for start in range(0, 1000, 50):
            batch = [Parcel(f"{prefix}{number}", b"{}") for number in range(start, start + 50)]

            def sent(batch=batch):
                batch[:] = [batch[index] for index in sorted(broker.send(channel, batch))]
                return not batch

            eventually(sent)

    consumer = reader(broker, channel)
    with ThreadPoolExecutor(2) as pool:
        sending = pool.map(send, "ab")
        for goal in (200, 900, 2000):
            while len(seen) < goal:
                batch = eventually(lambda: try_to_receive(consumer))
                seen.update(ids(batch))
                consumer.settle({ACK: batch})
            if goal < 2000:
                disturb()
        list(sending)
    return seen


def dead_letters(broker, channel, count=1):
    eventually(lambda: broker.stats([channel])[channel.name].dead == count)
    with closing(broker.dead_queue(channel)) as queue:
        letters = []
        while batch := queue.take(100):
            letters += batch
        return letters


def ids(messages):
    return [message.id for message in messages]
