"""Two versions of a worker side by side: nothing dies while the other would take it."""

from dataclasses import dataclass
from typing import Literal

import pytest

from tests.support.waiting import eventually


def worker_for(make_app, url, types, handled, **settings):
    app = make_app(url, kfz=settings)
    app.handler("kfz", type=types)(lambda number: handled.append(number))
    return app


@pytest.mark.parametrize("settings", [{}, {"fifo": True, "on_exhausted": "dead"}], ids=["plain", "fifo"])
def test_a_new_type_is_left_for_the_new_worker_and_an_unknown_one_dies(make_app, broker_url, settings):
    handled = []
    old = worker_for(make_app, broker_url, ["a"], handled, **settings)
    new = worker_for(make_app, broker_url, ["a", "b"], handled, **settings)
    with old.start(), new.start():
        for number in range(12):
            old.send("kfz", number, type="ab"[number % 2])
        old.send("kfz", 99, type="unknown")
        eventually(lambda: len(handled) == 12 and old.status()["kfz"].dead)
    assert (handled if settings else sorted(handled)) == list(range(12))
    assert [(each.body, each.reason, each.attempts) for each in old.dead_letters("kfz")] == [
        (b"99", "no-receiver", 0)
    ]


def test_nothing_is_left_for_a_worker_that_has_stopped(make_app, sqlite_url):
    worker_for(make_app, sqlite_url, ["a", "b"], []).start().close()
    old = worker_for(make_app, sqlite_url, ["a"], [])
    old.send("kfz", 1, type="b")
    assert old.run(until_idle=True) == {"dead": 1}


def test_a_body_that_fits_only_the_new_annotation_is_left_for_it(make_app):
    def version(kinds):
        @dataclass
        class Claim:
            kind: kinds

        def assess(claim: Claim):
            handled.append(claim.kind)

        app = make_app(kfz={})
        app.handler("kfz")(assess)
        return app

    handled, old, new = [], version(Literal["car"]), version(Literal["car", "boat"])
    with old.start() as first, new.start() as second:
        second.pumps["kfz"].stage.room = lambda: 0  # So that the old one is sure to meet the message.
        old.send("kfz", {"kind": "boat"})
        eventually(lambda: first.counts()["returned"])
        del second.pumps["kfz"].stage.room
        eventually(lambda: handled == ["boat"])


@pytest.mark.parametrize("unmatched", ["dead", "drop"])
def test_what_only_the_new_rules_route_is_left_for_them(make_app, unmatched):
    def version(*types):
        app = make_app(inbox={}, kfz={})
        rule = {"when": f"type in {list(types)}", "to": "kfz"}
        app.router("r", source="inbox", rules=[rule], unmatched=unmatched)
        return app

    old, new = version("a"), version("a", "b")
    with old.start() as first, new.start() as second:
        second.pumps["inbox"].stage.room = lambda: 0
        old.send_many("inbox", range(40), type="b")
        eventually(lambda: first.counts()["returned"] >= 40)
        del second.pumps["inbox"].stage.room
        eventually(lambda: old.status()["kfz"].ready == 40)
    assert old.status()["inbox"].dead == 0
