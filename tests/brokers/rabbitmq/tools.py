import time
import warnings
from contextlib import closing

import pika

from shunter.config.model import Channel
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


def vhost_of(url):
    return url.rpartition("/")[2]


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


def dead_letters(broker, channel, count=1):
    eventually(lambda: broker.stats([channel])[channel.name].dead == count)
    with closing(broker.dead_queue(channel)) as queue:
        letters = []
        while batch := queue.take(100):
            letters += batch
        return letters


def ids(messages):
    return [message.id for message in messages]
