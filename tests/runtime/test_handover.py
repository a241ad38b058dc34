"""Two versions of a worker side by side: nothing dies while the other would take it."""

from dataclasses import dataclass
from typing import Literal

import pytest

from shunter.runtime import presence
from shunter.runtime.presence import Presence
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


def test_a_version_that_restarts_beside_another_keeps_its_messages(make_app, broker_url, monkeypatch):
    monkeypatch.setattr(presence, "TIME_TO_COME_BACK", 3600)
    handled = []
    old, new = (worker_for(make_app, broker_url, types, handled) for types in (["a"], ["a", "b"]))
    with old.start() as worker:
        new.start().close()
        old.send("kfz", 1, type="b")
        eventually(worker.counts)
        with new.start():
            eventually(lambda: handled or old.status()["kfz"].dead)
    assert handled == [1]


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


def lapse(app, worker):
    """As an outage of the broker would, until that worker has reconnected."""
    app.brokers.default.post_notice(f"worker-{worker}", {app.brokers.channel("inbox"): "lapsed"}, 0)


@pytest.mark.parametrize("old_worker", ["reconnects", "starts"])
def test_nothing_is_dropped_after_an_outage_before_the_new_worker_is_back(
    make_app, broker_url, monkeypatch, old_worker
):
    monkeypatch.setattr(presence, "TIME_TO_COME_BACK", 1e9)
    old = make_app(broker_url, inbox={}, kfz={})
    old.router("r", source="inbox", rules=[{"when": "type == 'a'", "to": "kfz"}], unmatched="drop")
    old.apply()
    new = Presence(old.brokers.default, "new")
    new.announce({old.brokers.channel("inbox"): "2"})
    new.renew_lasting()
    if old_worker == "starts":
        lapse(old, "new")
    with old.start() as worker:
        if old_worker == "reconnects":
            [own] = worker._presences.values()
            own._steady_since = own._posted_at = -1e10
            lapse(old, "new")
        old.send("inbox", 1, type="b")
        eventually(worker.counts)
        assert worker.counts().keys() == {"returned"}


def test_a_worker_that_was_killed_is_waited_for_only_once(make_app, broker_url, monkeypatch):
    app = make_app(broker_url, inbox={})
    app.apply()
    broker, inbox = app.brokers.default, app.brokers.channel("inbox")
    killed, first, second = (Presence(broker, name) for name in ("killed", "first", "second"))
    killed.announce({inbox: "2"})
    killed.renew_lasting()
    lapse(app, "killed")
    assert first.others(inbox) == {"2"}
    monkeypatch.setattr(presence, "TIME_TO_COME_BACK", -1.0)
    first.announce({inbox: "1"})
    assert (first.others(inbox), second.others(inbox)) == (set(), {"1"})


def test_a_worker_leaves_a_lasting_notice_and_takes_both_down_when_it_stops_alone(make_app, broker_url):
    app = worker_for(make_app, broker_url, ["a"], [])

    def kinds():
        return {key.partition("-")[0] for key in app.brokers.default.notices(app.brokers.channel("kfz"))}

    with app.start():
        eventually(lambda: kinds() == {"worker", "started"})
    assert kinds() == set()


ROUTED_BY_A_TABLE = """
    from shunter import App
    from kinds import KINDS
    app = App("shunter.yaml")

    @app.route("inbox")
    def choose(kind: str):
        return KINDS.get(kind)
    """


@pytest.mark.slow
def test_a_change_in_any_module_of_the_program_makes_another_version(project):
    project.write("shunter.yaml", "channels: {inbox: , kfz: }")
    project.write("team.py", ROUTED_BY_A_TABLE)
    app = project.app()
    for number, kinds in enumerate([{}, {"boat": "kfz"}], 1):
        project.write("kinds.py", f"KINDS = {kinds}")
        project.start("run", "team:app")
        eventually(lambda number=number: project.log().count("choose") == number)
    app.send_many("inbox", ["boat"] * 200)
    eventually(lambda: app.status()["kfz"].ready + app.status()["inbox"].dead == 200)
    assert app.status()["inbox"].dead == 0
    assert len(Presence(app.brokers.default, "onlooker").others(app.brokers.channel("inbox"))) == 2
