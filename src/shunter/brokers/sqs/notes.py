"""What we know about a queue's messages and cannot write on them.

The head of a FIFO group must keep its place, so it cannot be replaced by a copy that counts its
attempts. Its receive count is no help either: that rises for releases, and whenever it comes along
behind another message. So the counts are noted here, and shared with other processes through tags on
the queue. Tags are few, and a note that gets none stays in this process, where it can make a message
run too often but never condemn it. Trouble with the tags holds up no message for long: what could
not be written is written later.
"""

from __future__ import annotations

import base64
import logging
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shunter.brokers import wire
from shunter.brokers.sqs.api import MAX_HOLD, Address, SqsError
from shunter.brokers.sqs.tags import BRIEFLY, MAX_TAGS, TAG_LENGTH, Tags
from shunter.message import Failure

log = logging.getLogger("shunter.sqs")

_NOTE = "shunter-note-"  # And the SQS message id. The value is "RECEIVES ATTEMPT LOST DUE AWAITED".
_REMARKS = "shunter-remarks-"  # And the id. The value is JSON, deflated and in base64.
_BACKOFF = "shunter-backoff-until"
_TAGS_FOR_RETRIES = 25
_TAGS_FOR_CRASHES = 35
_SPARE_TAGS = 5  # They are left for settings that grow, and for writers who count at the same moment.
_IN_MEMORY = 20_000
_MAX_REMARKS = 6
_REST = 3.0  # How long the tags are left alone after a failure, and below after a denial.
_REST_IF_DENIED = 300.0


class Note(Struct, frozen=True):
    receives: int  # The highest receive count that needs no lost lease to explain it.
    attempt: int = 1
    lost: int = 0
    due: float = 0.0
    awaited: bool = True
    remarks: tuple[Failure, ...] = ()  # The first and the latest of the failures that spent no attempt.
    failures: str | None = None  # This and the next do not fit into a tag.
    remaining: tuple[str, ...] | None = None

    def with_remark(self, failure: Failure) -> Note:
        remarks = [*self.remarks, wire.brief(failure)]
        del remarks[1 : -(_MAX_REMARKS - 1)]
        return replace(self, remarks=tuple(remarks))


