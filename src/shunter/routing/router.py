"""A router, compiled: batches of messages in, outcomes out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from hashlib import sha256
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from shunter.config.model import LeastLoaded, Recipients, Router
from shunter.message import Hop, Message, as_line
from shunter.outcomes import ACK, Dead, Forward, Outcome
from shunter.routing.destinations import chooser
from shunter.routing.nearmiss import NearMisses
from shunter.routing.ruleset import RuleSet
from shunter.rules.conditions import Test, Values, tests_of
from shunter.rules.reader import Batch, Circumstances, Reader
from shunter.rules.table import Numbers, Table
from shunter.rules.wording import listed

M = TypeVar("M", bound=Message)


class Verdict(Struct, gc=False):
    """What the rules say of every message in one class. Without an `outcome`, the message has a say too."""

    kind: Literal["routed", "unmatched", "ambiguous", "invalid"]
    matched: Numbers
    winners: Numbers = ()
    outcome: Outcome | None = None
    hop: str = ""


class CompiledRouter:
    def __init__(self, router: Router) -> None:
        self.router = router
        self.rules = rules = RuleSet(router)
        self.version = version_of(router)
        tests = [test for condition in rules.conditions for test in tests_of(condition)]
        self.reader = Reader([*tests, *(Test(field, "exists") for field in rules.keys.values())])
        self.table = Table(
            rules.conditions, self._conclude, first=router.match == "first" and not rules.beats
        )
        self._near_misses = NearMisses(rules, self.table)
        self._choosers = [
            chooser(rule.name, rule.to, rules.keys.get(n)) for n, rule in enumerate(router.rules)
        ]

        targets = [rule.to for rule in router.rules]
        if isinstance(router.unmatched, Recipients):
            targets.append(router.unmatched)
        self.destinations = tuple(dict.fromkeys(channel for to in targets for channel in to.channels))
        watched = [str(field.path[0]) for field in self.reader.fields if field.source == "depth"]
        watched += [channel for to in targets if isinstance(to, LeastLoaded) for channel in to.channels]
        self.watched = tuple(dict.fromkeys(watched))
        self.reads_clock = any(field.source == "now" for field in self.reader.fields)

    def route(self, messages: Sequence[M], now: float, depths: Mapping[str, int]) -> dict[Outcome, list[M]]:
        """The messages by outcome, each list in the order given. `depths` must cover `watched`."""
        batch = self.read(messages, now, depths)
        loads = Counter(depths)
        groups: dict[Outcome, list[M]] = {}
        for row, verdict in enumerate(self.table.decide(batch)):
            message = messages[row]
            outcome = verdict.outcome
            if outcome is None:
                outcome = self._finish(verdict, message, batch, row, loads)
            if (group := groups.get(outcome)) is None:
                groups[outcome] = [message]
            else:
                group.append(message)
        return groups

    def judge(
        self, message: Message, now: float, depths: Mapping[str, int]
    ) -> tuple[Values, Verdict, Outcome]:
        """One message's route, with the values that were read and the rules that matched."""
        batch = self.read([message], now, depths)
        [verdict] = self.table.decide(batch)
        outcome = verdict.outcome or self._finish(verdict, message, batch, 0, Counter(depths))
        return batch.row(0), verdict, outcome

    def read(self, messages: Sequence[Message], now: float, depths: Mapping[str, int]) -> Batch:
        zone = self.rules.zone
        moment = None if zone is None else datetime.fromtimestamp(now, zone)
        return self.reader.read(messages, Circumstances(moment, depths))

    def _conclude(self, true: Numbers, unsure: Numbers) -> Verdict:
        rules, router = self.rules, self.router
        if unsure and not rules.settled(true, unsure):
            return Verdict("invalid", true)
        winners = tuple(rules.winners(true))
        if rules.ambiguous(winners):
            return Verdict("ambiguous", true, winners, self._ambiguous(winners))
        hop = as_line(Hop(router.source, router.name, rules.names(winners), self.version))
        if not winners:
            if isinstance(router.unmatched, Recipients):
                return Verdict("unmatched", true, (), Forward(router.unmatched.channels, hop))
            return Verdict("unmatched", true, (), ACK if router.unmatched == "drop" else None)
        targets = [rules.rules[number].to for number in winners]
        if not all(isinstance(to, Recipients) for to in targets):
            return Verdict("routed", true, winners, None, hop)
        channels = dict.fromkeys(channel for to in targets for channel in to.channels)
        return Verdict("routed", true, winners, Forward(tuple(channels), hop))

    def _ambiguous(self, winners: Numbers) -> Dead:
        rules = [self.router.rules[number] for number in winners]
        claims = listed([f"{rule.name} (to {listed(list(rule.to.channels))})" for rule in rules], 20)
        return Dead(
            "ambiguous",
            f"rules {listed([rule.name for rule in rules])} match",
            f"Rules of router {self.router.name} match that name different destinations: {claims}. "
            'Narrow a condition, or say which rule wins with "overrides".',
        )

    def _finish(
        self, verdict: Verdict, message: Message, batch: Batch, row: int, loads: Counter[str]
    ) -> Outcome:
        if verdict.kind == "invalid":
            return _invalid(batch.unreadable[row])
        if verdict.kind == "unmatched":
            return self._near_misses.dead(batch.row(row), message.body)
        channels: tuple[str, ...] = ()
        # Rules that name the same destination share one choice.
        for number in {self.rules.targets[number]: number for number in verdict.winners}.values():
            key = self.rules.keys.get(number)
            if key is not None and key.in_body and row in batch.unreadable:
                return _invalid(batch.unreadable[row])
            chosen = self._choosers[number](message, None if key is None else batch.columns[key][row], loads)
            if isinstance(chosen, Dead):
                return chosen
            channels += chosen
        return Forward(tuple(dict.fromkeys(channels)), verdict.hop)


def _invalid(problem: str) -> Dead:
    return Dead("invalid", problem.partition(":")[0].rstrip(".").replace("The", "the", 1), problem)


def version_of(router: Router) -> str:
    """A hash of all that decides a route, and of nothing else, such as line numbers."""
    rules = [(rule.name, rule.when, rule.to, rule.overrides) for rule in router.rules]
    decisive = [router.match, router.unmatched, router.timezone, sorted(router.namespaces.items()), rules]
    return sha256(msgspec.json.encode(decisive)).hexdigest()[:8]
