"""A queue's tags, which are the only place on SQS for settings, notices and counts of attempts.

A whole account may make 30 tagging calls a second, so each process paces its own and waits out a
refusal. Tags that cannot be read just now raise an error, and never look like no tags.
"""

from __future__ import annotations

import base64
import threading
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shunter.brokers.sqs.api import NO_QUEUE, Address, Api, Json, SqsError
from shunter.config.model import Channel
from shunter.errors import Unsupported

MAX_TAGS = 50
TAG_LENGTH = 256
LABEL_TAGS = 14  # The most that a label takes.
PATIENCE = 20.0
BRIEFLY = 2.0  # The timeout for callers that hold messages meanwhile.

# The value of this tag is "FORMAT ROLE PARTS". The settings are JSON in base64, in PARTS more tags,
# because a tag holds neither quotes nor braces.
_MARK = "shunter"
_CALLS_A_SECOND = 20
_BURST = 10


class Label(Struct, frozen=True):
    """What the tags of a queue that we made say about it."""

    role: str  # "channel", "dead" or "settings"
    channel: Channel

    @classmethod
    def parse(cls, tags: Mapping[str, str]) -> Label | None:
        with suppress(KeyError, ValueError, msgspec.MsgspecError):
            version, role, parts = tags[_MARK].split()
            if version == "1":
                text = "".join(tags[f"{_MARK}-{part}"] for part in range(int(parts)))
                channel = msgspec.json.decode(base64.b64decode(text), type=Channel)
                return cls(role, replace(channel, broker=None))
        return None

    def tags(self) -> dict[str, str]:
        text = base64.b64encode(msgspec.json.encode(replace(self.channel, broker=None))).decode()
        parts = [text[start : start + TAG_LENGTH] for start in range(0, len(text), TAG_LENGTH)]
        if len(parts) >= LABEL_TAGS:
            raise Unsupported(
                f'The settings of "{self.channel.name}" do not fit into tags. List fewer "types".'
            )
        tags = {f"{_MARK}-{number}": part for number, part in enumerate(parts)}
        return {_MARK: f"1 {self.role} {len(parts)}", **tags}


class Tags:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._lock = threading.Lock()
        self._next_call = 0.0

    def read(self, address: Address, timeout: float = PATIENCE) -> dict[str, str]:
        """Return the queue's tags. A queue that is gone has none."""
        try:
            return dict(self._call("list_queue_tags", timeout, QueueUrl=address).get("Tags", {}))
        except SqsError as error:
            if error.code == NO_QUEUE:
                return {}
            raise

    def label(self, address: Address, timeout: float = PATIENCE) -> Label | None:
        """Return the queue's label. One whose owner does not let us read its tags has none."""
        try:
            return Label.parse(self.read(address, timeout))
        except SqsError as error:
            if error.denied:
                return None
            raise

    def write(self, address: Address, tags: Mapping[str, str], timeout: float = PATIENCE) -> None:
        if tags:
            self._call("tag_queue", timeout, QueueUrl=address, Tags=dict(tags))

    def remove(self, address: Address, keys: Collection[str], timeout: float = PATIENCE) -> None:
        if keys:
            self._call("untag_queue", timeout, QueueUrl=address, TagKeys=list(keys))

    def _call(self, action: str, timeout: float, **request: Any) -> Json:
        with self._lock:
            now = time.monotonic()
            self._next_call = max(self._next_call, now - _BURST / _CALLS_A_SECOND) + 1 / _CALLS_A_SECOND
            pause = self._next_call - now
        time.sleep(max(0.0, pause))
        return self._api.call(action, timeout=timeout, patient=True, **request)
