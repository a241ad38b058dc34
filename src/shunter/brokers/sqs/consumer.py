"""One reader of one queue: what it has fetched, and whose turn it is in each FIFO group."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from shunter.brokers.port import BATCH_BYTES, Consumer
from shunter.brokers.sqs.api import BATCH_ENTRIES, MAX_HOLD, Api, Json
from shunter.brokers.sqs.leases import Lease, Leases
from shunter.brokers.sqs.notes import Notes
from shunter.brokers.sqs.poller import GLIMPSE, SHORT_WAIT, Poller
from shunter.brokers.sqs.queues import Queue, Queues
from shunter.config.model import Channel
from shunter.errors import BrokerError
from shunter.message import Delivery
from shunter.outcomes import RELEASE, Ack, Dead, Forward, Requeue, Settlement, unknown_outcome

log = logging.getLogger("shunter.sqs")

UNASKED = 1.0  # How long a fetched message waits for `receive`. Each lease is that much longer.
_ON_ITS_WAY = 0.5  # How long a message that we sent may need to reach a poll that is waiting.
_TICK = 0.2


class SqsConsumer(Consumer):
    def __init__(
        self,
        api: Api,
        queues: Queues,
        channel: Channel,
        notes_of: Callable[[Queue], Notes],
        on_ready: Callable[[], None],
    ) -> None:
        self.channel = channel
        self.poller = Poller(self._fetch, on_ready)
        self.closed = False
        self._api = api
        self._queues = queues
        self._notes_of = notes_of
        self._on_ready = on_ready
        self._visibility = math.ceil(channel.lease + UNASKED)
        self._lock = threading.Lock()
        self._changing = threading.RLock()  # A renewal must not overtake a requeue and undo its delay.
        self._ready: deque[Lease] = deque()
        self._leading: set[Lease] = set()  # Handed out, with followers still here.
        self._demand = 0
        self._per_poll = BATCH_ENTRIES
        self._wanted_at = self._handed_at = self._expected_until = 0.0
        self._slow = False  # The caller took long to come back after its last batch.
        self._keeping = False

    def receive(self, limit: int) -> list[Delivery]:
        batch: list[Delivery] = []
        weight = 0
        with self._lock:
            self._demand, self._wanted_at = 0 if self.closed else limit, time.monotonic()
            if self._handed_at:
                self._slow, self._handed_at = self._wanted_at - self._handed_at > UNASKED / 2, 0.0
            if self._slow:
                self.poller.narrow()
            if not self._ready:
                self.poller.raise_error()
            while self._ready and len(batch) < limit and weight < BATCH_BYTES:
                if (lease := self._ready.popleft()).held:
                    batch.append(lease.hand_out())
                    weight += len(lease.delivery.body)
                    if lease.followers:
                        self._leading.add(lease)
            if batch:
                self._handed_at = self._wanted_at
            # To give messages back costs two requests, so none are fetched that may go unasked.
            if self._ready or len(batch) >= self._demand or (batch and self._slow):
                self.poller.stop()
                more = bool(self._ready) or len(batch) < self._demand
            else:
                more = not self.poller.want(limit - len(batch), min(limit, self._per_poll))
        if more:
            self._on_ready()
        return batch

    def expect(self) -> None:
        """This process has just put a message into the queue."""
        self._expected_until = time.monotonic() + _ON_ITS_WAY

    def fetching(self) -> bool:
        return self.poller.fetching or bool(self._ready) or time.monotonic() < self._expected_until

    def settle(self, settlement: Settlement) -> list[Delivery]:
        acks: list[Lease] = []
        returns: list[tuple[Lease, Requeue]] = []
        deaths: list[tuple[Lease, Dead]] = []
        for outcome, group in settlement.items():
            held = [delivery.token for delivery in group if delivery.token.held]
            match outcome:
                case Ack():
                    acks += held
                case Requeue():
                    returns += [(lease, outcome) for lease in held]
                case Dead():
                    deaths += [(lease, outcome) for lease in held]
                case Forward():
                    raise TypeError("SQS cannot forward atomically. Send the copies, and then acknowledge.")
                case _:
                    unknown_outcome(outcome)
        if acks or deaths:
            self._finish(acks, deaths)
        if returns:
            with self._changing:
                self._leases().requeue(returns)
            self.expect()
        return [delivery for group in settlement.values() for delivery in group if not delivery.token.settled]

    def overran(self, delivery: Delivery) -> bool:
        lease: Lease = delivery.token
        if lease.overran or time.monotonic() - lease.received < MAX_HOLD:
            return False
        lease.overran = True
        return True

    def extend(self, deliveries: Sequence[Delivery]) -> None:
        self._extend([delivery.token for delivery in deliveries])

    def rest(self) -> None:
        with self._changing:
            with self._lock:
                self._demand, self._expected_until = 0, 0.0
                self.poller.stop()
                unasked = self._take_ready() + self._take_followers(list(self._leading))
            self._give_back(unasked)

    def close(self) -> None:
        self.closed = True
        self.rest()

    def _leases(self) -> Leases:
        queue = self._queues.require(self.channel)
        return Leases(self._api, self._queues, self.channel, queue, self._notes_of(queue))

    def _finish(self, acks: list[Lease], deaths: list[tuple[Lease, Dead]]) -> None:
        """Trouble with the dead-letter queue does not hold up the acknowledgements."""
        leases = self._leases()
        try:
            leases.copy_to_dead(deaths)
        finally:
            finished = acks + [lease for lease, _ in deaths if lease.copied]
            try:
                leases.remove(finished)
            finally:
                self._promote([lease for lease in finished if lease.settled])

    def _fetch(self, count: int, wait: int) -> list[Json]:
        queue = self._queues.require(self.channel)
        if queue.fifo and queue.max_receives:
            # SQS counts a receive against each follower that comes along, and would move it out untried.
            count = self._per_poll = 1
        seconds = self._visibility if wait == SHORT_WAIT else min(GLIMPSE, self._visibility)
        latest = time.monotonic() + wait + 5  # In case this process is stopped while the reply waits.
        messages = self._api.receive(queue.address, count, wait, seconds, tries=1)
        if messages:
            received = min(time.monotonic(), latest)
            fetched = [Lease(self.channel, message, received, seconds) for message in messages]
            if seconds < self._visibility:
                self._leases().extend(fetched, self._visibility)
            self._hold(self._leases().screen(_heads(fetched) if queue.fifo else fetched))
        return messages

    def _hold(self, heads: list[Lease]) -> None:
        """Keep what is still wanted. Demand may have fallen since the poll began."""
        with self._lock:
            room = max(0, self._demand - len(self._ready))
            if not self._ready:
                self._wanted_at = time.monotonic()
            self._ready += heads[:room]
            self._start_keeping()
        self._give_back(heads[room:])

    def _promote(self, finished: list[Lease]) -> None:
        with self._lock:
            following = self._take_followers(finished)
            if wanted := bool(following and self._demand):
                self._ready += following
                self._wanted_at = time.monotonic()
                self._start_keeping()
        if wanted:
            self._on_ready()
        else:
            self._give_back(following)

    def _take_followers(self, heads: list[Lease]) -> list[Lease]:
        """The next of each group, which now leads the rest."""
        following = []
        for head in heads:
            self._leading.discard(head)
            if head.followers:
                first, *rest = head.followers
                first.followers, head.followers = rest, []
                following.append(first)
        return following

    def _take_ready(self) -> list[Lease]:
        ready, self._ready = self._ready, deque()
        return list(ready)

    def _give_back(self, leases: list[Lease]) -> None:
        if returns := [(lease, RELEASE) for lease in leases if lease.held]:
            try:
                self._leases().requeue(returns)
            except BrokerError as error:
                log.warning("%d messages will return only when their leases end. %s", len(returns), error)

    def _extend(self, leases: list[Lease]) -> None:
        if leases:
            with self._changing:
                self._leases().extend(leases, self._visibility)

    def _start_keeping(self) -> None:
        if self._ready and not self._keeping:
            self._keeping = True
            threading.Thread(target=self._keep, name="shunter-sqs-keep", daemon=True).start()

    def _keep(self) -> None:
        """Renew what waits here, and give back what nobody asks for, for as long as anything waits."""
        while True:
            time.sleep(_TICK)
            with self._changing:
                with self._lock:
                    orphans = [head for head in self._leading if not head.settled and not head.held]
                    self._leading -= {head for head in self._leading if head.settled}
                    unasked = self._take_followers(orphans)
                    if self._ready and time.monotonic() - self._wanted_at > UNASKED:
                        unasked += self._take_ready()
                    heads = [*self._ready, *self._leading]
                    waiting = [*self._ready, *(follower for head in heads for follower in head.followers)]
                    self._keeping = keeping = bool(waiting)
                self._give_back(unasked)
                try:
                    self._extend(
                        [lease for lease in waiting if lease.left < self.channel.lease * 0.75 + _TICK]
                    )
                except BrokerError as error:
                    log.debug("Could not renew waiting messages. %s", error)
            if unasked:
                self._on_ready()
            if not keeping:
                return


def _heads(leases: list[Lease]) -> list[Lease]:
    heads: dict[str | None, Lease] = {}
    for lease in leases:
        if (head := heads.setdefault(lease.group, lease)) is not lease:
            head.followers.append(lease)
    return list(heads.values())
