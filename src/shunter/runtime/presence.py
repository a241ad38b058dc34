"""Which versions of a channel's rules or handlers are running, as their workers tell each other on the broker.

A worker renews a short-lived notice. An outage of the broker lets everybody's lapse, so each also leaves
a lasting one, which it takes down when it stops. A version that has only the lasting notice counts as
alive until this worker has been in steady contact for long enough that the other would have come back too.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from time import monotonic

from shunter.brokers.port import Broker
from shunter.config.model import Channel

_ALIVE = "worker-"
_STARTED = "started-"  # In its value too, since SQS drops notices whose values are alike.
_RENEWALS_MISSED = 3
_RENEWALS_PER_LASTING = 100
_LASTING_SECONDS = 86400.0
TIME_TO_COME_BACK = 10.0


class Presence:
    """One worker's, on one broker."""

    def __init__(self, broker: Broker, worker: str) -> None:
        self.broker = broker
        self._worker = worker
        self._lock = threading.Lock()
        self._versions: Mapping[Channel, str] = {}
        self._renew_lasting_at = math.inf
        self._posted_at = self._steady_since = -math.inf

    def announce(self, versions: Mapping[Channel, str]) -> None:
        """Call this every `notice_interval`."""
        with self._lock:
            if versions or self._versions:
                lasts = _RENEWALS_MISSED * self.broker.notice_interval + 1
                self.broker.post_notice(_ALIVE + self._worker, versions, lasts)
                if self._has_lapsed():  # Another worker may have taken the lasting notice down.
                    self._steady_since, self._renew_lasting_at = monotonic(), 0.0
                if versions != self._versions:
                    self._versions, self._renew_lasting_at = versions, 0.0
                self._posted_at = monotonic()

    def renew_lasting(self) -> None:
        """Call this after `announce`. It is apart, since a worker need not wait for it to start."""
        with self._lock:
            if monotonic() > self._renew_lasting_at:
                lasting = {channel: _STARTED + version for channel, version in self._versions.items()}
                self.broker.post_notice(_STARTED + self._worker, lasting, _LASTING_SECONDS)
                self._renew_lasting_at = monotonic() + _RENEWALS_PER_LASTING * self.broker.notice_interval

    def leave(self) -> None:
        """Beside another version, this one counts for a little longer, since it may only be restarting."""
        with self._lock:
            versions, self._renew_lasting_at = self._versions, math.inf
            if self._posted_at > -math.inf:
                alone = not any(self.others(channel) - {own} for channel, own in versions.items())
                self.broker.post_notice(_ALIVE + self._worker, {} if alone else versions, TIME_TO_COME_BACK)
                self.broker.post_notice(_STARTED + self._worker, {}, 0)

    def others(self, channel: Channel) -> set[str]:
        """The versions that other workers run on this channel."""
        steady = self._is_steady()  # Before the look, which must not be older than this.
        notices = self.broker.notices(channel) or {}
        theirs = {key: value for key, value in notices.items() if not key.endswith(self._worker)}
        alive = {value for key, value in theirs.items() if key.startswith(_ALIVE)}
        started = {key: it.removeprefix(_STARTED) for key, it in theirs.items() if key.startswith(_STARTED)}
        if not steady:
            return alive.union(started.values())
        for key, version in started.items():
            if version not in alive:  # It was killed, and the next worker to start need not wait for it.
                self.broker.post_notice(key, {channel: theirs[key]}, 0)
        return alive

    def _has_lapsed(self) -> bool:
        """Whether our silence has been long enough for a notice to end that was posted just before it."""
        return monotonic() - self._posted_at > (_RENEWALS_MISSED - 1) * self.broker.notice_interval

    def _is_steady(self) -> bool:
        return not self._has_lapsed() and monotonic() - self._steady_since > TIME_TO_COME_BACK
