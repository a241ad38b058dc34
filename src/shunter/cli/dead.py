"""`shunter dead`: list, show, export, redrive and discard dead letters."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import click

from shunter.cli.common import CHANNEL, DURATION, Invocation, command, group
from shunter.cli.output import note, print_json, print_table, safe, say
from shunter.cli.telling import ask_before_erasing, body_text, clock_time, glimpse, remark, watching
from shunter.errors import ShunterError, UsageError
from shunter.text import counted

if TYPE_CHECKING:
    from shunter.deadletters import Balance, Cause, DeadLetters, Forecast, Story

Function = TypeVar("Function", bound=Callable[..., Any])

_SHOWN = 20
_CAUSES_SHOWN = 50

dead = group(
    "dead",
    "Find the messages that failed, see why, and bring them back.",
    """shunter dead list
    shunter dead show kfz --ref 17
    shunter dead redrive kfz --reason failed --canary 5""",
)


def _filters(function: Function) -> Function:
    for option in (
        click.option("--since", metavar="TIME", help="Dead since then: 2h, 09:30 or 2031-05-17."),
        click.option("--when", multiple=True, metavar="CONDITION", help="A condition, as in a rule."),
        click.option("--cause", multiple=True, help="A cause, as `dead list` words it."),
        click.option("--reason", multiple=True, help="Such as failed, no-route or expired."),
        click.option("--ref", multiple=True, help="One dead letter."),
        click.option("--id", multiple=True, help="A message's id."),
    ):
        function = option(function)
    return function


def _selected(letters: DeadLetters, filters: dict[str, Any]) -> DeadLetters:
    for condition in filters["when"]:
        letters = letters.where(condition)
    named = {name: filters[name] or None for name in ("id", "ref", "reason", "cause")}
    return letters.where(**named, since=filters["since"])


def _everywhere(cli: Invocation, channel: str | None, filters: dict[str, Any]) -> list[DeadLetters]:
    from shunter.deadletters import DeadLetters

    named = _selected(cli.app.dead_letters(channel or ""), filters)  # Checks the filters in any case.
    if channel is not None:
        return [named]
    return [_selected(letters, filters) for letters in DeadLetters.everywhere(cli.app.brokers)]


def _tell_gaps(*selections: DeadLetters) -> int:
    """Return the exit code. A result that lacks some letters must not pass for a whole one."""
    notes = [text for letters in selections for text in letters.notes]
    remark(notes)
    return 1 if notes else 0


def _print_lines(values: Iterable[object]) -> None:
    for value in values:
        print_json(value)


@command(
    "shunter dead list\nshunter dead list kfz --when 'body.betrag > 1000' --json", name="list", parent=dead
)
@click.argument("channel", type=CHANNEL, required=False)
@_filters
@click.option("--limit", type=click.IntRange(0, 10**18), help=f"Default: {_SHOWN}; with --json, all.")
@click.option("--summary", is_flag=True, help="Only the causes.")
def list_(cli: Invocation, channel: str | None, limit: int | None, summary: bool, **filters: Any) -> int:
    """Count dead letters by cause, and list the oldest. Without CHANNEL, those of all channels."""
    from shunter.deadletters.finding import blind_spot
    from shunter.deadletters.story import envelope

    selections = _everywhere(cli, channel, filters)
    if not selections and (why := blind_spot(cli.app.brokers, None)):
        raise UsageError(why)
    if cli.json and not summary:
        _print_lines(map(envelope, islice(chain.from_iterable(selections), limit)))
    else:
        causes = [cause for letters in selections for cause in letters.summary()]
        causes.sort(key=lambda cause: -cause.count)
        if cli.json:
            print_json(*causes)
        else:
            if causes or not any(letters.notes for letters in selections):
                _tell_causes(causes, channel)
            if not (causes or any(filters.values())) and (why := blind_spot(cli.app.brokers, channel)):
                remark([why])
            if causes and not summary and limit != 0:
                _tell_letters(selections, limit or _SHOWN, sum(cause.count for cause in causes))
    return _tell_gaps(*selections)


def _tell_causes(causes: list[Cause], channel: str | None) -> None:
    if not causes:
        say("No dead letters.")
    width = len(f"{causes[0].count:,}") if causes else 0
    for cause in causes[:_CAUSES_SHOWN]:
        place = "" if cause.channel == channel else f" in {cause.channel}"
        since = clock_time(cause.first)
        say(safe(f"{cause.count:>{width},} x {cause.cause}, since {since}  [{cause.reason}{place}]"))
    if rest := causes[_CAUSES_SHOWN:]:
        say(f"{sum(cause.count for cause in rest):,} more, of {counted(len(rest), 'other cause')}")


def _tell_letters(selections: list[DeadLetters], limit: int, total: int) -> None:
    rows = [
        (str(each.ref), each.channel, clock_time(each.died_at), each.reason, each.id, glimpse(each.body))
        for each in islice(chain.from_iterable(selections), limit)
    ]
    say()
    print_table([">ref", "channel", "died", "reason", "id", "body"], rows)
    if total > len(rows):
        say(f"... and {total - len(rows):,} more. Narrow them with filters, or raise --limit.")


@command("shunter dead show kfz --ref 17", parent=dead)
@click.argument("channel", type=CHANNEL)
@_filters
@click.option("--limit", type=click.IntRange(1, 10**18), help="Default: 1; with --id, --ref or --json, all.")
def show(cli: Invocation, channel: str, limit: int | None, **filters: Any) -> int:
    """Tell a dead letter's whole story: its way here, each error, earlier deaths and earlier bodies."""
    from shunter.deadletters.story import story_json

    letters = _selected(cli.app.dead_letters(channel), filters)
    limit = limit or (None if cli.json or filters["id"] or filters["ref"] else 1)
    shown = 0
    for story in letters.show():
        if shown == limit:
            note("There are more. Choose one with --ref, or raise --limit.")
            break
        if cli.json:
            print_json(story_json(story))
        else:
            say("\n" * (shown > 0) + "\n".join(_story_lines(story)))
        shown += 1
    code = _tell_gaps(letters)
    if not (shown or code):
        raise _no_such(channel)
    return code


