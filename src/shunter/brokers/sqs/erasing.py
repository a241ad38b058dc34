"""Erasing messages and queues without touching a message that is sent meanwhile.

For a minute after PurgeQueue or DeleteQueue, SQS may confirm a send and then erase it. So we never
call the first, and call the second only on a queue that has refused senders for longer than that.
"""

from __future__ import annotations

import json
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from email.utils import parsedate_to_datetime

from shunter.brokers.sqs import codec
from shunter.brokers.sqs.api import BATCH_ENTRIES, NO_QUEUE, WAITS, Api, Json, SqsError
from shunter.brokers.sqs.notes import Notes
from shunter.brokers.sqs.queues import Counts, Queue, Queues
from shunter.config.model import Channel
from shunter.errors import Unsupported
from shunter.text import counted

log = logging.getLogger("shunter.sqs")

SETTLING = 120.0  # A new policy may need a minute to take effect, and the counts another to catch up.
_CLOSED_FOR = 300.0  # The policy then lapses by itself, in case we are killed.
_STATEMENT = "ShunterIsReplacingThisQueue"
_HOLD = 120
_POLLS_OF_NEWS = 3  # So many replies in a row with only newer messages end a purge.


def purge(api: Api, queues: Queues, channel: Channel, notes: Notes) -> int:
    """Receive and delete what was sent before now. Newer messages are hidden meanwhile, and put back."""
    queue, started = queues.require(channel), time.time()
    counts = queues.counts(queues.name(channel)) or Counts()
    _refuse_unreachable(channel, counts, notes)
    began = _on_the_clock_of_sqs(api, queue, started)
    newer: dict[str, str] = {}  # Receipt handles by id.
    erased = empty = news = 0
    try:
        while True:
            messages = api.receive(queue.address, BATCH_ENTRIES, WAITS[empty], _HOLD)
            old = [message for message in messages if codec.sent_at(message) + 0.001 <= began]
            newer |= {each["MessageId"]: each["ReceiptHandle"] for each in messages if each not in old}
            for error in api.delete(queue.address, [message["ReceiptHandle"] for message in old]).values():
                raise error
            notes.forget(message["MessageId"] for message in old)
            erased += len(old)
            empty, news = 0 if messages else empty + 1, 0 if old else news + 1
            if (owed := counts.ready - erased - len(newer)) <= 0 and (empty or news >= _POLLS_OF_NEWS):
                return erased
            if empty and not (queues.counts(queues.name(channel)) or Counts()).ready:
                return erased  # Workers took the rest.
            if empty == len(WAITS):
                raise SqsError(
                    f'Erased {counted(erased, "message")}, but SQS counts about {owed:,} more in "{channel.name}" '
                    "and does not hand them over. Its counts can lag by a minute. Purge again."
                )
    finally:
        api.hide(queue.address, [(handle, 0) for handle in newer.values()])


def _refuse_unreachable(channel: Channel, counts: Counts, notes: Notes) -> None:
    if counts.delayed:
        why = f"{counts.delayed:,} of its messages wait out a delay or a backoff"
        cure = "Stop or pause its workers, and purge again when those are ready, in 15 minutes at most."
    elif channel.fifo and counts.hidden and (counts.ready or not notes.refresh() or notes.waiting()):
        why = "some of its groups are held by a worker or wait for a retry"
        cure = "Stop or pause its workers, and purge again when no message is leased or delayed."
    else:
        return
    raise Unsupported(
        f'Nothing was erased in "{channel.name}", because {why}, and SQS cannot erase those without erasing '
        f'new messages too. {cure} Or stop every sender, and use "aws sqs purge-queue".'
    )


def _on_the_clock_of_sqs(api: Api, queue: Queue, moment: float) -> float:
    """Return our `moment`, or a time surely before it on the clock of SQS if that one disagrees.

    A reply tells the time in whole seconds, so we ask until the second changes.
    """
    least, most, first = -math.inf, math.inf, None
    for _ in range(25):
        asked, date = time.time(), _date(_policy_reply(api, queue))
        least, most = max(least, date - time.time()), min(most, date + 1 - asked)
        if date != (first := first or date):
            break
        time.sleep(0.05)
    return moment if least <= 0 <= most else moment + least


@contextmanager
def closed_to_senders(api: Api, queues: Sequence[Queue]) -> Iterator[float]:
    """Have SQS refuse every send, and wait until it surely does and its counts are true.

    It yields the time on the monotonic clock up to which the queues can safely be deleted.
    """
    deadline = time.monotonic() + _CLOSED_FOR - 60
    with ExitStack() as stack:
        for queue in queues:
            reply = _policy_reply(api, queue)
            policy = json.loads(reply.get("Attributes", {}).get("Policy") or '{"Version": "2012-10-17"}')
            stated = policy.get("Statement", [])
            theirs = [
                each
                for each in (stated if isinstance(stated, list) else [stated])
                if each.get("Sid") != _STATEMENT
            ]
            _set_policy(api, queue, policy, [*theirs, _denial(queue, _date(reply) + _CLOSED_FOR)])
            stack.callback(_set_policy, api, queue, policy, theirs)
        log.warning('"%s" is closed to senders, and is replaced in %g seconds.', queues[0].name, SETTLING)
        time.sleep(SETTLING)
        yield deadline
        stack.pop_all()  # A queue that is being deleted must go on refusing.


def _denial(queue: Queue, until: float) -> Json:
    end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(until))
    return {
        "Sid": _STATEMENT,
        "Effect": "Deny",
        "Principal": "*",
        "Action": "sqs:SendMessage",
        "Resource": queue.arn,
        "Condition": {"DateLessThan": {"aws:CurrentTime": end}},
    }


def _set_policy(api: Api, queue: Queue, policy: Json, statements: list[Json]) -> None:
    text = json.dumps({**policy, "Statement": statements}) if statements else ""
    try:
        api.call("set_queue_attributes", QueueUrl=queue.address, Attributes={"Policy": text})
    except SqsError as error:
        if error.code != NO_QUEUE:
            raise


def _policy_reply(api: Api, queue: Queue) -> Json:
    return api.call("get_queue_attributes", QueueUrl=queue.address, AttributeNames=["Policy"])


def _date(reply: Json) -> float:
    return parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"]).timestamp()
