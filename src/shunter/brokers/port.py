"""The contract between Shunter and a broker. `tests/conformance` holds every adapter to it.

Adapters move messages and hold no policy. Each one:

- connects at first use, reconnects by itself, and may be called from any thread;
- raises only our own errors, keeping the driver's as the cause, with no password in them;
- ends every call within a bounded time, whatever the network does;
- gives back each field of a `Parcel` as it was sent.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from msgspec import Struct

from shunter.config.model import Channel
from shunter.errors import BrokerError, SendError, Unsupported
from shunter.message import DeadLetter, Delivery, Parcel
from shunter.outcomes import Dead, Settlement

SEND_TIMEOUT = 30.0
BATCH_BYTES = 4 * 1024 * 1024


class Stats(Struct, frozen=True):
    """A channel's counts. Each message is in one of the first four."""

    ready: int = 0  # With the followers in FIFO groups.
    leased: int = 0
    delayed: int = 0
    dead: int = 0
    oldest_seconds: float | None = None  # How long the oldest ready message has waited.
    blocked_groups: int = 0
    blocked: int = 0  # Those of `ready` that wait behind a dead letter.


class Consumer(ABC):
    """One reader of one channel. `extend` comes from another thread than the other calls."""

    refused: Sequence[DeadLetter] = ()  # The forwarded copies that the last `settle` had to bury.

    @abstractmethod
    def receive(self, limit: int) -> list[Delivery]:
        """Lease up to `limit` ready messages, oldest first, without waiting for any to arrive.

        The batch ends once its bodies pass `BATCH_BYTES`. After a batch smaller than `limit`, the
        consumer calls `on_ready` as soon as another call may find more. An adapter that fetches in
        the background takes `limit` as the demand: it holds no more than that unasked, keeps those
        alive itself, and gives them back if nobody asks for a second.

        On a FIFO channel, a group's next message is not handed out, here or to any other consumer,
        until the one before it has been acknowledged, forwarded or made a dead letter.
        """

    def fetching(self) -> bool:
        """Whether messages that were ready at the last `receive` may still be on their way here."""
        return False

    def overran(self, delivery: Delivery) -> bool:
        """True once, if the broker took this back because it was held for longer than the broker allows."""
        return False

    @abstractmethod
    def settle(self, settlement: Settlement) -> list[Delivery]:
        """Carry out the outcomes, and return the deliveries whose lease turned out to be lost.

        A message leaves its place only once its next place is durable. After a `BrokerError` the
        same call may be made again. `Forward` comes only if the broker `forwards_atomically`.
        """

    @abstractmethod
    def extend(self, deliveries: Sequence[Delivery]) -> None:
        """Start these leases afresh. Those already settled or lost are passed over."""

    @abstractmethod
    def rest(self) -> None:
        """Give back what was fetched and not handed out, uncounted; fetch no more until `receive`."""

    @abstractmethod
    def close(self) -> None:
        """Rest for good. Whatever was handed out and not settled counts as a lost lease."""


class BrokerTransaction(ABC):
    """A handler's own database transaction. It begins at first use."""

    @property
    @abstractmethod
    def connection(self) -> Any:
        """The driver's connection, on which the handler can neither commit nor roll back."""

    @abstractmethod
    def send(self, channel: Channel, parcels: Sequence[Parcel], delay: float) -> None:
        """Send with the commit, or raise the `Refused` of the first message that does not fit."""

    @abstractmethod
    def commit(self, delivery: Delivery) -> bool:
        """Acknowledge and commit as one. If the lease is lost, roll back and return False."""

    @abstractmethod
    def rollback(self) -> None:
        """Undo whatever is not committed and free the connection. Always called last; never raises."""


class LettersOutOfReach(BrokerError):
    """`DeadQueue.take` has no more to give, although the queue holds more or may do so."""


class DeadQueue(ABC):
    """A hold on a broker's native dead-letter queue, which can be read but not searched."""

    created_by_us: bool

    @abstractmethod
    def take(self, limit: int) -> list[DeadLetter]:
        """Hold up to `limit` more dead letters, within `BATCH_BYTES`. None means there are no more."""

    @abstractmethod
    def remove(self, letters: Sequence[DeadLetter]) -> None:
        """Delete these held dead letters for good."""

    @abstractmethod
    def close(self) -> None:
        """Put back those still held."""


