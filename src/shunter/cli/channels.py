"""Commands that look after channels, and the record of who used them."""

from __future__ import annotations

import click

from shunter.cli.common import CHANNEL, Invocation, command
from shunter.cli.output import print_json, print_table, safe, say
from shunter.cli.telling import ask_before_erasing, clock_time, remark, watching
from shunter.text import counted

_yes = click.option("-y", "--yes", is_flag=True, help="Do not ask.")


@command("shunter apply\nshunter apply --reset kfz")
@click.option(
    "--reset",
    multiple=True,
    type=CHANNEL,
    help="Also remove the settings of this channel that the file does not state. Repeatable.",
)
def apply(cli: Invocation, reset: tuple[str, ...]) -> None:
    """Write the rules file's channels, with their settings, to their brokers. Nothing is run or deleted."""
    kept = cli.app.apply(reset=reset)
    names = list(cli.app.config.channels)
    report = {"channels": names, "notes": kept} if kept else {"channels": names}
    cli.report(report, f"Declared {counted(len(names), 'channel')}.")
    for text in () if cli.json else kept:
        say(safe(text))


@command("shunter pause kfz")
@click.argument("channel", type=CHANNEL)
def pause(cli: Invocation, channel: str) -> None:
    """Stop delivery from a channel, in every worker. Sending to it goes on."""
    cli.app.pause(channel)
    cli.report({"channel": channel, "paused": True}, f'"{channel}" is paused.')


@command("shunter resume kfz")
@click.argument("channel", type=CHANNEL)
def resume(cli: Invocation, channel: str) -> None:
    """Restart delivery from a paused channel."""
    cli.app.resume(channel)
    cli.report({"channel": channel, "paused": False}, f'"{channel}" is delivering.')


@command("shunter move kfz-alt kfz")
@click.argument("source", metavar="FROM", type=CHANNEL)
@click.argument("to", type=CHANNEL)
def move(cli: Invocation, source: str, to: str) -> int:
    """Move the messages that are ready to another channel, in order. Dead letters stay."""
    from shunter.deadletters import channels

    with watching("Moving") as watch:
        result = channels.move(cli.app.brokers, source, to, lambda moved: watch(moved, None))
    text = f'Moved {counted(result.moved, "message")} to "{to}".'
    if result.stopped:
        text += f' {result.left:,} stay in "{source}": {result.stopped}'
    elif result.left:
        text += f' {result.left:,} stay in "{source}": leased, delayed, behind a dead letter, or new.'
    cli.report(result, text)
    return 1 if result.stopped else 0


@command("shunter purge kfz --yes")
@click.argument("channel", type=CHANNEL)
@_yes
def purge(cli: Invocation, channel: str, yes: bool) -> None:
    """Erase a channel's waiting messages for good. Its dead letters stay."""
    from shunter.deadletters import channels

    if not yes:
        waiting = counted(channels.waiting_in(cli.app.brokers, channel), "message")
        ask_before_erasing(f'Erase the {waiting} in "{channel}" for good?')
    erased = channels.purge(cli.app.brokers, channel)
    cli.report({"purged": erased}, f"Erased {counted(erased, 'message')}.")


@command("shunter delete kfz-alt")
@click.argument("channel", type=CHANNEL)
@_yes
def delete(cli: Invocation, channel: str, yes: bool) -> None:
    """Erase a channel for good, with its messages, its dead letters and its history."""
    from shunter.deadletters import channels
    from shunter.runtime.subscriptions import sending_to

    if cli.app.brokers.store and (names := sending_to(cli.app.brokers, channel)):
        remark(
            [
                f'These subscriptions send to "{channel}", and their copies become dead letters once it is gone: '
                f'{", ".join(names)}. Remove each with "shunter unsubscribe ROUTER NAME".'
            ]
        )
    if not yes:
        waiting = counted(channels.waiting_in(cli.app.brokers, channel), "message")
        dead = counted(cli.app.dead_letters(channel).count(), "dead letter")
        ask_before_erasing(f'Erase "{channel}" for good, with its {waiting} and {dead}?')
    channels.delete(cli.app.brokers, channel)
    text = f'Deleted "{channel}".'
    if channel in cli.app.config.channels:
        text += " Take it out of the rules file too, or it will be declared again."
    cli.report({"deleted": channel}, text)


@command("shunter audit\nshunter audit kfz --limit 500 --json")
@click.argument("channel", type=CHANNEL, required=False)
@click.option("--limit", type=click.IntRange(1), default=50, help="How many. Default: 50.")
def audit(cli: Invocation, channel: str | None, limit: int) -> None:
    """Show who redrove, corrected, erased, moved, applied, paused or resumed what, newest first."""
    from shunter.deadletters.audit import entries

    acts = entries(cli.app.brokers, channel, limit)
    if cli.json:
        print_json(*acts)
    elif acts:
        rows = [(clock_time(act.at, exact=True), act.by, act.act, act.channel, act.detail) for act in acts]
        print_table(["when", "who", "act", "channel", "detail"], rows)
    else:
        say("Nothing is on record.")
