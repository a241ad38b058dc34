"""Which queues stand for a channel, and the channel's settings, kept in their tags."""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from shunter.brokers.sqs.api import MAX_BYTES, NO_QUEUE, Address, Api, Json, SqsError
from shunter.brokers.sqs.tags import PATIENCE, Label, Tags
from shunter.config.model import Channel
from shunter.errors import Unsupported

NAME = re.compile(
    r"(arn:[\w-]+:sqs:(?P<region>[\w-]+):(?P<owner>\d+):)?(?P<name>[\w-]{1,80}|[\w-]{1,75}\.fifo)", re.ASCII
)
MAX_PREFIX = 40
RETENTION = 14 * 86400
_KEY = "KmsMasterKeyId"
_KMS = (_KEY, "KmsDataKeyReusePeriodSeconds")
_LISTING_KEPT = 600.0  # How long we remember which channel a listed queue stands for.


class Queue(Struct, frozen=True):
    name: str
    address: Address
    fifo: bool
    arn: str = ""
    max_bytes: int = MAX_BYTES
    retention: int = RETENTION
    redrives_to: str | None = None  # The ARN in its own redrive policy.
    max_receives: int | None = None  # After so many, that policy moves a message.
    encryption: tuple[tuple[str, str], ...] = ()  # Its KMS attributes, if it has a key.


class Counts(Struct, frozen=True):
    ready: int = 0
    hidden: int = 0
    delayed: int = 0

    @property
    def total(self) -> int:
        return self.ready + self.hidden + self.delayed


