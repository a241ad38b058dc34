"""Which of the stored subscriptions belong to a channel.

A record names the channel that its router read. One from an earlier release names none, so its
channel is worked out from the audit or the rules file, and written down when a worker starts.
"""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping

import msgspec
from msgspec.structs import asdict, replace

from shunter.brokers.registry import Brokers
from shunter.brokers.sql.database import Database
from shunter.brokers.sql.store import subscriptions as table
from shunter.brokers.sql.store.subscriptions import Place
from shunter.config.model import Router, Rule

log = logging.getLogger("shunter")


class Record(Rule, frozen=True):
    sources: tuple[str, ...] = ()  # The channels that it belongs to. There are several only by inference.
    inferred: bool = False  # Another app may still show as good a claim.

    @classmethod
    def of(cls, rule: Rule, source: str) -> Record:
        return cls(**asdict(rule), sources=(source,))

    @property
    def rule(self) -> Rule:
        return Rule(*(getattr(self, field) for field in Rule.__struct_fields__))

    @property
    def is_settled(self) -> bool:
        return bool(self.sources) and not self.inferred


def database_of(brokers: Brokers) -> Database:
    return brokers.require_store("subscriptions").database


def read_stored(brokers: Brokers) -> dict[Place, bytes]:
    with database_of(brokers).read() as session:
        return table.read(session)


def may_concern(router: Router, place: Place, value: bytes) -> bool:
    return place.router == router.name or router.source in msgspec.json.decode(value, type=Record).sources


class Subscribed:
    """The stored subscriptions, as one router sees them."""

    def __init__(self, brokers: Brokers, router: Router, stored: Mapping[Place, bytes]) -> None:
        self._brokers, self._router, self._stored = brokers, router, stored
        self._records = {place: msgspec.json.decode(value, type=Record) for place, value in stored.items()}
        self._namesakes = Counter(record.name for record in self._records.values())
        self._audited: dict[Place, list[str]] = {}
        if not all(record.is_settled for record in self._records.values()):
            with database_of(brokers).read() as session:
                by_name, unaudited = table.audited(session), table.expiring(session)
            for place in self._records.keys() - unaudited:
                self._audited[place] = by_name.get(self._records[place].name, [])
        self._claims = {place: self._has_claim(place, record) for place, record in self._records.items()}
        self.own = {
            place: record
            for place, record in sorted(self._records.items())
            if self._claims[place] or (place.router == router.name and not self._sources(place))
        }

    def rules(self) -> list[Rule]:
        """In order of name. Of two with one name, the one made through this very router counts."""
        ranked = sorted(self.own.items(), key=lambda entry: entry[0].router == self._router.name)
        by_name = {record.name: record.rule for _, record in ranked}
        return [by_name[name] for name in sorted(by_name)]

    def places_of(self, name: str) -> list[Place]:
        return [place for place, record in self.own.items() if record.name == name]

    def free_place(self, name: str) -> Place:
        """Where to file a subscription without overwriting one of another app's router of the same name."""
        place = Place(self._router.name, name)
        taken = place in self._records and place not in self.own
        return place._replace(key=f"{name}\n{self._router.source}") if taken else place

    def adopt(self) -> None:
        """Write the channel into the records that are ours and do not say so yet."""
        source = self._router.source
        unmarked = [place for place in self.own if self._claims[place]]
        if not (unmarked := [place for place in unmarked if source not in self._records[place].sources]):
            return
        adopted = []
        with database_of(self._brokers).write() as session:
            for place in unmarked:
                record = self._records[place]
                marked = replace(record, sources=(*record.sources, source), inferred=True)
                if table.rewrite(session, place, self._stored[place], msgspec.json.encode(marked)):
                    adopted.append(record.name)
        if adopted:
            log.info(
                'subscriptions that were stored under a router\'s name now belong to the channel "%s": %s',
                source,
                ", ".join(adopted),
            )

    def warnings(self) -> list[str]:
        """A sentence for each set of subscriptions that may not do what its subscribers expect."""
        router = self._router
        found = []
        if self.own and not router.dynamic:
            found.append(
                f'Router "{router.name}" is not dynamic, so these subscriptions to "{router.source}" get nothing: '
                f'{", ".join(rule.name for rule in self.rules())}. Set "dynamic: true" again, '
                f'or remove each with "shunter unsubscribe {router.source} NAME".'
            )
        elif unknown := [record.name for place, record in self.own.items() if not self._claims[place]]:
            found.append(
                f"Nothing shows to which channel these subscriptions belong, so they count for every router "
                f'named "{router.name}" until they are made again: {", ".join(unknown)}.'
            )
        for source, names in self._left_behind().items():
            found.append(
                f'Router "{router.name}" reads "{router.source}", so it leaves out the subscriptions that a router '
                f'of that name took for "{source}": {", ".join(names)}. Unless they are another app\'s, subscribe '
                f'again and remove each old one with "shunter unsubscribe {source} NAME".'
            )
        return found

    def _left_behind(self) -> dict[str, list[str]]:
        """Those made through a router of this name for another channel, unless all points to another app."""
        config = self._brokers.config
        served = {router.source for router in config.routers.values() if router.dynamic}
        left = defaultdict(list)
        for place, record in sorted(self._records.items()):
            if place.router == self._router.name and place not in self.own:
                for source in self._sources(place):
                    if source not in served and (source in config.channels or not self.own):
                        left[source].append(record.name)
        return left

    def _sources(self, place: Place) -> tuple[str, ...]:
        return self._records[place].sources or tuple(self._audited.get(place, ()))

    def _has_claim(self, place: Place, record: Record) -> bool:
        router, config = self._router, self._brokers.config
        if record.is_settled or router.source in record.sources:
            return router.source in record.sources
        audited = self._audited.get(place, [])
        is_only = self._namesakes[record.name] == 1
        if place.router != router.name:  # The router may have been renamed along with the upgrade.
            return audited == [router.source] and is_only and place.router not in config.routers
        sends_here = all(name in config.channels for name in record.to.channels)
        if not audited:  # A subscription with a ttl is not audited.
            return sends_here
        # Two apps that used both the same names have shared one record, which the later one wrote.
        return router.source in audited and (audited[-1] == router.source or sends_here or not is_only)
