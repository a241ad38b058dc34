"""The queues behind a channel: their names and arguments, and making and deleting them."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, TypeVar

from msgspec.structs import replace

from shunter.brokers.admission import missing_queue
from shunter.brokers.rabbitmq import catalog
from shunter.brokers.rabbitmq.catalog import Catalog, Listing
from shunter.brokers.rabbitmq.delays import DELAY_PREFIX, Route, Stop
from shunter.brokers.rabbitmq.link import NOT_FOUND, PRECONDITION_FAILED, Declined, Link, Unanswered
from shunter.brokers.rabbitmq.locked import QUORUM, LockedQueue
from shunter.brokers.rabbitmq.publisher import Publisher
from shunter.brokers.rabbitmq.register import FormerRegister, Register
from shunter.config.model import Channel
from shunter.errors import BrokerError, ConfigError, Unsupported

T = TypeVar("T")

OWN_PREFIX = "shunter."
DEAD_EXCHANGE = "shunter.dead"

_TRUST_BINDINGS = 5.0  # For so many seconds. A send notices only the loss of its first wait queue.
_SAFE_HANDOVER = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}


def queue_of(channel: Channel) -> str:
    return channel.queue or channel.name


def dead_queue_of(channel: Channel) -> str:
    return channel.dead_letters or f"{channel.name}-dead"


def head_queues_of(channel: Channel) -> tuple[str, str]:
    """The register for the attempts of a FIFO channel's first message, and the former one."""
    return f"shunter.attempts.{queue_of(channel)}", f"shunter.head.{queue_of(channel)}"


def _arguments(channel: Channel) -> dict[str, Any]:
    # Whatever the broker itself takes out, such as a message with an `expiration`, is a dead letter too.
    handover = {"x-dead-letter-exchange": DEAD_EXCHANGE, "x-dead-letter-routing-key": channel.name}
    arguments = QUORUM | _SAFE_HANDOVER | handover
    if channel.fifo:
        arguments["x-single-active-consumer"] = True
    if channel.max_length is not None:
        arguments["x-max-length"] = channel.max_length - 1  # It refuses only once it is over the limit.
    return arguments