class Queues:
    def __init__(self, api: Api, prefix: str, create: bool) -> None:
        self._api = api
        self._prefix = prefix
        self.create = create
        self.tags = Tags(api)
        self._known: dict[str, Queue] = {}
        self._owners: dict[Address, str | None] = {}
        self._listed: dict[str, str | None] = {}
        self._listed_since = time.monotonic()

    def name(self, channel: Channel) -> str:
        return channel.queue or self._own_name(channel.name, "", channel.fifo)

    def dead_name(self, channel: Channel) -> str:
        if channel.dead_letters:
            plain = channel.dead_letters.removesuffix(".fifo")
            return f"{plain}.fifo" if channel.fifo else channel.dead_letters
        # Where SQS itself moves an adopted queue's failures, they must not go unseen.
        if channel.queue and (queue := self.find(channel.queue)) and queue.redrives_to:
            return queue.redrives_to
        return self._own_name(channel.name, "-dead", channel.fifo)

    def channel_name(self, arn: str) -> str:
        """Return a name under which `describe` finds this queue: its ARN, if no other leads to it."""
        name = arn.rpartition(":")[2]
        if name.startswith(self._prefix) and (self._is_local(arn) or not (self.find(name) or self.find(arn))):
            return name.removeprefix(self._prefix)
        return arn

    def find(self, name: str, *, fresh: bool = False, **limits: float) -> Queue | None:
        if not fresh and (queue := self._known.get(name)):
            return queue
        self._known.pop(name, None)
        if not (parts := NAME.fullmatch(name)):
            return None
        owner = {"QueueOwnerAWSAccountId": parts["owner"]} if parts["owner"] else {}
        region = self._api.elsewhere(parts["region"])
        if not (
            found := self._ask("get_queue_url", region=region, QueueName=parts["name"], **owner, **limits)
        ):
            return None
        address = Address(found["QueueUrl"], region)
        if not (attributes := self._attributes(address, **limits)):
            return None
        queue = _queue(parts["name"], address, attributes)
        if parts["owner"] and queue.arn != name:  # An endpoint of its own may know only one region.
            return None
        self._known[name] = queue
        return queue

    def require(self, channel: Channel) -> Queue:
        if queue := self.find(self.name(channel)):
            return queue
        raise SqsError(f'The SQS queue "{self.name(channel)}" does not exist. Run "shunter apply".', NO_QUEUE)

    def dead(self, channel: Channel) -> Queue | None:
        """The dead-letter queue to read, which may also be given by the name of a channel."""
        if queue := self.find(self.dead_name(channel)):
            return queue
        named = self.describe(channel.name, None) if channel.dead_letters == channel.name else None
        return self.find(named.queue) if named and named.queue else None

    def require_dead(self, channel: Channel, *, fresh: bool = False) -> Queue:
        name = self.dead_name(channel)
        if queue := self.find(name, fresh=fresh):
            return queue
        if not self.create:
            raise SqsError(f'The dead-letter queue "{name}" does not exist. Create it.', NO_QUEUE)
        return self.make(name, Label("dead", channel), self.find(self.name(channel)))

    def encryption_like(self, queue: Queue | None) -> dict[str, str]:
        """Return the attributes that put one of our queues under this one's key."""
        if queue is None or not queue.encryption:
            return {}
        attributes = dict(queue.encryption)
        key = attributes[_KEY]
        # A key serves one region, and an id or an alias means something else in another account.
        in_reach = not queue.address.region if key.startswith("arn:") else self._is_local(queue.arn)
        if not (in_reach or key == "alias/aws/sqs"):
            raise Unsupported(
                f'The KMS key of "{queue.arn}" cannot be used from this region and account, so its dead letters '
                'would lose their encryption. Create an encrypted queue for them, and name it in "dead_letters".'
            )
        return attributes

    def counts(self, name: str) -> Counts | None:
        queue = self.find(name)
        return self.counts_of(queue) if queue else None

    def counts_of(self, queue: Queue) -> Counts | None:
        if not (attributes := self._attributes(queue.address)):
            return None
        kinds = ("", "NotVisible", "Delayed")
        return Counts(*(int(attributes.get(f"ApproximateNumberOfMessages{kind}", 0)) for kind in kinds))

    def owner(self, queue: Queue, timeout: float = PATIENCE) -> str | None:
        """Return the channel that we made this queue for. That never changes, so it is remembered."""
        if queue.address not in self._owners:
            label = self.tags.label(queue.address, timeout)
            self._owners[queue.address] = label.channel.name if label else None
        return self._owners[queue.address]

    def places(self, channel: Channel) -> list[str]:
        """Return the names of the queues that may carry the channel's settings, the likelier kind first."""
        kinds = channel.fifo, not channel.fifo
        names = [self._own_name(channel.name, suffix, fifo) for suffix in ("", "-dead") for fifo in kinds]
        return [*names, self._own_name(channel.name, "-settings", False)]

    def stands_for(self, queue_name: str, label: Label) -> str | None:
        """Return the channel whose settings this queue keeps, unless it belongs under another prefix.

        An adopted queue is not ours to tag, so its channel is written on its side queue.
        """
        channel = label.channel
        counts = label.role == "channel" or channel.queue
        return channel.name if counts and queue_name in self.places(channel) else None

    def is_current(self, queue: Queue, label: Label) -> bool:
        """Return whether a label holds its channel's settings, and is not left over from a deleted queue."""
        return bool(self.stands_for(queue.name, label) or self.find(self.name(label.channel), fresh=True))

    def stored(self, channel: Channel) -> Channel | None:
        for queue in self._existing(self.places(channel)):
            label = self.tags.label(queue.address)
            if label and label.channel.name == channel.name and self.is_current(queue, label):
                return label.channel
        return None

    def side_queue(self, channel: Channel, timeout: float) -> Queue | None:
        """Return the channel's queue that we may tag and that no worker reads, if it has one."""
        queues = self._existing(self.places(channel)[2:], timeout=timeout)
        return next((queue for queue in queues if self.owner(queue, timeout) == channel.name), None)

    def describe(self, name: str, declared: Channel | None) -> Channel | None:
        if declared and declared.queue:
            return declared if self.find(declared.queue, fresh=True) else None
        places = self.places(declared or Channel(name))
        candidates, sides = places[:2], places[2:]
        if name.startswith("arn:") or name.endswith(".fifo"):
            candidates.append(name if name.startswith("arn:") else self._prefix + name)
        for candidate in candidates:
            if queue := self.find(candidate, fresh=True):
                label = self.tags.label(queue.address)
                if label and self.stands_for(queue.name, label) == name:
                    return replace(label.channel, broker=declared.broker) if declared else label.channel
                if declared and declared.fifo == queue.fifo:
                    return declared
                return Channel(name, fifo=queue.fifo, on_exhausted="dead", queue=candidate)
        for queue in self._existing([] if declared else sides):
            if (label := self.tags.label(queue.address)) and self.stands_for(queue.name, label) == name:
                return label.channel
        return None

    def channel_names(self) -> list[str]:
        urls: list[str] = []
        request: Json = {"QueueNamePrefix": self._prefix} if self._prefix else {}
        while True:  # Without MaxResults, SQS stops at 1,000 and does not say so.
            page = self._api.call("list_queues", MaxResults=1000, **request)
            urls += page.get("QueueUrls", ())
            if not (token := page.get("NextToken")):
                break
            request["NextToken"] = token
        if time.monotonic() - self._listed_since > _LISTING_KEPT:
            self._listed, self._listed_since = {}, time.monotonic()
        addresses = list(map(Address, urls))
        # A channel's own queue accounts for the others, whose tags then need not be read.
        first = [each for each in addresses if not each.name.removesuffix(".fifo").endswith("-dead")]
        names = set(filter(None, self._api.each(self._listed_as, first)))
        done = {each.name for each in first} | {each for name in names for each in self.places(Channel(name))}
        rest = [each for each in addresses if each.name not in done]
        return sorted(names.union(filter(None, self._api.each(self._listed_as, rest))))

    def made_for(self, channel: Channel) -> list[Queue]:
        """Return the queues that go with the channel. Those that are somebody else's stay."""
        if channel.queue:
            raise Unsupported(f'Shunter did not create the queue "{channel.queue}", and will not delete it.')
        own = self.name(channel)
        names = dict.fromkeys([own, self.dead_name(channel), self.places(channel)[-1]])
        found = filter(None, (self.find(name, fresh=True) for name in names))
        return [queue for queue in found if queue.name == own or self.owner(queue) == channel.name]

    def delete(self, queues: list[Queue]) -> None:
        for queue in queues:
            self._ask("delete_queue", QueueUrl=queue.address)
            self._known = {name: known for name, known in self._known.copy().items() if known != queue}

    def make(self, name: str, label: Label, like: Queue | None = None) -> Queue:
        """Create a queue, under the KMS key of the queue `like`."""
        attributes = {"MessageRetentionPeriod": str(RETENTION), "MaximumMessageSize": str(MAX_BYTES)}
        attributes |= self.encryption_like(like)
        if name.endswith(".fifo"):
            attributes |= {
                "FifoQueue": "true",
                "DeduplicationScope": "messageGroup",
                "FifoThroughputLimit": "perMessageGroupId",
            }
        reply = self._api.call("create_queue", QueueName=name, Attributes=attributes, tags=label.tags())
        address = Address(reply["QueueUrl"])
        self._owners[address], self._listed[name] = label.channel.name, self.stands_for(name, label)
        queue = self._known[name] = _queue(name, address, attributes | self._attributes(address))
        return queue

    def _is_local(self, arn: str) -> bool:
        """Return whether the queue is in the broker's own region and account."""
        namesake = self.find(arn.rpartition(":")[2])
        return namesake is not None and namesake.arn == arn

    def _existing(self, names: list[str], **limits: float) -> Iterator[Queue]:
        return filter(None, (self.find(name, fresh=False, **limits) for name in names))

    def _listed_as(self, address: Address) -> str | None:
        listed = self._listed
        if address.name not in listed:
            label = self.tags.label(address)
            listed[address.name] = self.stands_for(address.name, label) if label else None
        return listed[address.name]

    def _own_name(self, name: str, suffix: str, fifo: bool) -> str:
        room = 80 - len(self._prefix) - len("-dead.fifo")
        safe = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
        if safe != name or len(name) > room:
            safe = f"{safe[: room - 9]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
        return f"{self._prefix}{safe}{suffix}{'.fifo' * fifo}"

    def _attributes(self, address: Address, **limits: float) -> dict[str, str]:
        reply = self._ask("get_queue_attributes", QueueUrl=address, AttributeNames=["All"], **limits)
        return dict(reply.get("Attributes", {}))

    def _ask(self, action: str, **request: Any) -> Json:
        """The reply, which is empty if there is no such queue."""
        try:
            return self._api.call(action, **request)
        except SqsError as error:
            if error.code == NO_QUEUE:
                return {}
            raise


def _queue(name: str, address: Address, attributes: dict[str, str]) -> Queue:
    policy = json.loads(attributes.get("RedrivePolicy") or "{}")
    return Queue(
        name,
        address,
        name.endswith(".fifo"),
        attributes.get("QueueArn", ""),
        min(int(attributes.get("MaximumMessageSize", MAX_BYTES)), MAX_BYTES),
        int(attributes.get("MessageRetentionPeriod", RETENTION)),
        policy.get("deadLetterTargetArn"),
        int(policy.get("maxReceiveCount", 10)) if policy else None,
        tuple((key, attributes[key]) for key in _KMS if key in attributes and attributes.get(_KEY)),
    )
