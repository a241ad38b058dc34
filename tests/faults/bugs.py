"""Bugs to plant in the processes under test, to show that the audit can fail."""

import time

from msgspec.structs import force_setattr, replace

from shunter.brokers.sql import groups, settling
from shunter.errors import ChannelFull
from shunter.outcomes import ACK, Dead, add
from shunter.runtime import pump
from shunter.runtime.forward import Forwarder
from tests.faults import handlers


def _wrap(owner, name, wrapper):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: wrapper(real, *arguments, **keywords))


def _on_receipt(act):
    """Call `act` with each delivery on its way to a router or handler. It may return an outcome instead."""

    def screen(real, brokers, channel, batch, settlement):
        kept = []
        for each in real(brokers, channel, batch, settlement):
            if (outcome := act(each)) is None:
                kept.append(each)
            else:
                add(settlement, outcome, [each])
        return kept

    _wrap(pump, "screen", screen)


def ack_before_confirm(app):
    def deliver(real, *arguments):
        real(*arguments)
        return []

    _wrap(Forwarder, "_deliver", deliver)


def no_lease_token(app):
    """A transaction commits whether or not its message is still leased to it."""
    _wrap(settling, "acknowledge", lambda real, *arguments: real(*arguments) or True)


def newest_of_a_group_first(app):
    groups._PROMOTE = groups._PROMOTE.replace("ORDER BY position, ref", "ORDER BY position DESC, ref DESC")


def body_written_anew(app):
    _on_receipt(lambda each: force_setattr(each, "body", each.body.replace(b".50", b".5")))


def first_rule_wins(app):
    routers = {name: replace(router, match="first") for name, router in app.config.routers.items()}
    app.brokers.config = replace(app.config, routers=routers)


def repeats_skipped(app):
    seen = {}

    def skip(each):
        return ACK if each.channel == "inbox" and seen.setdefault(each.id, each.ref) != each.ref else None

    _on_receipt(skip)


def failure_taken_for_a_crash(app):
    crashed = Dead("crashed", "it killed its worker", "")
    _on_receipt(lambda each: crashed if each.channel == "plain" and each.attempt > 1 else None)


def delay_forgotten(app):
    _send_without(app, "delay")


def sent_outside_the_transaction(app):
    _send_without(app, "connection")


def _send_without(app, option):
    for name in "send", "send_many":
        _wrap(app, name, lambda real, *arguments, **keywords: real(*arguments, **keywords | {option: None}))


def full_without_a_limit(app):
    def refuse(real, channel, *arguments, **keywords):
        if "delay" in keywords:
            raise ChannelFull(f"{channel} is full")
        return real(channel, *arguments, **keywords)

    for name in "send", "send_many":
        _wrap(app, name, refuse)


def file_never_read_again(app):
    """A reload reports success, and keeps the old rules."""
    app.reread = lambda: app.config


def plain_messages_crawl(app):
    """A worker keeps making progress, but at a few messages a second."""

    def pause(real, channel, message):
        if channel == "plain":
            time.sleep(2)
        return real(channel, message)

    _wrap(handlers, "_work", pause)
