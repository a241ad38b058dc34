"""`shunter subscribe` and `shunter unsubscribe`."""

from __future__ import annotations

import click

from shunter.cli.common import CHANNEL, DURATION, ROUTER, Invocation, command
from shunter.cli.output import print_json, print_table
from shunter.errors import ShunterError, UsageError, did_you_mean


@command(
    """shunter subscribe schaden --to glas --when 'body.art == "glas"'
    shunter subscribe schaden --list"""
)
@click.argument("router", type=ROUTER)
@click.option("--to", type=CHANNEL, multiple=True, help="Where its messages go. May be repeated.")
@click.option("--when", metavar="CONDITION", help="Which messages it takes. Default: all.")
@click.option("--name", help="The subscription's name. Default: that of the channel.")
@click.option("--ttl", type=DURATION, help="End it after this long, unless it is renewed.")
@click.option("--list", "only_list", is_flag=True, help="Show the router's subscriptions instead.")
def subscribe(
    cli: Invocation,
    router: str,
    to: tuple[str, ...],
    when: str | None,
    name: str | None,
    ttl: float | None,
    only_list: bool,
) -> None:
    """Add a rule to the dynamic router ROUTER, or renew the one of that name."""
    if only_list == bool(to):
        raise UsageError("Give either --to CHANNEL or --list.")
    if only_list:
        rules = cli.app.subscriptions(router)
        if cli.json:
            print_json(*({"name": rule.name, "to": rule.to.channels, "when": rule.when} for rule in rules))
        else:
            print_table(("name", "to", "when"), ((r.name, ", ".join(r.to.channels), r.when) for r in rules))
        return
    name = cli.app.subscribe(router, to, name=name, when=when, ttl=ttl)
    cli.report(
        {"router": router, "name": name, "to": to, "when": when}, f'Subscribed "{name}" to router "{router}".'
    )


@command("shunter unsubscribe schaden glas")
@click.argument("router", type=ROUTER)
@click.argument("name")
def unsubscribe(cli: Invocation, router: str, name: str) -> None:
    """Remove the subscription NAME from the dynamic router ROUTER.

    If no dynamic router reads the subscription's channel any more, give that channel as ROUTER.
    """
    if not cli.app.unsubscribe(router, name):
        others = [rule.name for rule in cli.app.subscriptions(router)]
        raise ShunterError(f'Router "{router}" has no subscription "{name}".{did_you_mean(name, others)}')
    cli.report({"router": router, "name": name}, f'Unsubscribed "{name}" from router "{router}".')
