"""Calls to SQS: each within a deadline, in batches that it takes, and failing with our own errors."""

from __future__ import annotations

import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config

from shunter.errors import BrokerError, ConfigError

BATCH_ENTRIES = 10
MAX_BYTES = 1024 * 1024  # Of one message, and of one batch.
MAX_DELAY = 900
MAX_HOLD = 12 * 3600 - 60  # From the receive, however often it is extended; less a margin for the way there.
MAX_WAIT = 20
WAITS = (1, 1, 2, 3)  # A poll can be empty although messages wait, so we ask again, and wait longer.
PARALLEL = 8
TIMEOUT = 10.0
TRIES = 4
UNTIL_THE_DEADLINE = -1  # As a number of tries.
NO_QUEUE = "QueueDoesNotExist"

_COMING_INTO_BEING = 1.5  # SQS may deny for a second that a new queue exists.
_SOCKET_TIMEOUTS = (0.5, 2, 5, 10, MAX_WAIT + 5)
_THROTTLED = {"RequestThrottled", "ThrottlingException", "KmsThrottled", "KMS.ThrottlingException"}
_UNSENT = (
    exceptions.EndpointConnectionError,
    exceptions.ConnectTimeoutError,
    exceptions.ProxyConnectionError,
)

Json: TypeAlias = dict[str, Any]
T = TypeVar("T")
R = TypeVar("R")


class Address(NamedTuple):
    """Where a queue is. A request goes to its client's region, whatever region the URL names."""

    url: str
    region: str | None = None  # It is None in the broker's own region.

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class SqsError(BrokerError):
    def __init__(self, problem: str, code: str = "", *, passing: bool = False, unknown: bool = False) -> None:
        super().__init__(problem, outcome_unknown=unknown)
        self.code = NO_QUEUE if code.endswith("NonExistentQueue") else code
        self.passing = passing

    @property
    def denied(self) -> bool:
        return self.code.startswith("AccessDenied")


class EntryError(SqsError):
    """One entry of a batch failed, in a request that did not."""


class Api:
    def __init__(self, region: str | None) -> None:
        self._region = region
        self._lock = threading.Lock()
        self._pid = 0
        self._clients: dict[tuple[float, str | None], Any] = {}
        self._pool: ThreadPoolExecutor | None = None
        self._created: dict[str, float] = {}

    def call(
        self,
        action: str,
        *,
        timeout: float = TIMEOUT,
        tries: int = TRIES,
        patient: bool = False,
        region: str | None = None,
        **request: Any,
    ) -> Json:
        """Make a request, and repeat it after a passing fault. botocore's own retries know no deadline.

        If the caller is `patient`, throttling uses up no try. A `QueueUrl` is given as an `Address`.
        """
        if "QueueUrl" in request:
            request["QueueUrl"], region = request["QueueUrl"]
        deadline = time.monotonic() + timeout
        unknown, longest_pause = False, 0.4
        while True:
            try:
                reply: Json = getattr(self.client(timeout, region), action)(**request)
                if action == "create_queue":
                    self._created[_queue_of(request)] = time.monotonic()
                elif action == "delete_queue":
                    self._created.pop(_queue_of(request), None)
                return reply
            except (exceptions.BotoCoreError, exceptions.ClientError) as cause:
                error = _translated(action, request, cause)
                unknown = error.outcome_unknown = unknown or error.outcome_unknown
                age = time.monotonic() - self._created.get(_queue_of(request), -math.inf)
                too_new = error.code == NO_QUEUE and age < _COMING_INTO_BEING
                waited_out = patient and error.code in _THROTTLED
                tries -= not (too_new or waited_out)
                pause = random.uniform(0.1, longest_pause)
                longest_pause = min(longest_pause * 2, 1.5) if waited_out else longest_pause
                timeout = deadline - time.monotonic() - pause
                if not (error.passing or too_new) or tries == 0 or timeout <= 0:
                    raise error from cause
            time.sleep(pause)

    def batch(
        self, action: str, address: Address, entries: Sequence[Json], **limits: Any
    ) -> dict[int, SqsError]:
        """Run a batch action on any number of entries, and return the error of each that failed."""
        errors: dict[int, SqsError] = {}
        outage: list[SqsError] = []

        def run(indexes: list[int]) -> None:
            if outage:  # Do not wait out one deadline after another.
                errors.update(
                    dict.fromkeys(
                        indexes, SqsError(str(outage[0]), outage[0].code, passing=outage[0].passing)
                    )
                )
                return
            for left in reversed(range(TRIES)):
                numbered = [{"Id": str(index), **entries[index]} for index in indexes]
                try:
                    reply = self.call(action, QueueUrl=address, Entries=numbered, **limits)
                except SqsError as error:
                    errors.update(dict.fromkeys(indexes, error))
                    outage.append(error)
                    return
                failed = {int(entry["Id"]): _entry_error(address, entry) for entry in reply.get("Failed", ())}
                indexes = [index for index, error in failed.items() if error.passing and left]
                errors.update({index: error for index, error in failed.items() if index not in indexes})
                if not indexes:
                    return
                time.sleep(random.uniform(0.02, 0.1))

        self.each(run, list(_batches(entries)))
        return errors

    def receive(
        self, address: Address, count: int, wait: int, visibility: int, tries: int = TRIES
    ) -> list[Json]:
        reply = self.call(
            "receive_message",
            timeout=max(TIMEOUT, wait + 5),
            tries=tries,
            QueueUrl=address,
            MaxNumberOfMessages=min(count, BATCH_ENTRIES),
            WaitTimeSeconds=wait,
            VisibilityTimeout=visibility,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["All"],
        )
        return list(reply.get("Messages", ()))

    def delete(self, address: Address, handles: Sequence[str]) -> dict[int, SqsError]:
        return self.batch("delete_message_batch", address, [{"ReceiptHandle": handle} for handle in handles])

    def hide(self, address: Address, seconds: Sequence[tuple[str, int]]) -> dict[int, SqsError]:
        entries = [{"ReceiptHandle": handle, "VisibilityTimeout": count} for handle, count in seconds]
        return self.batch("change_message_visibility_batch", address, entries)

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`map`, with several requests in flight."""
        if len(items) <= 1:
            return [function(item) for item in items]
        with self._lock:
            self._leave_parent()
            pool = self._pool = self._pool or ThreadPoolExecutor(2 * PARALLEL, "shunter-sqs")
        try:
            results = pool.map(function, items)
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            results = map(function, items)
        return list(results)

    def client(self, timeout: float, region: str | None = None) -> Any:
        """A client that gives up within `timeout`. botocore fixes that per client, so there are a few."""
        seconds = max((step for step in _SOCKET_TIMEOUTS if step <= timeout), default=_SOCKET_TIMEOUTS[0])
        with self._lock:
            self._leave_parent()
            if not self._clients:
                self._session = boto3.Session(region_name=self._region)
            if (seconds, region) not in self._clients:
                config = Config(
                    connect_timeout=min(seconds, 5),
                    read_timeout=seconds,
                    retries={"mode": "standard", "total_max_attempts": 1},
                    max_pool_connections=16 * PARALLEL,
                    parameter_validation=False,
                )
                try:
                    self._clients[seconds, region] = self._session.client("sqs", region, config=config)
                except ValueError as cause:
                    raise ConfigError(
                        "boto3 refuses the region or the endpoint. AWS_ENDPOINT_URL must be a whole URL."
                    ) from cause
            return self._clients[seconds, region]

    def elsewhere(self, region: str | None) -> str | None:
        """Return the region, unless it is the broker's own."""
        return region if region and region != (self._region or self._default_region) else None

    @cached_property
    def _default_region(self) -> str | None:
        return boto3.Session().region_name

    def close(self) -> None:
        with self._lock:
            self._leave_parent()
            clients, pool, self._pool = list(self._clients.values()), self._pool, None
        if pool:
            pool.shutdown(wait=False)
        for client in clients:  # They can reconnect, as a poll that is still in flight may need.
            client.close()

    def _leave_parent(self) -> None:
        """After a fork, the sockets are the parent's and the threads are gone."""
        if self._pid != os.getpid():
            self._pid, self._clients, self._pool = os.getpid(), {}, None