def _no_such(channel: str) -> ShunterError:
    return ShunterError(f'"{channel}" has no such dead letter. "shunter trace" finds messages anywhere.')


def _native(properties: str) -> str:
    """RabbitMQ's properties in plain words, without the encoded originals that are kept beside them."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        if "rabbitmq" in (kept := json.loads(properties)):
            return ", ".join(f"{name}: {value}" for name, value in kept.get("properties", {}).items())
    return properties


def _story_lines(story: Story) -> Iterable[str]:
    from shunter.deadletters.story import tell_hop
    from shunter.outcomes import owed

    letter = story.letter
    facts = {
        "ref": letter.ref,
        "id": letter.id,
        "channel": letter.channel,
        "reason": f"{letter.reason}: {letter.cause}",
        "sent": clock_time(letter.timestamp, exact=True),
        "died": f"{clock_time(letter.died_at, exact=True)}, after {counted(letter.attempts, 'attempt')}",
        "redriven": letter.redrives and counted(letter.redrives, "time"),
        "owed to": ", ".join(owed(letter, letter.channel).to),
        "type": letter.type,
        "group": letter.group,
        "properties": letter.properties and _native(letter.properties),
    }
    yield from (f"{name:11}{safe(str(value))}" for name, value in facts.items() if value)
    sections = {
        "Headers": [safe(f"{name}: {value}") for name, value in letter.headers.items()],
        "Way here": [safe(tell_hop(hop)) for hop in story.hops],
        "Earlier deaths": [safe(f"{clock_time(each.at, exact=True)}  {each.error}") for each in story.deaths],
        "Attempts": [
            safe(f"{clock_time(each.at, exact=True)}  #{each.attempt}  {each.error}") for each in story.errors
        ],
        "Detail": letter.detail.rstrip().split("\n") if letter.detail else [],
        "Body": body_text(letter.body).split("\n"),
    }
    for number, earlier in enumerate(story.earlier_bodies, 1):
        title = safe(f"Body {number}, corrected by {earlier.by} at {clock_time(earlier.at, exact=True)}")
        sections[title] = body_text(earlier.body).split("\n")
    for title, lines in sections.items():
        if lines:
            yield from ("", title, *(f"  {line}" for line in lines))


@command("shunter dead export kfz > kfz.jsonl\nshunter send kfz --envelopes --file kfz.jsonl", parent=dead)
@click.argument("channel", type=CHANNEL)
@_filters
def export(cli: Invocation, channel: str, **filters: Any) -> int:
    """Write dead letters as JSON Lines that `send --envelopes` reads. They stay where they are."""
    from shunter.deadletters.story import envelope

    letters = _selected(cli.app.dead_letters(channel), filters)
    _print_lines(map(envelope, letters))
    return _tell_gaps(letters)


@command(
    """shunter dead redrive kfz --dry-run
    shunter dead redrive kfz --reason failed --canary 5 --rate 200
    shunter dead redrive eingang --ref 17 --to hausrat
    shunter dead redrive kfz --correct repairs:add_iban""",
    parent=dead,
)
@click.argument("channel", type=CHANNEL)
@_filters
@click.option("--to", type=CHANNEL, help="Send them to this channel instead.")
@click.option("--dry-run", is_flag=True, help="Only show where today's rules would send each.")
@click.option("--rate", type=float, metavar="N", help="At most N a second.")
@click.option("--canary", type=click.IntRange(1), metavar="N", help="Send N first; stop if any dies again.")
@click.option("--canary-wait", type=DURATION, default="60s", help="How long they get. Default: 60s.")
@click.option("--body", help="A corrected body, for one dead letter.")
@click.option("--body-file", type=click.File("rb"), help="The same, from a file.")
@click.option("--edit", is_flag=True, help="The same, in your editor.")
@click.option("--correct", metavar="MODULE:FUNCTION", help="Takes each; returns its new body, or None.")
def redrive(
    cli: Invocation,
    channel: str,
    to: str | None,
    dry_run: bool,
    rate: float | None,
    canary: int | None,
    canary_wait: float,
    body: str | None,
    body_file: BinaryIO | None,
    edit: bool,
    correct: str | None,
    **filters: Any,
) -> int:
    """Send dead letters back to where they failed, with their attempts and ttl afresh."""
    from msgspec.structs import asdict

    from shunter.cli.corrections import correction, edited

    if sum((body is not None, body_file is not None, edit, correct is not None)) > 1:
        raise UsageError("Give only one of --body, --body-file, --edit and --correct.")
    letters = _selected(cli.app.dead_letters(channel), filters)
    mend, draft = correction(body, body_file, correct), None
    if edit:
        letters, mend, draft = edited(letters)
    forecasts: list[object] = []

    def foretell(forecast: Forecast) -> None:
        letter = forecast.letter
        if cli.json:
            forecasts.append({"ref": letter.ref, "id": letter.id, "fates": forecast.fates})
        else:
            say(safe(f"{letter.ref}  {letter.id}  -> {', '.join(forecast.fates)}"))

    with watching("Redriving") as watch:
        balance = letters.redrive(
            to,
            correct=mend,
            dry_run=dry_run,
            rate=rate,
            canary=canary,
            canary_wait=canary_wait,
            progress=lambda so_far: watch(so_far.selected - so_far.left, so_far.selected),
            foretell=foretell,
        )
    if draft and balance.redriven:
        draft.unlink(missing_ok=True)
    if cli.json:
        print_json(asdict(balance) | ({"letters": forecasts} if dry_run else {}))
    else:
        _tell_balance(balance)
    if not (balance.selected or balance.stopped) and (filters["id"] or filters["ref"]):
        raise _no_such(channel)
    return 0 if balance.ok else 1


def _tell_balance(balance: Balance) -> None:
    if balance.dry_run:
        say(f"Dry run: {balance.selected:,} selected, and nothing was changed.")
    else:
        say(f"{balance}.")
    for fate, count in balance.forecast.items():
        say(safe(f"  {count:,} -> {fate}"))
    for why, count in balance.refusals.items():
        say(safe(f"  {count:,} refused, and still dead: {why}"))
    if balance.stopped:
        say(safe(f"Stopped: {balance.stopped}"))
    for text in balance.notes:
        say(safe(f"Note: {text}"))


@command("shunter dead discard kfz --reason expired\nshunter dead discard kfz --ref 17 --yes", parent=dead)
@click.argument("channel", type=CHANNEL)
@_filters
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
def discard(cli: Invocation, channel: str, yes: bool, **filters: Any) -> int:
    """Erase dead letters for good, with their earlier bodies and their history."""

    def ask(count: int) -> None:
        if count or filters["id"]:
            ask_before_erasing(f'Erase {counted(count, "dead letter")} of "{channel}" for good?')

    letters = _selected(cli.app.dead_letters(channel), filters)
    erased = letters.discard(confirm=None if yes else ask)
    if cli.json:
        print_json({"discarded": erased})
    else:
        say(f"Discarded {counted(erased, 'dead letter')}.")
    code = _tell_gaps(letters)
    if filters["ref"] and not (erased or code):
        raise _no_such(channel)
    return code