class Topology:
    def __init__(self, link: Link, publisher: Publisher, create: bool) -> None:
        self.create = create
        self.link = link
        self._publisher = publisher
        self.catalog = Catalog(*self.registers(catalog.QUEUE, catalog.FORMER_QUEUE, Listing))
        self._wait_queues: set[str] = set()
        self._bound: dict[tuple[str, str], float] = {}  # When we last saw that a stop leads to the next.

    def locked(self, queue: str) -> LockedQueue:
        return LockedQueue(self.link, self._publisher, queue)

    def registers(self, queue: str, former: str, kind: type[T]) -> tuple[Register[T], Register[T]]:
        return Register(self.locked(queue), kind, self.create), FormerRegister(self.locked(former), kind)

    def count(self, queue: str) -> tuple[int, int] | None:
        """A queue's ready messages and consumers, or None if there is no such queue."""
        try:
            with self.link.borrow() as session:
                return session.count(queue)
        except Declined as error:
            if error.no_such_queue:
                return None
            raise

    def _exists(self, queue: str) -> bool:
        """A classic queue whose node is down exists, and must not keep a worker from its other channels."""
        try:
            self.link.probe(queue)
        except Declined as error:
            if error.code != NOT_FOUND:
                raise
            return not error.no_such_queue
        except Unanswered:
            pass
        return True

    def ready(self, *queues: str) -> int:
        return sum((self.count(queue) or (0, 0))[0] for queue in queues)

    def request(self, method: str, *arguments: Any, **options: Any) -> Any:
        with self.link.borrow() as session:
            return session.request(method, *arguments, **options)

    def declare(self, channels: Sequence[Channel], update: bool) -> None:
        known = self.catalog.read()
        wanted = [replace(channel, broker=None) for channel in channels]
        outcome = _stored(known, wanted, update).channels
        _refuse_clashes(outcome.values())
        if not self.create:
            for channel in channels:
                self._verify(channel)
            return
        exists = {it.name: self._exists(queue_of(outcome[it.name])) for it in wanted}
        for name in exists:  # Before anything is changed.
            self._check_queue(outcome[name], known.channels.get(name), exists[name])
        built = []
        created = False
        try:
            for channel in wanted:
                before = known.channels.get(channel.name)
                if update or not exists[channel.name] or before is None:
                    created |= self._build(outcome[channel.name], before, exists[channel.name])
                    built.append(channel)
        finally:
            if created:
                wait_until_saved()
            if built:
                self.catalog.update(lambda now: _stored(now, built, update))

    def remake_dead_queue(self, channel: Channel) -> None:
        self._make_dead_queue(channel)
        wait_until_saved()

    def _make_dead_queue(self, channel: Channel) -> bool:
        name = dead_queue_of(channel)
        if missing := not self._exists(name):
            self.catalog.update(lambda now: replace(now, dead_queues=now.dead_queues | {name}))
            self._make(name, QUORUM)
        if not channel.queue:
            self.request("exchange_declare", DEAD_EXCHANGE, "direct", durable=True)
            self.request("queue_bind", name, DEAD_EXCHANGE, channel.name)
        return missing

    def make_route(self, channel: Channel, route: Route, *, again: bool = False) -> None:
        if again or not self._wait_queues.issuperset(stop.queue for stop in route.stops):
            self._make_stops(channel, route)
            self._bound.clear()
        try:
            for stop, following in pairwise(route.stops):
                self._bind(stop, following)
        except Declined as error:
            if again or error.code != NOT_FOUND:
                raise
            self.make_route(channel, route, again=True)

    def _make_stops(self, channel: Channel, route: Route) -> None:
        queue = queue_of(channel)
        known = self.catalog.read().wait_queues.get(queue, frozenset())
        # A queue is listed only once it is saved, so one that another process has just made counts as new.
        new = {stop for stop in route.stops if stop.queue not in known or self.count(stop.queue) is None}
        if new and any(name.startswith(DELAY_PREFIX) for name in known):
            # This channel's delays vary, and one wait does for any number of queues.
            new |= {stop for stop in route.neighbours if stop.queue not in known}
        for stop in new.union(route.stops):
            if stop.target is None:
                self.request("exchange_declare", stop.queue, "headers", durable=True)
            if stop in new:
                self._make(stop.queue, QUORUM | _SAFE_HANDOVER | stop.arguments)

        def listed(now: Listing) -> Listing:
            names = now.wait_queues.get(queue, frozenset()) | {stop.queue for stop in new}
            return replace(now, wait_queues=now.wait_queues | {queue: names})

        if new:
            wait_until_saved()
            self._require_leaders(queue, [stop.queue for stop in new if stop.queue not in known])
            self.catalog.update(listed)
            if self.count(queue) is None:  # The channel is being deleted, which is why they were missing.
                raise missing_queue(channel.name)
        self._wait_queues.update(stop.queue for stop in new.union(route.stops))

    def _require_leaders(self, queue: str, unlisted: list[str]) -> None:
        """A broker that was killed while it created a queue can bring it back without a leader, for good.

        A publish to it would never be answered, so it is deleted. That loses nothing: no message enters
        a wait queue before it is listed, and the catalog's lock keeps others from listing it meanwhile.
        """
        leaderless = {name for name in unlisted if not self.link.has_leader(name)}

        def delete(now: Listing) -> Listing:
            leaderless.difference_update(now.wait_queues.get(queue, ()))
            for name in leaderless:
                self.request("queue_delete", name)
            return now

        if leaderless:
            self.catalog.update(delete)
            raise BrokerError(f'A new wait queue of "{queue}" had no leader. The next try makes it anew.')

    def _bind(self, stop: Stop, following: Stop) -> None:
        now, pair = time.monotonic(), (stop.queue, following.queue)
        if now - self._bound.get(pair, -math.inf) > _TRUST_BINDINGS:
            self.request("queue_bind", following.queue, stop.queue, "", {stop.header: following.label})
            self._bound[pair] = now

    def delete(self, channel: Channel) -> None:
        """Queues that are not ours are emptied and left standing.

        The channel's queue and its entry in the catalog go last, so that an interrupted call can be repeated.
        """
        known = self.catalog.read()
        queue, dead = queue_of(channel), dead_queue_of(channel)
        others = [other for other in known.channels.values() if other.name != channel.name]
        shared = dead in map(dead_queue_of, others)
        ours = dict.fromkeys([*known.wait_queues.get(queue, ()), *head_queues_of(channel)], True)
        if not shared:
            ours[dead] = dead in known.dead_queues
        ours[queue] = not channel.queue
        for name, is_ours in ours.items():
            if is_ours and self.create:
                self.request("queue_delete", name)
                if name.startswith(DELAY_PREFIX):
                    self.request("exchange_delete", name)
            elif self.count(name) is not None:
                self.request("queue_purge", name)
        self._wait_queues -= ours.keys()
        self._bound.clear()
        if self.create:
            self.catalog.remove(channel.name, queue, ours)

    def _verify(self, channel: Channel) -> None:
        needed = [queue_of(channel), dead_queue_of(channel)]
        head, former = head_queues_of(channel)
        if channel.fifo and not (self._exists(head) or self._exists(former)):
            needed.append(head)
        if missing := [name for name in needed if not self._exists(name)]:
            names = " or ".join(f'"{name}"' for name in missing)
            raise ConfigError(
                f'RabbitMQ has no queue {names} for the channel "{channel.name}", and "create" is false. '
                "Have it created, or let Shunter do so."
            )
        if channel.fifo or channel.max_length is not None:
            # Only a declaration can tell whether a queue keeps these promises. It exists, so none is made.
            self._declare_as_set(channel, None)

    def _check_queue(self, channel: Channel, before: Channel | None, exists: bool) -> None:
        """Refuse a channel whose queue is not what it needs, and cannot be created."""
        if channel.queue and not exists:
            raise ConfigError(
                f'RabbitMQ has no queue "{channel.queue}" for the channel "{channel.name}" to adopt. '
                'Check its name and the virtual host, or leave out "queue" to have one created.'
            )
        if exists and not channel.queue and channel != before:
            self._declare_as_set(channel, before)

    def _build(self, channel: Channel, before: Channel | None, exists: bool) -> bool:
        """Whether a queue for messages was created, or may just have been by another process."""
        if not channel.queue:
            self._declare_as_set(channel, before)
        created = self._make_dead_queue(channel) or not exists or before is None
        if before and not before.queue and dead_queue_of(before) != dead_queue_of(channel):
            self.request("queue_unbind", dead_queue_of(before), DEAD_EXCHANGE, channel.name)
        if channel.fifo:
            self.locked(head_queues_of(channel)[0]).make()
        return created

    def _declare_as_set(self, channel: Channel, before: Channel | None) -> None:
        name = channel.name
        try:
            self._make(name, _arguments(channel))
        except Declined as error:
            if error.code != PRECONDITION_FAILED:
                raise
            if before is None or before.queue or _arguments(before) == _arguments(channel):
                raise Unsupported(
                    f'The queue "{name}" exists with other arguments than its channel needs. '
                    f'To use it as it is, set "queue: {name}". {error}'
                ) from error
            # AMQP can neither stop a queue's senders nor delete a quorum queue only if it is empty.
            raise Unsupported(
                f'RabbitMQ can change "fifo" or "max_length" of "{name}" only with a new queue, and deleting '
                "the old one would lose whatever reaches it just then. Nothing was changed. Declare a channel "
                f'with another name, switch over to it, and run "shunter move {name} NEW". Or stop all '
                f'its senders, let it drain, stop its workers, run "rabbitmqctl delete_queue {name}" in its '
                'virtual host, and run "shunter apply" again.'
            ) from error

    def _make(self, name: str, arguments: dict[str, Any]) -> None:
        self.request("queue_declare", name, durable=True, arguments=arguments)


def wait_until_saved() -> None:
    """The broker saves its list of quorum queues up to a second after it has created one.

    Killed before that, it comes back with the queue empty, whatever it had confirmed.
    """
    time.sleep(1.2)


def _stored(listing: Listing, channels: Sequence[Channel], update: bool) -> Listing:
    """The listing after `declare`."""
    known = listing.channels
    newer = {
        it.name: it for it in channels if it.name not in known or (update and it.supersedes(known[it.name]))
    }
    return replace(listing, channels=known | newer)


def _refuse_clashes(channels: Collection[Channel]) -> None:
    owners = {dead_queue_of(channel): channel.name for channel in channels}
    for channel in channels:
        if owner := owners.get(queue_of(channel)):
            raise ConfigError(
                f'The queue "{queue_of(channel)}" would hold both the channel "{channel.name}" and the dead '
                f'letters of "{owner}". Rename one, or set "dead_letters".'
            )