def size(entry: Json) -> int:
    """The bytes that SQS counts: the body, and each attribute's name, type and value."""
    total = len(entry.get("MessageBody", "").encode())
    for name, attribute in entry.get("MessageAttributes", {}).items():
        value = attribute.get("BinaryValue") or attribute["StringValue"].encode()
        total += len(name) + len(attribute["DataType"].encode()) + len(value)
    return total


def _batches(entries: Sequence[Json]) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for index, weight in enumerate(map(size, entries)):
        if batch and (len(batch) == BATCH_ENTRIES or total + weight > MAX_BYTES):
            yield batch
            batch, total = [], 0
        batch.append(index)
        total += weight
    if batch:
        yield batch


def _entry_error(address: Address, entry: Json) -> SqsError:
    code = entry["Code"]
    problem = f'SQS refused an entry for "{address.name}": {code}. {entry.get("Message", "")}'
    return EntryError(problem.strip(), code, passing=not entry["SenderFault"] or code in _THROTTLED)


def _queue_of(request: Json) -> str:
    return str(request.get("QueueName") or request.get("QueueUrl", "").rpartition("/")[2])


def _translated(action: str, request: Json, cause: Exception) -> SqsError:
    queue = _queue_of(request)
    problem = f'SQS queue "{queue}": {cause}' if queue else f"SQS: {cause}"
    if isinstance(cause, exceptions.ClientError):
        code = cause.response.get("Error", {}).get("Code", "")
        broken = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
        if code.startswith("AccessDenied"):
            permission = action.removesuffix("_batch").title().replace("_", "")
            problem += f" Allow sqs:{permission} in the IAM policy."
            if action == "create_queue":
                problem += (
                    " If the queue exists, allow sqs:GetQueueUrl instead: without it, SQS says it does not."
                )
        elif code.endswith("QueueDeletedRecently"):
            problem += " A deleted queue's name can be used again after 60 seconds."
        throttled = code in _THROTTLED
        if throttled and "tag" in action:
            problem += " An account may make 30 tagging calls a second. Try again, or ask AWS to raise that."
        return SqsError(problem, code, passing=broken or throttled, unknown=broken and not throttled)
    if isinstance(cause, exceptions.NoCredentialsError):
        return SqsError(f"{problem}. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    if isinstance(cause, exceptions.NoRegionError):
        return SqsError(f"{problem} Write it into the URL, as in sqs://eu-central-1.")
    network = isinstance(cause, exceptions.ConnectionError | exceptions.HTTPClientError)
    return SqsError(problem, passing=network, unknown=network and not isinstance(cause, _UNSENT))
