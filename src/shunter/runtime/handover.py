"""Leave to a live worker of another version what this one's rules or handlers do not take.

A worker that declines a message notes that on the message, so it is dead, or dropped, only once every
version that is alive has declined it.
"""

from __future__ import annotations

import logging
from time import monotonic

from shunter.config.model import Channel
from shunter.dispatch import notes
from shunter.errors import BrokerError
from shunter.outcomes import Dead, Outcome, Requeue, Settlement, add
from shunter.runtime.presence import Presence
from shunter.runtime.stage import Stage

log = logging.getLogger("shunter")

_LOOKS_PER_RENEWAL = 100
_LEFT_SECONDS = 0.25
_LONGEST_PAUSE = 1.5


class Handover:
    def __init__(self, presence: Presence, channel: Channel) -> None:
        # A worker that took such messages back at once would keep them from the other.
        self.paused_until = 0.0
        self._presence = presence
        self._channel = channel
        self._versions: set[str] = set()
        self._good_until = 0.0
        self._pause = 0.0

    def review(self, stage: Stage, settlement: Settlement) -> None:
        """Replace the stage's refusals of messages that another version has yet to see."""
        declined = [outcome for outcome in settlement if stage.declines(outcome)]
        if len(declined) < len(settlement):
            self._pause = 0.0
        if not declined:
            return
        try:
            others = self._live_versions() - {stage.code_version}
        except BrokerError as error:
            log.debug("the other readers of %s are not known: %s", self._channel.name, error)
            for outcome in declined:
                add(settlement, Requeue(1.0), settlement.pop(outcome))
            return
        for outcome in declined if others else ():
            self._leave(outcome, stage.code_version, others, settlement)

    def _leave(self, outcome: Outcome, own: str, others: set[str], settlement: Settlement) -> None:
        mark, awaited = notes.declined_by(own), {notes.declined_by(version) for version in others}
        why = outcome.cause if isinstance(outcome, Dead) else "no rule matches"
        first_time, again = Requeue(_LEFT_SECONDS, note=f"{mark}: {why}"), Requeue(_LEFT_SECONDS)
        for delivery in settlement.pop(outcome):
            marks = {kind for kind, _ in notes.runs_of(delivery)}
            add(
                settlement,
                outcome if awaited <= marks else again if mark in marks else first_time,
                [delivery],
            )
        if again in settlement:
            self._pause = min(2 * self._pause + 0.01, _LONGEST_PAUSE)
            self.paused_until = monotonic() + self._pause

    def _live_versions(self) -> set[str]:
        if monotonic() >= self._good_until:
            self._versions = self._presence.others(self._channel)
            self._good_until = monotonic() + self._presence.broker.notice_interval / _LOOKS_PER_RENEWAL
        return self._versions
