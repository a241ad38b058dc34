"""What a change to a router's rules sends elsewhere."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, combinations
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from shunter.config.model import Destination, LeastLoaded, Recipients, Router
from shunter.message import Message
from shunter.outcomes import Forward
from shunter.routing.examples import fate
from shunter.routing.prover import Prover
from shunter.routing.router import CompiledRouter, Verdict
from shunter.routing.ruleset import described, identity
from shunter.rules.conditions import ALWAYS, NEVER, Condition, all_of, any_of, negation, tests_of
from shunter.rules.solver.effort import Exhausted
from shunter.rules.solver.search import UNDECIDED, Undecided
from shunter.rules.solver.witness import Witness

MAX_EXAMPLES = 100
_FEW = 12
_BEAR_ON_SUBSCRIPTIONS = ("source", "dynamic", "match", "timezone", "namespaces")


class Reroute(Struct, frozen=True):
    old: str
    new: str
    example: Witness

    def as_json(self) -> dict[str, Any]:
        return {"old": self.old, "new": self.new, "example": self.example.as_json()}


class Derived(Struct):
    reroutes: list[Reroute]  # One for each pair of fates.
    undecided: bool  # Part of the change could not be looked into.


class Count(Struct):
    old: str
    new: str
    first: str  # The id of the first such message, or else its position from 1.
    messages: int = 0


class Counted(Struct):
    total: int
    reroutes: list[Count]


class Comparison(Struct):
    """All that is known of one router's change. Each pair is the old and the new."""

    router: str
    change: Literal["none", "rerouted", "undecided", "added", "removed"]
    versions: tuple[str, str] | None = None
    sources: tuple[str, str] | None = None  # Only if they differ.
    reroutes: list[Reroute] = []
    undecided: bool = False
    subscriptions_upset: bool = False
    counts: Counted | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "router": self.router,
            "change": self.change,
            "versions": self.versions,
            "from": self.sources,
            "examples": [reroute.as_json() for reroute in self.reroutes],
            "undecided": self.undecided or self.subscriptions_upset,
            "counts": self.counts,
        }


def compare(
    name: str,
    before: Router | None,
    after: Router | None,
    messages: Iterable[tuple[Message, float]] | None,
    effort: float,
) -> Comparison:
    if before is None or after is None:
        return Comparison(name, "added" if before is None else "removed")
    old, new = CompiledRouter(before), CompiledRouter(after)
    found = derived(old, new, effort)
    counts = None if messages is None else counted(old, new, messages)
    sources = (before.source, after.source) if before.source != after.source else None
    upset = before.dynamic and any(
        getattr(before, key) != getattr(after, key) for key in _BEAR_ON_SUBSCRIPTIONS
    )
    result = Comparison(
        name, "none", (old.version, new.version), sources, found.reroutes, found.undecided, upset, counts
    )
    if found.reroutes or sources or (counts and counts.reroutes):
        result.change = "rerouted"
    elif found.undecided or upset:
        result.change = "undecided"
    return result


def derived(old: CompiledRouter, new: CompiledRouter, effort: float = 1.0) -> Derived:
    """An example of each way in which a message's fate changes, confirmed on both routers."""
    sides = Prover(old, effort), Prover(new, effort)
    undecided = old.router.timezone != new.router.timezone and (old.reads_clock or new.reads_clock)
    found: dict[tuple[str, str], Witness] = {}
    try:
        readable = (example for region in _regions(*sides) for example in _changes(sides, *region))
        for example in chain(readable, _unreadable(*sides)):
            if example is UNDECIDED:
                undecided = True
                continue
            before, after = (_general_fate(side.compiled, side.verdict(example)) for side in sides)
            found.setdefault((before, after), example)
            if len(found) == MAX_EXAMPLES:
                undecided = True
                break
    except Exhausted:
        undecided = True
    return Derived([Reroute(*pair, example) for pair, example in found.items()], undecided)


def counted(old: CompiledRouter, new: CompiledRouter, messages: Iterable[tuple[Message, float]]) -> Counted:
    """Route each message by both, at its time, with every channel empty."""
    counts: dict[tuple[str, str], Count] = {}
    total = 0
    for total, (message, now) in enumerate(messages, 1):
        named = message if message.id else replace(message, id=str(total))  # A split goes by the id.
        pair = _own_fate(old, named, now), _own_fate(new, named, now)
        if pair[0] != pair[1]:
            counts.setdefault(pair, Count(*pair, named.id)).messages += 1
    return Counted(total, sorted(counts.values(), key=lambda count: -count.messages))


def _changed(here: Prover, there: Prover) -> Iterator[Condition]:
    """The conditions of the rules that are not the same `there`."""
    mine, theirs = here.rules.router, there.rules.router
    twins = {rule.name: number for number, rule in enumerate(theirs.rules)}
    furthest = -1

    def essence(side: Prover, number: int) -> object:
        return side.conditions[number], side.rules.targets[number], side.rules.rules[number].overrides

    for number, rule in enumerate(mine.rules):
        twin = twins.get(rule.name, -1)
        furthest = max(furthest, twin)
        upset = mine.match != theirs.match or (mine.match == "first" and twin < furthest)
        if upset or twin < 0 or essence(here, number) != essence(there, twin):
            yield here.conditions[number]


