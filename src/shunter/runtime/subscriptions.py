"""The rules that receivers add to a dynamic router while it runs, kept in the store for the channel that it reads."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from shunter.brokers.registry import Brokers
from shunter.brokers.sql.records import HeldRecords
from shunter.brokers.sql.store import subscriptions as table
from shunter.config.check import reads_depth
from shunter.config.model import Recipients, Router, Rule
from shunter.errors import BrokerError, ConfigError, UsageError, did_you_mean
from shunter.routing import CompiledRouter
from shunter.routing.router import version_of
from shunter.rules.wording import cut
from shunter.runtime.subscribed import Record, Subscribed, database_of, may_concern, read_stored

log = logging.getLogger("shunter")

_CHANGING = "/subscriptions"  # The lock under which any of them changes.


def _subscribed(brokers: Brokers, router: Router) -> Subscribed:
    return Subscribed(brokers, router, read_stored(brokers))


def _joined(router: Router, subscribed: Sequence[Rule]) -> Router:
    """The file's rules, then the subscriptions. The file may take a name at any time, and both still count."""
    taken = {rule.name for rule in router.rules}
    named = (replace(r, name=f"{r.name} (subscribed)") if r.name in taken else r for r in subscribed)
    return replace(router, rules=(*router.rules, *named))


def dynamic_router(brokers: Brokers, name: str) -> Router:
    routers = brokers.config.routers
    if name not in routers:
        raise UsageError(f'"{name}" is not a router in the rules file.{did_you_mean(name, routers)}')
    if not routers[name].dynamic:
        raise UsageError(f'Router "{name}" takes no subscriptions. Set "dynamic: true" on it.')
    return routers[name]


def router_or_channel(brokers: Brokers, name: str) -> Router:
    """As `dynamic_router`, but a channel's name reaches subscriptions that no router serves any more."""
    known = brokers.config.routers.get(name)
    if brokers.store and not (known and known.dynamic):
        reader = known or Router("", name)
        if _subscribed(brokers, reader).own or (not known and name in brokers.config.channels):
            return reader
    return dynamic_router(brokers, name)


def subscriptions(brokers: Brokers, router: Router) -> list[Rule]:
    return _subscribed(brokers, router).rules()


def sending_to(brokers: Brokers, channel: str) -> list[str]:
    """The names of the subscriptions that send to this channel, whichever app's they are."""
    records = (msgspec.json.decode(each, type=Record) for each in read_stored(brokers).values())
    return sorted({record.name for record in records if channel in record.to.channels})


def with_subscriptions(brokers: Brokers, router: Router) -> Router:
    """The router as it runs now."""
    return _joined(router, subscriptions(brokers, router)) if router.dynamic else router


class LiveRules:
    """One version of a router, kept in step with its subscriptions."""

    def __init__(self, brokers: Brokers, router: Router) -> None:
        self._brokers, self._router = brokers, router
        self.file_version = version_of(router)
        self._lock = threading.Lock()
        self._seen = read_stored(brokers) if router.dynamic else {}
        subscribed = Subscribed(brokers, router, self._seen)
        self._rules = subscribed.rules()
        try:
            self.compiled = self._compile()
        except ConfigError as error:
            CompiledRouter(router)  # Raises if the file is at fault by itself.
            raise ConfigError(
                f'Router "{router.name}" no longer fits its subscriptions: {error} '
                f'"shunter subscribe {router.name} --list" shows them, and "shunter unsubscribe" removes one.'
            ) from None
        if router.dynamic:
            subscribed.adopt()
            _warn(subscribed)
        elif brokers.store:
            with suppress(BrokerError):  # This router can work without the store.
                _warn(_subscribed(brokers, router))

    def refresh(self) -> CompiledRouter:
        with self._lock:
            if self._router.dynamic and self._rules_have_changed():
                try:
                    self.compiled = self._compile()
                except ConfigError as error:
                    log.error('THE SUBSCRIPTIONS OF "%s" WERE NOT TAKEN UP. %s', self._router.name, error)
            return self.compiled

    def _rules_have_changed(self) -> bool:
        if (stored := read_stored(self._brokers)) == self._seen:
            return False
        before, self._rules = self._rules, Subscribed(self._brokers, self._router, stored).rules()
        self._seen = stored
        return self._rules != before

    def _compile(self) -> CompiledRouter:
        return CompiledRouter(_joined(self._router, self._rules))


