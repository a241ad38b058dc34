"""Evidence that a message killed a process. A lost lease is none, since an outage ends leases too.

Before a process tries a suspect, it posts a notice on the broker. It renews the notice while the
message runs, and takes it down afterwards. A notice that stands and no longer changes is a crash.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from enum import Enum
from hashlib import sha256
from itertools import count
from time import monotonic, sleep
from uuid import uuid4

from shunter.brokers.port import Broker
from shunter.config.model import Channel
from shunter.errors import BrokerError
from shunter.message import Delivery
from shunter.outcomes import Dead

log = logging.getLogger("shunter")

TRIED_AFTER = 4  # The lost leases from which a message is tried on record.

_PREFIX = "trial-"
_CRASHES = 2
_LOST_WITHOUT_EVIDENCE = 12  # Where no notice may be posted, so many lost leases have to do.
_KEPT_SECONDS = 86400.0
_RENEWAL_SECONDS = 0.75
_WATCH_SECONDS = 3.0
_TAKE_DOWN_TRIES = 3600


class Verdict(Enum):
    FIRST_TRIAL = "no crash is on record"
    LAST_TRIAL = "one more crash condemns it"
    PENDING = "those who tried it may be alive"
    GUILTY = "it crashed in each trial"


def death_of(delivery: Delivery) -> Dead:
    if delivery.lost >= _LOST_WITHOUT_EVIDENCE:
        detail = f"It was taken {delivery.lost} times and never settled"
    else:
        detail = "The process ended twice more while it tried this message apart from other suspects"
    return Dead(
        "crashed",
        "it killed its worker",
        f"{detail}: look for a segmentation fault, a lack of memory or a call to os._exit.",
    )


class Judge:
    """Reads the notices of one process's suspects. It remembers them, to see which still change."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[set[tuple[str, str]], float]] = {}

    def verdict(self, broker: Broker, channel: Channel, delivery: Delivery) -> Verdict:
        if (notices := broker.notices(channel)) is None:
            return Verdict.GUILTY if delivery.lost >= _LOST_WITHOUT_EVIDENCE else Verdict.FIRST_TRIAL
        name = _name_of(delivery)
        trials = {
            each for each in notices.items() if each[0].startswith(_PREFIX) and each[1].startswith(name)
        }
        if len(trials) >= _CRASHES:
            before, since = self._seen.setdefault(name, (trials, monotonic()))
            if monotonic() - since < _WATCH_SECONDS:
                return Verdict.PENDING
            trials &= before
        self._seen.pop(name, None)
        if len(trials) >= _CRASHES:
            return Verdict.GUILTY
        return Verdict.LAST_TRIAL if trials else Verdict.FIRST_TRIAL

    def await_verdict(self, broker: Broker, channel: Channel, delivery: Delivery) -> Verdict:
        while (verdict := self.verdict(broker, channel, delivery)) is Verdict.PENDING:
            sleep(_WATCH_SECONDS)
        return verdict


class Trial:
    """The notice for one try. It is up once this has been made, for `longest` seconds at most."""

    def __init__(
        self,
        broker: Broker,
        channel: Channel,
        delivery: Delivery,
        longest: float,
        when_down: Callable[[], None] = lambda: None,
    ) -> None:
        self.delivery = delivery
        self.is_up = True
        self._when_down = when_down
        self._broker, self._channel = broker, channel
        self._key = f"{_PREFIX}{uuid4().hex[:12]}"
        self._ends_at = monotonic() + longest
        self._over = threading.Event()
        self._stands = False
        try:
            self._post(0)
        except BrokerError:
            self._over.set()  # It may be up all the same.
            raise
        finally:
            self._thread = threading.Thread(target=self._attend, name="shunter-trial", daemon=True)
            self._thread.start()

    def end(self, *, wait: float = 0.0) -> None:
        """The process has survived the message."""
        self._over.set()
        self._thread.join(wait)

    def abandon(self) -> None:
        """Whoever was given the message has not come back, so the notice stays."""
        self._stands |= not self._over.is_set()
        self._over.set()

    def _post(self, renewal: int) -> None:
        value = f"{_name_of(self.delivery)}:{renewal}"
        self._broker.post_notice(self._key, {self._channel: value}, _KEPT_SECONDS)

    def _attend(self) -> None:
        for renewal in count(1):
            if (
                self._over.wait(min(_RENEWAL_SECONDS, self._ends_at - monotonic()))
                or monotonic() > self._ends_at
            ):
                break
            try:
                self._post(renewal)
            except BrokerError as error:
                log.debug("the notice of a trial was not renewed: %s", error)
        for _ in range(0 if self._stands else _TAKE_DOWN_TRIES):
            try:
                self._broker.post_notice(self._key, {}, 0)
                break
            except BrokerError:
                sleep(_RENEWAL_SECONDS)
        self.is_up = False
        self._when_down()


def _name_of(delivery: Delivery) -> str:
    """A redrive starts the record afresh, and a message that shares only the id has one of its own."""
    identity = f"{delivery.id}\0{delivery.redrives}\0".encode(errors="replace")
    return sha256(identity + delivery.body).hexdigest()[:16]
