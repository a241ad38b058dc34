"""Warn of failures in the log, and summarise them under a flood."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Sequence

from shunter.message import Parcel
from shunter.outcomes import Dead, Outage, Outcome, Requeue, kind_of
from shunter.text import escaped

log = logging.getLogger("shunter")

SUMMARY_SECONDS = 10.0
_IN_FULL = 3
_KINDS = 20
# The detail of these is ours. That of the others may quote an exception's text, which can be personal.
_DETAILED = ("no-route", "ambiguous", "no-receiver", "loop", "too-large")


def one_line(text: str) -> str:
    return escaped(text[:600])


class Warnings:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: Counter[str] = Counter()
        self._unsaid: Counter[str] = Counter()

    def report(self, channel: str, outcome: Outcome, deliveries: Sequence[Parcel]) -> None:
        if isinstance(outcome, Dead):
            what = f'dead in "{channel}" ({outcome.reason})'
            cause, more = outcome.cause, outcome.detail if outcome.reason in _DETAILED else outcome.cause
        elif isinstance(outcome, Requeue) and outcome.error is not None:
            what = f'failed in "{channel}"'
            cause = kind_of(outcome.error)
            more = f"{cause}; next attempt in {outcome.after:.3g} s"
        elif isinstance(outcome, Outage):
            what, cause = f'put off in "{channel}"', outcome.cause
            more = f"{cause}; no attempt spent, next try in {outcome.after:.3g} s"
        else:
            return
        kind = f"{what}: {cause}"
        with self._lock:
            if kind not in self._seen and len(self._seen) >= _KINDS:
                kind, said = f"{what}: other causes", []
            else:
                said = list(deliveries[: max(0, _IN_FULL - self._seen[kind])])
                self._seen[kind] += len(deliveries)
            self._unsaid[kind] += len(deliveries) - len(said)
        for delivery in said:
            log.warning("message %s %s: %s", one_line(delivery.id), what, one_line(more))

    def summarise(self) -> None:
        with self._lock:
            unsaid, self._unsaid, self._seen = +self._unsaid, Counter(), Counter()
        for kind, count in unsaid.most_common():
            log.warning("%s more %s", f"{count:,}", one_line(kind))
