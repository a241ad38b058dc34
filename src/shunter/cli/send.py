"""`shunter send`. A file is checked into a spool first, so what is sent is exactly what was checked."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, TYPE_CHECKING, Any

import click

from shunter.cli.common import CHANNEL, DURATION, Invocation, command, header_option, typed_body
from shunter.cli.output import note, progress
from shunter.errors import BrokerError, InvalidMessage, ShunterError, UsageError
from shunter.text import counted

if TYPE_CHECKING:
    from shunter.app import App
    from shunter.cli.messagefile import MessageFile
    from shunter.message import Message

_BATCH_COUNT = 2000
_BATCH_BYTES = 4 * 1024 * 1024


@command(
    """shunter send schadenmeldungen '{"sparte": "kfz"}' --header absender=portal
    shunter send schadenmeldungen --file claims.jsonl"""
)
@click.argument("channel", type=CHANNEL)
@click.argument("body", required=False)
@click.option(
    "-f",
    "--file",
    type=click.Path(),
    metavar="FILE",
    help='JSON Lines, a JSON array, or one document; "-" is standard input.',
)
@click.option("--whole", is_flag=True, help="Send the file as one message, whatever it holds.")
@click.option("--envelopes", is_flag=True, help='Read what "receive --json" and "dead export" write.')
@click.option(
    "--skip",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Leave out the file's first N messages.",
)
@header_option
@click.option("--type", help="The message type.")
@click.option("--group", help="The group within which a FIFO channel keeps order.")
@click.option("--delay", type=DURATION, help="Deliver only after this long.")
@click.option(
    "--ttl", type=DURATION, help="Make it a dead letter if no handler starts on it within this long."
)
@click.option("--id", help="The id of a single message, to send it again after an unknown outcome.")
def send(
    cli: Invocation,
    channel: str,
    body: str | None,
    file: str | None,
    whole: bool,
    envelopes: bool,
    skip: int,
    delay: float | None,
    **labels: Any,
) -> None:
    """Send BODY, or the messages in a file, to CHANNEL.

    A file is checked to its end before anything is sent.
    """
    if body == "-" and file is None:
        body, file = None, "-"
    if (body is None) == (file is None):
        raise UsageError('Give either a BODY or --file. For standard input, write "--file -".')
    if body is not None:
        if whole or envelopes or skip:
            raise UsageError("--whole, --envelopes and --skip go with --file.")
        id = cli.app.send(channel, typed_body(body, "--file"), delay=delay, **labels)
        cli.report({"channel": channel, "sent": 1, "id": id}, id)
    elif file is not None:
        from tempfile import TemporaryFile

        from shunter.cli.messagefile import MessageFile

        with TemporaryFile() as spool:
            upload = _Upload(cli.app, channel, labels, delay, skip, spool)
            with MessageFile(
                file, whole=whole, envelopes=envelopes, max_size=upload.channel.max_size
            ) as source:
                upload.check(source, envelopes=envelopes)
            upload.send()
        cli.report(
            {"channel": channel, "sent": upload.sent},
            f'Sent {counted(upload.sent, "message")} to "{channel}".',
        )


class _Upload:
    def __init__(
        self, app: App, channel: str, labels: dict[str, Any], delay: float | None, skip: int, spool: IO[bytes]
    ) -> None:
        from shunter.parcels import delay_for, new_parcels

        self.channel = app.brokers.sendable(channel)
        self.sent = 0
        self._brokers, self._labels, self._skip, self._spool = app.brokers, labels, skip, spool
        self._delay = delay_for(self.channel, delay)
        self._total = 0
        self._frames: list[int] = []
        new_parcels((), 0, delay=delay, **labels)  # Refuses a bad header or ttl before the file is read.

    def check(self, source: MessageFile, *, envelopes: bool) -> None:
        from msgspec.msgpack import encode

        numbered = source.numbered()
        try:
            with progress("Checking") as advance:
                skipped = sum(1 for _ in islice(numbered, min(self._skip, sys.maxsize)))
                if skipped < self._skip:
                    raise UsageError(f"--skip {self._skip} is past the file's {counted(skipped, 'message')}.")
                for lines, messages in _batches(numbered):
                    self._check_batch(source.name, lines, messages, envelopes=envelopes)
                    rows = [
                        (m.id, m.body, m.type, m.headers, m.group) if envelopes else m.body for m in messages
                    ]
                    self._frames.append(self._spool.write(encode(rows)))
                    self._total += len(rows)
                    advance(len(rows))
            if self._labels["id"] and self._total > 1:
                raise UsageError(f"--id is for one message, and the file has {self._total:,}.")
        except ShunterError as error:
            raise type(error)(f"{error}\nNothing was sent.") from None

    def _check_batch(self, name: str, lines: list[int], messages: list[Message], *, envelopes: bool) -> None:
        from shunter.brokers.admission import misfits
        from shunter.message import Message
        from shunter.parcels import new_parcels

        if envelopes:
            for line, message in zip(lines, messages, strict=True):
                try:
                    new_parcels((message,), 0, **self._labels)
                except InvalidMessage as error:
                    raise InvalidMessage(f"{name}:{line}: {error}") from None
        if self._labels["type"]:
            messages = [Message("", message.body, self._labels["type"]) for message in messages]
        for index, refusal in misfits(self.channel, messages).items():
            raise type(refusal)(f"{name}:{lines[index]}: {refusal}")

    def send(self) -> None:
        from msgspec.msgpack import decode

        from shunter.message import Message
        from shunter.parcels import new_parcels

        broker = self._brokers.of(self.channel)
        arrived_past_the_error = False
        self._spool.seek(0)
        try:
            with progress("Sending", self._total) as advance:
                for size in self._frames:
                    rows = decode(self._spool.read(size))
                    bodies = rows if isinstance(rows[0], bytes) else [Message(*row) for row in rows]
                    parcels = new_parcels(bodies, self._brokers.clock(), **self._labels)
                    with _signals_held():
                        errors = broker.send(self.channel, parcels, delay=self._delay)
                        self.sent += min(errors, default=len(parcels))
                    if errors:
                        arrived_past_the_error = len(errors) < len(parcels) - min(errors)
                        raise errors[min(errors)]
                    advance(len(parcels))
        except BaseException as error:
            note(
                f"{self.sent:,} of {counted(self._total, 'message')} confirmed. "
                f"To send the rest, run the same command with --skip {self._skip + self.sent}"
            )
            if arrived_past_the_error or (isinstance(error, BrokerError) and error.outcome_unknown):
                note("Some of the rest may have arrived as well, and would then come twice.")
            raise


def _batches(numbered: Iterator[tuple[int, Message]]) -> Iterator[tuple[list[int], list[Message]]]:
    while True:
        lines, messages, size = [], [], 0
        for line, message in islice(numbered, _BATCH_COUNT):
            lines.append(line)
            messages.append(message)
            if (size := size + len(message.body)) >= _BATCH_BYTES:
                break
        if not messages:
            return
        yield lines, messages


@contextmanager
def _signals_held() -> Iterator[None]:
    """Let a batch finish before Ctrl-C or SIGTERM takes effect, so that the confirmed count is exact."""
    caught: list[int] = []
    held = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in held}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])