class Notes:
    def __init__(self, tags: Tags, address: Address) -> None:
        self._tags = tags
        self._address = address
        self._lock = threading.RLock()
        self._notes: dict[str, Note] = {}
        self._tagged: dict[str, Note] = {}
        self._keys: set[str] = set()  # Of all the queue's tags, when they were last read.
        self._unsaved: dict[str, None] = {}  # The ids whose tags are to be written or removed, in order.
        self._own_backoff = self._shared_backoff = self._unsaved_backoff = 0.0
        self._rest_until = 0.0
        self._denied = self._warned = self._closed = False
        self._timer: threading.Timer | None = None

    def get(self, id: str) -> Note | None:
        mine, shared = self._notes.get(id), self._tagged.get(id)
        if mine and shared and shared.receives > mine.receives:
            remarks = shared.remarks or mine.remarks
            return replace(shared, remarks=remarks, failures=mine.failures, remaining=mine.remaining)
        return mine or shared

    def refresh(self) -> bool:
        """Read the tags, and return False if there may be some that cannot be read just now."""
        with self._lock:
            if not self._resting:
                with self._trying():
                    self._read()
                    return True
            return self._denied

    def write(self, notes: Mapping[str, Note]) -> set[str]:
        """Keep these, and return the ids of those that other processes will see."""
        now = time.time()
        with self._lock:
            for id, note in notes.items():
                self._notes.pop(id, None)
                self._notes[id] = note
                if id in self._tagged or note.attempt > 1 or note.lost or note.remarks or note.due > now:
                    self._unsaved[id] = None
            while len(self._notes) > _IN_MEMORY:
                del self._notes[next(iter(self._notes))]
            self._save()
            return {id for id in notes if id in self._tagged and id not in self._unsaved}

    def forget(self, ids: Iterable[str]) -> None:
        with self._lock:
            for id in ids:
                self._notes.pop(id, None)
                if id in self._tagged:
                    self._unsaved[id] = None
            self._save()

    def waiting(self) -> list[Note]:
        """The notes of the messages that are hidden until a retry."""
        with self._lock:
            notes = filter(None, map(self.get, {*self._notes, *self._tagged}))
            return [note for note in notes if note.due > time.time()]

    def back_off(self, until: float, *, share: bool) -> None:
        """SQS counts a backoff and a sender's delay alike, so remember when the last backoff ends."""
        with self._lock:
            self._own_backoff = max(self._own_backoff, until)
            if share:
                self._unsaved_backoff = max(self._unsaved_backoff, until)
                self._save()

    def backing_off(self, delayed: int, counted_at: float) -> bool:
        """Our own backoff needs no count to confirm it: those of SQS lag."""
        return counted_at < self._own_backoff or (delayed > 0 and counted_at < self._shared_backoff)

    def close(self) -> None:
        """Make a last try at what is not written yet."""
        with self._lock:
            self._closed = True
            if self._timer:
                self._timer.cancel()
                self._save_now()

    @property
    def _resting(self) -> bool:
        return time.monotonic() < self._rest_until

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except SqsError as error:
            self._denied = error.denied
            self._rest_until = time.monotonic() + (_REST_IF_DENIED if error.denied else _REST)
            if not self._warned:
                self._warned = True
                log.warning("Other processes may not learn of this one's retries and crashes. %s", error)

    def _read(self) -> None:
        tags = self._tags.read(self._address, BRIEFLY)
        tagged, backoff = {}, 0.0
        for key, value in tags.items():
            with suppress(ValueError):
                if key == _BACKOFF:
                    backoff = float(value)
                elif key.startswith(_NOTE):
                    id, (receives, attempt, lost, due, awaited) = key[len(_NOTE) :], map(int, value.split())
                    remarks = _unpacked(tags.get(_REMARKS + id))
                    tagged[id] = Note(receives, attempt, lost, due, bool(awaited), remarks)
        self._tagged, self._shared_backoff, self._keys = tagged, backoff, set(tags)

    def _save(self) -> None:
        if not (self._unsaved or self._unsaved_backoff > self._shared_backoff):
            return
        if not self._resting:
            with self._trying():
                self._share()
                self._unsaved, self._unsaved_backoff = {}, 0.0
                return
        if self._denied:
            self._unsaved, self._unsaved_backoff = {}, 0.0
        elif self._timer is None and not self._closed:
            self._timer = threading.Timer(_REST, self._save_now)
            self._timer.daemon = True
            self._timer.start()

    def _save_now(self) -> None:
        with self._lock:
            self._timer, self._rest_until = None, 0.0
            self._save()

    def _share(self) -> None:
        if self._unsaved_backoff > self._shared_backoff or any(id in self._notes for id in self._unsaved):
            self._read()
        tagged = self._notes_to_tag()
        changed = [id for id in tagged if id in self._unsaved]
        write = {_NOTE + id: _value(tagged[id]) for id in changed}
        if self._unsaved_backoff > self._shared_backoff:
            write[_BACKOFF] = str(int(self._unsaved_backoff) + 1)
        # Remarks get the tags that are left, and give them up when a note needs one.
        keys = {key for key in self._keys if not key.startswith((_NOTE, _REMARKS))}
        keys |= {_NOTE + id for id in tagged} | write.keys()
        for id in sorted(tagged, key=lambda id: _REMARKS + id not in self._keys):
            if tagged[id].remarks and len(keys) < MAX_TAGS - _SPARE_TAGS:
                keys.add(_REMARKS + id)
                if id in changed:
                    write[_REMARKS + id] = _packed(tagged[id].remarks)
        self._tags.remove(self._address, self._keys - keys, BRIEFLY)
        self._tags.write(self._address, write, BRIEFLY)
        self._tagged, self._keys = tagged, keys
        self._shared_backoff = float(write.get(_BACKOFF, self._shared_backoff))

    def _notes_to_tag(self) -> dict[str, Note]:
        """Return the notes that the tags should hold once the unsaved changes are made."""
        tagged = {
            id: note for id, note in self._tagged.items() if id in self._notes or id not in self._unsaved
        }
        if len(tagged) >= _TAGS_FOR_RETRIES:  # Somebody else may have deleted the messages.
            tagged = {id: note for id, note in tagged.items() if note.due >= time.time() - MAX_HOLD}
        for id in self._unsaved:
            if id in self._notes and (note := self.get(id)):
                room = _TAGS_FOR_CRASHES if note.lost else _TAGS_FOR_RETRIES
                if id in tagged or len(tagged) < room:
                    tagged[id] = note
        return tagged


def _value(note: Note) -> str:
    return f"{note.receives} {note.attempt} {note.lost} {int(note.due)} {int(note.awaited)}"


def _packed(remarks: tuple[Failure, ...]) -> str:
    """Fit them into one tag, by leaving out those in the middle and then by cutting the texts."""
    rows = [(round(each.at, 3), each.attempt, each.error, each.started_in) for each in remarks]
    while len(text := base64.b64encode(zlib.compress(msgspec.json.encode(rows), 9)).decode()) > TAG_LENGTH:
        if len(rows) > 2:
            del rows[1]
        else:
            longest = max(len(error) for _, _, error, _ in rows)
            rows = [(at, attempt, error[: longest * 7 // 8], where) for at, attempt, error, where in rows]
            if not longest:  # Only a long channel name is left to drop.
                rows = [(at, attempt, error, None) for at, attempt, error, _ in rows]
    return text


def _unpacked(text: str | None) -> tuple[Failure, ...]:
    if text:
        with suppress(ValueError, zlib.error, msgspec.MsgspecError):
            packed = zlib.decompress(base64.b64decode(text))
            rows = msgspec.json.decode(packed, type=list[tuple[float, int, str, str | None]])
            return tuple(Failure(*row) for row in rows if 0 <= row[0] <= wire.LAST_TIME)
    return ()
