"""What one round is to do. The harness and the processes under test share it."""

import msgspec
from msgspec import Struct

SQL = ("sqlite", "postgres")
SITES = ("sqlite", "postgres", "rabbitmq", "sqs", "postgres-rabbitmq", "postgres_cluster", "rabbitmq_cluster")
WORKERS = ("worker-1", "worker-2")
SENDERS = ("sender-1", "sender-2")
ROLES = (*WORKERS, *SENDERS, "redrive", "neighbour")  # The neighbour is the worker of a second app.
FAR_CHANNELS = ("plain", "ordered")
TRANSACTIONAL = ("pay", "receipts", "ordered")
UNREACHABLE_AT_START = 75  # An exit code.
RECOVERY = 20  # The most seconds, on a `Stopwatch`, from the last fault to the last handler call.
PATIENCE = 120  # Seconds without any progress, after which a round is stuck.


class Plan(Struct, frozen=True):
    site: str  # A broker, or two with a bridge from the first to the second.
    seed: int = 1
    faults: int | None = 0  # They are spread over the messages. None: one of each kind.
    messages: int = 300
    rate: float = 200  # The most messages a second.
    rare: float = 0.04  # The share of each kind of message but the plain one.
    lease: int = 1
    gap: float = 0.3  # The fewest seconds from the start of one fault to the next.
    jump: float = 3  # Seconds by which a clock jumps.
    silent_for_good: float = 0  # The share of hanging connections that nobody ever closes.
    recovery: float = RECOVERY
    only: tuple[str, ...] = ()  # Names of faults. Empty: all that the site can have.
    bug: str | None = None
    until: float | None = None  # When to stop the faults in any case, by the machine's clock.

    @classmethod
    def read(cls, folder):
        return msgspec.json.decode((folder / "plan.json").read_bytes(), type=cls)

    def write(self, folder):
        (folder / "plan.json").write_bytes(msgspec.json.encode(self))

    @property
    def brokers(self):
        return self.site.removesuffix("_cluster").split("-")

    @property
    def is_cluster(self):
        return self.site.endswith("_cluster")

    @property
    def has_store(self):
        """RabbitMQ by itself has none, so that its dead letters are redriven from their queue."""
        return self.brokers != ["rabbitmq"]

    def is_far(self, channel):
        return len(self.brokers) > 1 and channel in FAR_CHANNELS

    def is_in_database(self, channel):
        return self.brokers[0] in SQL and not self.is_far(channel)

    def is_transactional(self, channel):
        return channel in TRANSACTIONAL and self.is_in_database(channel)
