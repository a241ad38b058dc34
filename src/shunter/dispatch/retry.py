"""What becomes of a message whose handler raised or crashed. No I/O, and nothing here may raise."""

from __future__ import annotations

import math
import os
import random
import sysconfig
import traceback
from contextlib import suppress
from types import TracebackType
from typing import cast

from shunter.config.model import Channel
from shunter.dispatch import notes
from shunter.dispatch.outages import is_outage
from shunter.durations import seconds
from shunter.errors import Reject, Retry, Unavailable, UsageError
from shunter.message import Delivery
from shunter.outcomes import MAX_DETAIL, MAX_ERROR, Dead, Outage, Outcome, Requeue, storable

LONGEST_OUTAGE = 24 * 3600.0
CRASHED = Dead(
    "crashed",
    "it killed its worker",
    "The handler's process died three times while it ran this message and no other: "
    "look for a segmentation fault, a lack of memory or a call to os._exit.",
)

_LONGEST_OUTAGE_WAIT = 256.0
_SHORTEST_RETRY = 0.01
_FRAMES = 100
_STACKS_KEPT = 64
_stacks: dict[object, str] = {}
_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


class Unfit(Exception):
    """The body does not fit the handler's annotation, which no retry can change."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.outcome = Dead("invalid", cause, storable(detail, MAX_DETAIL))


def backoff(channel: Channel, attempt: int, chance: float) -> float:
    """The wait after a failed attempt: between three quarters and all of the doubled delay."""
    return min(channel.backoff * 2.0 ** min(attempt - 1, 64), channel.max_backoff) * (1 - chance / 4)


def after_exception(channel: Channel, delivery: Delivery, error: BaseException) -> Outcome:
    if isinstance(error, Unfit):
        return error.outcome
    if isinstance(error, (Retry, Unavailable)):
        try:
            return _as_asked(channel, delivery, error)
        except UsageError as misuse:
            error = misuse.with_traceback(error.__traceback__)
            error.__suppress_context__ = True
    cause, text = cause_of(error), _text(error)
    line = storable(f"{cause}: {text}", MAX_ERROR)
    if isinstance(error, Reject):
        return Dead("rejected", cause, storable(text, MAX_DETAIL), line)
    if _sits_out_outages(channel, delivery) and _is_outage(error):
        return _after_outage(channel, delivery, error)
    if channel.max_attempts is not None and delivery.attempt >= channel.max_attempts:
        return Dead("failed", cause, _traceback(error) or line, line)
    wait = backoff(channel, delivery.attempt, random.random())
    return Requeue(wait, line, lost=0, awaited=channel.max_attempts is not None)


def _after_outage(channel: Channel, delivery: Delivery, error: BaseException, pause: float = 0.0) -> Outage:
    """The message waits for about an eighth of the time that its outage has lasted, in steps that double."""
    runs = notes.runs_of(delivery)
    lasted = notes.span(runs[-1][1]) if runs and runs[-1][0] == notes.UNAVAILABLE else 0.0
    wait = min(channel.backoff, 1.0) if lasted < 8 else 2.0 ** math.floor(math.log2(lasted / 8))
    cause = cause_of(error)
    return Outage(
        pause or max(min(wait, channel.max_backoff, _LONGEST_OUTAGE_WAIT), _SHORTEST_RETRY),
        lost=0,
        awaited=False,
        note=storable(f"{notes.UNAVAILABLE}: {cause}: {_text(error)}", MAX_ERROR),
        cause=cause,
        declared=isinstance(error, Unavailable),
        pause=pause,
    )


def after_crash(delivery: Delivery, *, alone: bool) -> Outcome:
    """For a call that never ended. If it ran `alone` in a child process that died, the message is to blame."""
    if not alone:
        return Requeue(lost=delivery.lost + 1)
    crashes = sum(len(run) for kind, run in notes.runs_of(delivery) if kind == notes.CRASH)
    return CRASHED if crashes >= 2 else Requeue(lost=0, note=f"{notes.CRASH}: the handler's process died")


def _as_asked(channel: Channel, delivery: Delivery, wish: Retry | Unavailable) -> Requeue:
    after = None if wish.after is None else seconds(wish.after, f"{type(wish).__name__}'s after")
    if isinstance(wish, Unavailable):
        return _after_outage(channel, delivery, wish, after or 0.0)
    wait = max(channel.backoff if after is None else after, _SHORTEST_RETRY)
    return Requeue(wait, lost=0, awaited=False, note=f"{notes.RETRY}: {cause_of(wish)}")


def _sits_out_outages(channel: Channel, delivery: Delivery) -> bool:
    if channel.states("max_attempts") and not channel.brake:
        return False
    outages = (run for kind, run in notes.runs_of(delivery) if kind == notes.UNAVAILABLE)
    return all(notes.span(run) < LONGEST_OUTAGE for run in outages)


def _is_outage(error: BaseException) -> bool:
    with suppress(BaseException):  # An exception's attributes are the user's code.
        return is_outage(error)
    return False


def cause_of(error: BaseException) -> str:
    """The class and the last place in the user's own code. The text stays out: it may be personal."""
    name = type(error).__name__
    steps = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    # A key that the code does not spell came from the message, as in customers[claim["surname"]].
    if _is_field_name(key) and any(key in code.co_consts for code, _ in steps):
        name += f" '{key}'"
    places = [(code.co_filename, line) for code, line in steps]
    own = [place for place in places if not place[0].startswith(_NOT_THE_USERS)]
    foreign = [place for place in places if not place[0].startswith(_NOT_THE_USERS[0])]
    for file, line in (own or foreign)[-1:]:
        name += f" in {os.path.basename(file)}:{line}"
    return storable(name, MAX_ERROR)


def _is_field_name(key: object) -> bool:
    return type(key) is str and len(key) <= 40 and key.replace("_", "").isalpha()


def _text(error: BaseException) -> str:
    with suppress(BaseException):
        return str(error)
    return "(its __str__ raised)"


def _traceback(error: BaseException) -> str:
    with suppress(BaseException):
        if error.__cause__ or error.__context__ or hasattr(error, "exceptions") or not error.__traceback__:
            lines = traceback.format_exception(error, limit=-_FRAMES)
        else:
            lines = [_stack(error.__traceback__), *traceback.format_exception_only(error)]
        return storable("".join(lines), MAX_DETAIL)
    return ""


def _stack(first: TracebackType) -> str:
    """Remembered, since failures come in floods and wording one takes longer than all else that it costs."""
    places, step = [], cast(TracebackType | None, first)
    while step:
        code = step.tb_frame.f_code
        places.append((code.co_filename, code, step.tb_lasti))
        step = step.tb_next
    if (text := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _STACKS_KEPT:
            _stacks.clear()
        frames = traceback.format_tb(first, limit=-_FRAMES)
        text = _stacks[key] = "".join(["Traceback (most recent call last):\n", *frames])
    return text