class Broker(ABC):
    title: ClassVar[str]  # "SQLite", for use in sentences.
    forwards_atomically: ClassVar[bool] = False
    fixed_settings: ClassVar[frozenset[str]] = frozenset()  # Those that change only with a new queue.
    notice_interval: ClassVar[float] = 3.0  # How often, in seconds, a worker can afford to renew a notice.

    @abstractmethod
    def check(self, channel: Channel) -> None:
        """Raise `Unsupported` for a setting that this broker cannot honour. No I/O."""

    @abstractmethod
    def declare(self, channels: Sequence[Channel], *, update: bool) -> None:
        """Create the channels that are missing and, with `update`, store the settings of the rest.

        Every field but `broker` is stored, and only if the channel `supersedes` what is there.
        """

    @abstractmethod
    def stored_settings(self, channels: Sequence[Channel]) -> dict[str, Channel]:
        """What `declare` last stored for each of these, read afresh. Those with nothing stored are left out.

        A channel is found by its name, even if it states another `fifo` or other queues than are stored.
        """

    @abstractmethod
    def post_notice(self, key: str, values: Mapping[Channel, str], seconds: float) -> None:
        """Show other readers of each channel a short value under `key`, for so many seconds.

        It replaces what this broker object posted under that key, so no values take it down.
        Another's notice ends, at least for these channels, if it is posted again for no seconds.
        """

    @abstractmethod
    def notices(self, channel: Channel) -> dict[str, str] | None:
        """The channel's notices that have not expired, by key. None if we may not keep any there."""

    @abstractmethod
    def describe(self, name: str, declared: Channel | None = None) -> Channel | None:
        """The channel as the broker knows it, or None if it has none. Creates nothing.

        `declared`, from the rules file, supplies its queue's name and what the broker cannot store.
        """

    @abstractmethod
    def channel_names(self) -> list[str]:
        """The channels that this broker can list. Creates nothing."""

    @abstractmethod
    def send(
        self,
        channel: Channel,
        parcels: Sequence[Parcel],
        *,
        delay: float = 0.0,
        timeout: float = SEND_TIMEOUT,
    ) -> dict[int, SendError]:
        """Store the messages in order, and return the error of each that is not durable, by index.

        A message that does not fit gets a `Refused`, and the others go on. On a FIFO channel none
        is sent after one of its group has met a `BrokerError`.
        """

    @abstractmethod
    def bury(self, channel: Channel, parcels: Sequence[Parcel], outcome: Dead) -> None:
        """Durably make dead letters of copies that `channel` refused, even if the channel is gone."""

    @abstractmethod
    def consume(self, channel: Channel, on_ready: Callable[[], None]) -> Consumer:
        """A new reader. `on_ready` is quick, and may be called from any thread, needlessly too."""

    @abstractmethod
    def stats(self, channels: Sequence[Channel]) -> dict[str, Stats]:
        """Counts by name, for those of the channels that exist. Creates nothing."""

    @abstractmethod
    def unfinished(self, channels: Collection[Channel]) -> bool:
        """Whether any message is deliverable, leased, or waiting after a `Requeue` that is `awaited`."""

    @abstractmethod
    def purge(self, channel: Channel) -> int:
        """Erase the waiting messages, not the dead letters, and return how many."""

    @abstractmethod
    def delete(self, channel: Channel) -> None:
        """Erase the channel with its messages and dead letters."""

    @abstractmethod
    def close(self) -> None:
        """Free threads and connections."""

    def depth(self, channel: Channel) -> int:
        """How many messages are ready or leased. Routers ask once for each batch."""
        stats = self.stats([channel]).get(channel.name, Stats())
        return stats.ready + stats.leased

    def consumers(self, channel: Channel) -> int:
        """How many readers, of any program, the broker knows to be attached."""
        return 0

    def sweep(self) -> int:
        """Make dead letters of some expired messages, in any channel, and return how many."""
        return 0

    def browse(self, channel: Channel, *, ready_only: bool = True) -> Iterator[Delivery]:
        """Look at waiting messages in order, a page at a time, changing nothing."""
        raise Unsupported(f"{self.title} cannot show waiting messages without taking them.")

    def dead_queue(self, channel: Channel) -> DeadQueue:
        raise Unsupported(f"{self.title} keeps dead letters in a table, not in a queue.")

    def transaction(self) -> BrokerTransaction:
        raise self._no_transactions()

    def send_within(
        self, connection: object, channel: Channel, parcels: Sequence[Parcel], delay: float
    ) -> None:
        """Send all of them in the caller's open transaction, or raise having sent none."""
        raise self._no_transactions()

    def _no_transactions(self) -> Unsupported:
        return Unsupported(
            f"{self.title} cannot join a database transaction. Use an outbox: send to a channel "
            "on your SQL database, and let a router forward it."
        )