def _warn(subscribed: Subscribed) -> None:
    for warning in subscribed.warnings():
        log.warning("%s", warning)


def new_rule(to: str | Sequence[str], name: str | None, when: str | None) -> Rule:
    channels = (to,) if isinstance(to, str) else tuple(dict.fromkeys(to))
    name = "+".join(channels) if name is None else name
    if not channels or not (0 < len(name) <= 200 and name.isprintable()):
        raise UsageError(
            "A subscription needs a channel to send to, and a printable name of 1 to 200 characters."
        )
    if when is not None and not when.strip():
        raise UsageError('The condition is empty. To take every message, leave "when" out.')
    return Rule(name, Recipients(channels), when, where=f'subscription "{name}"')


def subscribe(brokers: Brokers, router: Router, rule: Rule, ttl: float | None) -> None:
    """Add the rule, or replace the subscription of that name."""
    if ttl == 0:
        raise UsageError('With a "ttl" of 0 it would end at once. To keep it for good, leave "ttl" out.')
    source = brokers.channel(router.source)
    for name in rule.to.channels:
        if brokers.sendable(name).fifo and not source.fifo:
            raise UsageError(
                f'"{name}" is a FIFO channel, so the router must read one, and "{source.name}" is not.'
            )
    for name in CompiledRouter(replace(router, match="all", rules=(rule,))).watched:
        brokers.channel(name)  # A worker does not start if it cannot read a depth.
    # Proving takes time, so it happens outside the lock, and again if another subscriber came in between.
    while True:
        seen = read_stored(brokers)
        subscribed = Subscribed(brokers, router, seen)
        others = [other for other in subscribed.rules() if other.name != rule.name]
        joined = _joined(router, [*others, rule])
        _refuse_overlap(joined)
        if source.fifo:
            _refuse_torn_groups(brokers, joined)
        place = subscribed.free_place(rule.name)
        with database_of(brokers).write() as session:
            session.lock([_CHANGING])
            changed = dict(table.read(session).items() - seen.items())
            if not any(each == place or may_concern(router, each, changed[each]) for each in changed):
                held = HeldRecords(session)
                for old in subscribed.places_of(rule.name):
                    held.remove(old.kind, old.key)
                held.write(place.kind, place.key, msgspec.json.encode(Record.of(rule, router.source)), ttl)
                return


def unsubscribe(brokers: Brokers, router: Router, name: str) -> bool:
    if not (places := _subscribed(brokers, router).places_of(name)):
        return False
    with database_of(brokers).write() as session:
        session.lock([_CHANGING])
        removed = [HeldRecords(session).remove(place.kind, place.key) for place in places]
    return any(removed)


def _refuse_overlap(router: Router) -> None:
    """Of the last rule. A doubt counts too, as the messages that would die are another receiver's."""
    from shunter.routing.proof import check_rule

    *others, rule = router.rules
    if router.match == "one" and others and rule.when is None:
        raise UsageError(
            f'Subscription "{rule.name}" is refused: without a condition it takes everything, and so collides '
            f'with {_title(others[0])}. Give it one, or set "match: all" on the router to send each a copy.'
        )
    CompiledRouter(router)
    for finding in sorted(check_rule(router, rule), key=lambda finding: finding.kind != "overlap"):
        other = next((other for other in others if other.name in finding.rules), None)
        if other is None:
            raise UsageError(f'Subscription "{rule.name}" is refused: {finding.text}')
        problem = (
            f"{_title(other)} also takes {finding.example}, which would die as ambiguous"
            if finding.kind == "overlap"
            else f"it cannot be shown that {_title(other)} takes none of its messages"
        )
        raise UsageError(
            f'Subscription "{rule.name}" is refused: {problem}. Narrow the condition, for example with '
            f'`and not ({cut(other.when or "", 200)})`, or set "match: all" on the router to send each a copy.'
        )


def _refuse_torn_groups(brokers: Brokers, router: Router) -> None:
    for name in CompiledRouter(router).destinations if reads_depth(router) else ():
        if brokers.channel(name).fifo:
            raise UsageError(
                f'Router "{router.name}" would send to the FIFO channel "{name}" and choose by depth(), '
                "which would tear groups apart. Leave one of them out."
            )


def _title(rule: Rule) -> str:
    kind = "subscription" if rule.where.startswith("subscription") else "rule"
    return f'{kind} "{rule.name}" (to {", ".join(rule.to.channels)})'
