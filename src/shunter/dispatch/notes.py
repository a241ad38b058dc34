"""The lines of a message's failures that spend no attempt. They are how one worker tells the next what happened.

A note is "KIND: details". Of a run of notes of one kind, the first and the latest are kept.
"""

from __future__ import annotations

from itertools import groupby

from shunter.message import Failure, Parcel
from shunter.outcomes import RETRY_NOTE, kind_of

NO_ATTEMPT = "no attempt spent"
UNAVAILABLE = f"unavailable, {NO_ATTEMPT}"
RETRY = RETRY_NOTE
CRASH = f"crash, {NO_ATTEMPT}"
_DEATH = "dead in "  # A redrive adds such a line.


def declined_by(version: str) -> str:
    return f"left for another version by {version}"


def runs_of(message: Parcel) -> list[tuple[str, list[Failure]]]:
    """The failures since the message was last redriven, grouped into runs by their kind."""
    failures = message.errors if message.failures else []
    start = max((at + 1 for at, each in enumerate(failures) if each.error.startswith(_DEATH)), default=0)
    return [(kind, list(run)) for kind, run in groupby(failures[start:], lambda each: kind_of(each.error))]


def span(run: list[Failure]) -> float:
    return run[-1].at - run[0].at


def put_off_for(message: Parcel) -> float:
    """For how long, up to its latest try, handlers have done nothing with the message but put it off."""
    notes: list[Failure] = []
    for kind, run in runs_of(message):
        notes = [*notes, *run] if kind in (UNAVAILABLE, RETRY) else []
    return span(notes) if notes else 0.0
