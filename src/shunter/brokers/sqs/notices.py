"""Short values that a channel's readers show each other, as tags that say when they expire.

They go on the channel's side queue, so they take no room from the notes on the queue that is read.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from shunter.brokers.sqs.api import NO_QUEUE, Address, Api, SqsError
from shunter.brokers.sqs.queues import Queues
from shunter.brokers.sqs.tags import BRIEFLY, LABEL_TAGS, MAX_TAGS
from shunter.config.model import Channel

_NOTICE = "shunter-notice-"  # And the key. The value is "EXPIRES VALUE".
_ROOM = MAX_TAGS - LABEL_TAGS - 4  # A few stay free for posters who count the room at the same moment.
_ENOUGH_ALIKE = 3  # More than one, so that a value is still shown after one of its posters has stopped.
_RECOUNT_AFTER = 60.0
_TIMEOUT = 5.0


class Notices:
    def __init__(self, api: Api, queues: Queues) -> None:
        self._api = api
        self._queues = queues
        self._tags = queues.tags
        self._posted: dict[str, dict[Address, float]] = {}  # By key: where, and when room was last counted.
        self._denied: set[Address] = set()

    def post(self, key: str, values: Mapping[Channel, str], seconds: float) -> None:
        """Trouble with one channel keeps no other from being served, and is raised last."""
        posted, wanted = self._posted.setdefault(key, {}), set()

        def put_up(channel: Channel) -> SqsError | None:
            try:
                if queue := self._queues.side_queue(channel, _TIMEOUT):
                    wanted.add(queue.address)
                    self._put_up(queue.address, key, values[channel], seconds)
            except SqsError as error:
                return error
            return None

        for error in filter(None, self._api.each(put_up, list(values))):
            raise error
        self._api.each(lambda address: self._take_down(address, key), list(posted.keys() - wanted))
        if not posted:
            self._posted.pop(key, None)

    def read(self, channel: Channel) -> dict[str, str] | None:
        queue = self._queues.side_queue(channel, BRIEFLY)
        if queue is None or queue.address in self._denied:
            return None
        try:
            tags = self._tags.read(queue.address, BRIEFLY)
        except SqsError as error:
            if error.denied:
                return None
            raise
        return {tag.removeprefix(_NOTICE): value for tag, value in _live(tags).items()}

    def _put_up(self, address: Address, key: str, value: str, seconds: float) -> None:
        posted, now = self._posted[key], time.monotonic()
        try:
            if now - posted.get(address, -math.inf) > _RECOUNT_AFTER:
                if not self._make_room(address, _NOTICE + key, value):
                    return
                posted[address] = now
            self._tags.write(address, {_NOTICE + key: f"{time.time() + seconds:.3f} {value}"}, _TIMEOUT)
        except SqsError as error:
            if error.denied:
                self._denied.add(address)
            elif error.code != NO_QUEUE:
                raise
            posted.pop(address, None)
        else:
            self._denied.discard(address)

    def _take_down(self, address: Address, key: str) -> None:
        try:
            self._tags.remove(address, [_NOTICE + key], _TIMEOUT)
        except SqsError as error:
            if not (error.denied or error.code == NO_QUEUE):
                raise
        self._posted[key].pop(address, None)

    def _make_room(self, address: Address, tag: str, value: str) -> bool:
        """Clear away what has expired, and return whether the notice is to be written."""
        tags = self._tags.read(address, _TIMEOUT)
        live = _live(tags)
        needless = [each for each in tags if each.startswith(_NOTICE) and each not in live]
        room = _ROOM - len(live) - sum(not each.startswith("shunter") for each in tags)
        alike = Counter(live.values())
        write = tag in live or alike[value] < (1 if room < 1 else _ENOUGH_ALIKE) or room > _ROOM // 2
        if write and tag not in live and room < 1:
            if not (twin := next((each for each in live if alike[live[each]] > 1), None)):
                raise SqsError(f'The SQS queue "{address.name}" has no tag free. Remove some of its tags.')
            needless.append(twin)
        self._tags.remove(address, needless, _TIMEOUT)
        return write


def _live(tags: Mapping[str, str]) -> dict[str, str]:
    """Return the values of the notices that have not expired, by tag."""
    live, now = {}, time.time()
    for tag, text in tags.items():
        expires, _, value = text.partition(" ")
        with suppress(ValueError):
            if tag.startswith(_NOTICE) and float(expires) > now:
                live[tag] = value
    return live