def _regions(old: Prover, new: Prover) -> Iterator[tuple[Condition, list[list[int]]]]:
    """Sets of messages that together hold all whose fate can change, each with the rules that can match there."""
    changed = dict.fromkeys([*_changed(old, new), *_changed(new, old)])
    if old.rules.router.unmatched != new.rules.router.unmatched:
        yield all_of(side.none_of(range(len(side.conditions))) for side in (old, new)), [[], []]
    for condition in changed:
        near = [side.near(condition) for side in (old, new)]
        if len(near[0]) + len(near[1]) <= _FEW:
            yield condition, near
            continue
        # Take a wide rule's neighbours one at a time, and then what is left of it.
        around = [
            (side, number) for side, numbers in zip((old, new), near, strict=True) for number in numbers
        ]
        others = dict.fromkeys(side.conditions[number] for side, number in around)
        others.pop(condition, None)
        rest = all_of([condition, *map(negation, others)])
        yield (
            rest,
            [[n for s, n in around if s is side and s.conditions[n] == condition] for side in (old, new)],
        )
        for other in others:
            both = all_of([condition, other])
            yield both, [side.near(both) for side in (old, new)]


def _changes(
    sides: tuple[Prover, Prover], region: Condition, near: list[list[int]]
) -> Iterator[Witness | Undecided]:
    """Ask for a message whose fates differ, rule out that pair of fates, and ask again."""
    before, after = map(_ends, sides, near)
    ends = [(before.get(end, NEVER), after.get(end, NEVER)) for end in before | after]
    differs = any_of(all_of([a, negation(b)]) for x, y in ends if x != y for a, b in ((x, y), (y, x)))
    question = all_of([region, differs])
    seen: list[list[set[Hashable]]] = []

    def is_new(example: Witness) -> bool:
        reached = [_reached(side, side.verdict(example)) for side in sides]
        if fresh := reached[0] != reached[1] and reached not in seen:
            seen.append(reached)
        return fresh

    while (example := sides[0].find(question, is_new, xml=bool(sides[1].xpaths))) is not None:
        yield example
        if example is UNDECIDED:
            return
        same = (
            condition if end in reached else negation(condition)
            for conditions, reached in zip((before, after), seen[-1], strict=True)
            for end, condition in conditions.items()
        )
        question = all_of([question, negation(all_of(same))])


def _unreadable(old: Prover, new: Prover) -> Iterator[Witness]:
    """A rule on the body can kill the scans and letters that type and headers were enough to route."""

    def reads_body(condition: Condition) -> bool:
        return any(test.field.in_body for test in tests_of(condition))

    if not any(map(reads_body, chain(_changed(old, new), _changed(new, old)))):
        return
    for condition in dict.fromkeys([*old.conditions, *new.conditions, ALWAYS]):
        if not reads_body(condition) and isinstance(found := old.find(condition, lambda _: True), Witness):
            example = replace(found, body=b"neither JSON nor XML")
            if _reached(old, old.verdict(example)) != _reached(new, new.verdict(example)):
                yield example


def _ends(side: Prover, numbers: list[int]) -> dict[Hashable, Condition]:
    """For each place where a message can end, when it does, given that no other rules match."""
    rules, conditions = side.rules, side.conditions
    side.effort.spend(10 + len(numbers) ** 2)
    wins = {
        n: all_of([conditions[n], side.none_of(m for m in numbers if n in rules.beats.get(m, ()))])
        for n in numbers
    }
    if rules.router.match == "first":
        wins = {n: all_of([wins[n], *(negation(wins[m]) for m in numbers if m < n)]) for n in numbers}
    clash = any_of(all_of([wins[a], wins[b]]) for a, b in combinations(numbers, 2) if rules.ambiguous([a, b]))
    ways: dict[Hashable, list[Condition]] = defaultdict(list)
    for number in numbers:
        for end in _places(rules.rules[number].to):
            ways[end].append(wins[number])
    for end in _places(rules.router.unmatched):
        ways[end].append(side.none_of(numbers))
    return {end: all_of([any_of(way), negation(clash)]) for end, way in ways.items()} | {
        ("ambiguous",): clash
    }


def _reached(side: Prover, verdict: Verdict) -> set[Hashable]:
    if verdict.kind == "unmatched":
        return set(_places(side.rules.router.unmatched))
    if verdict.kind != "routed":
        return {(verdict.kind,)}
    return {place for number in verdict.winners for place in _places(side.rules.rules[number].to)}


def _places(to: Destination | str) -> Sequence[Hashable]:
    """Channels, a choice among channels, or a fate that is no channel."""
    return [(to,)] if isinstance(to, str) else to.channels if isinstance(to, Recipients) else [identity(to)]


def _general_fate(compiled: CompiledRouter, verdict: Verdict) -> str:
    """The fate of a whole class of messages: where there is a choice to make, the choice as such."""
    if verdict.outcome is not None:
        return fate(verdict.outcome)
    if verdict.kind != "routed":
        return "dead as no-route" if verdict.kind == "unmatched" else "dead as invalid"
    return "; ".join(sorted({described(compiled.router.rules[number].to) for number in verdict.winners}))


def _own_fate(compiled: CompiledRouter, message: Message, now: float) -> str:
    _, verdict, outcome = compiled.judge(message, now, dict.fromkeys(compiled.watched, 0))
    by_load = any(isinstance(compiled.router.rules[number].to, LeastLoaded) for number in verdict.winners)
    return _general_fate(compiled, verdict) if by_load and isinstance(outcome, Forward) else fate(outcome)
