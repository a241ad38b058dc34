"""Each reason, from the failure to the redrive that mends it."""

import time
from dataclasses import dataclass

import pytest

from shunter import Reject
from shunter.deadletters import channels
from shunter.errors import ChannelFull, MessageTooLarge, UnknownChannel
from tests.deadletters.support import EACH, by_line, numbered, numbers, on, take
from tests.support.waiting import eventually


def only(app, channel, reason):
    [letter] = app.dead_letters(channel)
    assert (letter.reason, letter.channel) == (reason, channel)
    return letter


@on("sqlite", "rabbitmq")
def test_no_route_is_assigned_by_hand(anywhere):
    app = anywhere({"r": by_line(kfz="kfz")}, eingang=None, kfz=None)
    id = app.send("eingang", {"sparte": "boot"}, type="schaden", headers={"von": "portal"})
    app.run(until_idle=True)
    only(app, "eingang", "no-route")
    assert app.dead_letters("eingang").redrive("kfz").redriven == 1
    [message] = take(app, "kfz", 1)
    assert (message.id, message.body, message.type) == (id, b'{"sparte":"boot"}', "schaden")
    assert message.headers == {"von": "portal"}


def test_ambiguous_names_both_rules(on_sqlite):
    router = by_line(kfz="kfz")
    router["rules"].append({"name": "glas", "when": 'body.art == "glas"', "to": "hausrat"})
    app = on_sqlite({"r": router}, eingang=None, kfz=None, hausrat=None)
    app.send("eingang", {"sparte": "kfz", "art": "glas"})
    app.run(until_idle=True)
    detail = only(app, "eingang", "ambiguous").detail
    assert "kfz" in detail
    assert "glas" in detail


def test_invalid_keeps_its_bytes_and_is_corrected(on_sqlite):
    @dataclass
    class Claim:
        n: int

    app, seen = on_sqlite(kfz=None), []

    @app.handler("kfz")
    def handle(claim: Claim):
        seen.append(claim.n)

    app.send("kfz", b'{"n": \xff')
    app.run(until_idle=True)
    assert only(app, "kfz", "invalid").body == b'{"n": \xff'
    assert app.dead_letters("kfz").redrive(correct={"n": 7}).corrected == 1
    app.run(until_idle=True)
    assert seen == [7]


def test_no_receiver_stays_reachable_although_its_channel_is_gone(on_sql):
    app = on_sql({"r": by_line(kfz="kfz")}, eingang=None, kfz=None)
    elsewhere = on_sql(eingang=None)
    with pytest.raises(UnknownChannel):
        app.send("kzf", {})
    with app.start():
        channels.delete(app.brokers, "kfz")
        app.send("eingang", {"sparte": "kfz"})
        eventually(lambda: app.dead_letters("kfz").count())
    letters = elsewhere.dead_letters("kfz")
    only(elsewhere, "kfz", "no-receiver")
    assert [each.channel for each in letters.everywhere(elsewhere.brokers)] == ["kfz"]
    refused = letters.redrive()
    assert (refused.refused, refused.ok) == (1, False)
    app.apply()
    assert letters.redrive().redriven == 1


@pytest.mark.parametrize("attempts", [1, 3])
def test_failed_has_the_error_of_each_attempt(on_sqlite, attempts):
    app = on_sqlite(kfz={"max_attempts": attempts, "backoff": "1ms"})

    @app.handler("kfz")
    def handle(claim: dict):
        return claim["iban"]

    app.send("kfz", {})
    app.run(until_idle=True)
    letter = only(app, "kfz", "failed")
    assert letter.attempts == attempts
    assert [error.attempt for error in letter.errors] == list(range(1, attempts + 1))
    assert letter.cause.startswith("KeyError 'iban' in test_reasons.py:")
    assert "Traceback" in letter.detail


def test_rejected_is_not_retried(on_sqlite):
    app = on_sqlite(kfz=None)

    @app.handler("kfz")
    def handle(claim: dict):
        raise Reject("customer deleted")

    app.send("kfz", {})
    app.run(until_idle=True)
    letter = only(app, "kfz", "rejected")
    assert (letter.attempts, letter.detail) == (1, "customer deleted")


@pytest.mark.slow
def test_crashed_starts_afresh_after_a_redrive(project):
    project.write("shunter.yaml", "channels: {kfz: {lease: 1s}}")
    project.write(
        "worker.py",
        """
        import os
        from shunter import App

        app = App("shunter.yaml")

        @app.handler("kfz")
        def handle(claim: dict):
            os._exit(1)
        """,
    )
    app = project.app()
    app.send("kfz", {})
    eventually(lambda: project.run("run", "worker:app", "--until-idle") and app.status()["kfz"].dead)
    only(app, "kfz", "crashed")
    app.handler("kfz")(lambda claim: None)
    app.dead_letters("kfz").redrive()
    assert app.run(until_idle=True) == {"done": 1}


def test_expired_is_swept_from_an_unread_channel_and_gets_a_new_ttl(on_sql):
    app = on_sql({"r": by_line(kfz="kfz")}, eingang=None, kfz=None)
    app.send("kfz", {"n": 0})
    app.send("kfz", {"n": 1}, ttl="10ms")
    with app.start():
        eventually(lambda: app.status()["kfz"].dead)
    letter = only(app, "kfz", "expired")
    app.brokers.clock = lambda: letter.died_at + 3600
    app.dead_letters("kfz").redrive()
    assert [each.deadline for each in app.peek("kfz")] == [None, letter.died_at + 3600 + 0.01]


@on(*EACH)
def test_expired_reaches_no_handler_on_any_broker(anywhere):
    app, seen = anywhere(kfz=None), []
    app.handler("kfz")(lambda claim: seen.append(claim))
    app.send("kfz", {"n": 0}, ttl="1ms")
    app.send("kfz", {"n": 1})
    sent = time.time()
    eventually(lambda: time.time() > sent + 0.002)
    app.run(until_idle=True)
    assert (seen, only(app, "kfz", "expired").json()) == ([{"n": 1}], {"n": 0})


@on("sqlite", "postgres", "rabbitmq")
def test_too_large_is_refused_until_the_limit_is_raised(anywhere):
    app = anywhere({"r": by_line(kfz="kfz")}, eingang=None, kfz={"max_size": 30})
    claim = {"sparte": "kfz", "text": "x" * 30}
    with pytest.raises(MessageTooLarge):
        app.send("kfz", claim)
    app.send("eingang", claim)
    app.run(until_idle=True)
    letter = only(app, "kfz", "too-large")
    [why] = app.dead_letters("kfz").redrive().refusals
    assert "max_size" in why
    assert only(app, "kfz", "too-large") == letter
    assert anywhere(kfz=None).dead_letters("kfz").redrive().redriven == 1


def test_overflow_comes_back_as_far_as_there_is_room(on_sql):
    app = on_sql({"r": {"from": "eingang", "rules": [{"to": "kfz"}]}}, eingang=None, kfz={"max_length": 2})
    app.send_many("eingang", numbered(5))
    app.run(until_idle=True)
    with pytest.raises(ChannelFull):
        app.send("kfz", {})
    letters = app.dead_letters("kfz")
    assert [letter.reason for letter in letters] == ["overflow"] * 3
    assert numbers(take(app, "kfz", 2)) == [0, 1]
    foretold, balance = letters.redrive(dry_run=True), letters.redrive()
    assert (foretold.forecast, foretold.refusals) == ({"kfz": 2}, balance.refusals)
    assert (balance.redriven, balance.refused, numbers(letters)) == (2, 1, [4])


@on("sqlite", "rabbitmq")
def test_loop_runs_again_once_it_is_mended(anywhere):
    app, onward = anywhere(a=None, b=None, done=None), ["a"]
    app.route("a")(lambda message: "b")
    app.route("b")(lambda message: onward[0])
    app.send("a", {"n": 1})
    app.run(until_idle=True)
    assert "a -> b -> a" in only(app, "a", "loop").detail
    onward[0] = "done"
    app.dead_letters("a").redrive()
    app.run(until_idle=True)
    assert numbers(take(app, "done", 1)) == [1]


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError


@on(*EACH)
def test_no_error_text_can_make_the_failure_path_fail(anywhere):
    app, seen = anywhere(kfz={"max_attempts": 1}), []
    errors = {2: ValueError("a\0b\ud800c"), 4: ValueError("x" * 5_000_000), 6: Unspeakable()}

    @app.handler("kfz")
    def handle(claim: dict):
        if claim["n"] in errors:
            raise errors[claim["n"]]
        seen.append(claim["n"])

    app.send_many("kfz", numbered(10))
    app.run(until_idle=True)
    details = {each.json()["n"]: each.detail for each in app.dead_letters("kfz").where(reason="failed")}
    for n, expected in {2: "a\\x00b\\ud800c", 4: "characters cut", 6: "Unspeakable"}.items():
        assert expected in details[n]
        assert len(details[n]) < 20_000
    assert sorted(seen) == [0, 1, 3, 5, 7, 8, 9]


def test_a_copy_that_a_full_rabbitmq_queue_refuses_is_dead_as_overflow(open_app, rabbitmq_url):
    routers = {"r": {"from": "eingang", "rules": [{"to": "kfz"}]}}
    app = open_app(broker=rabbitmq_url, channels={"eingang": None, "kfz": {"max_length": 2}}, routers=routers)
    with pytest.raises(ChannelFull):
        eventually(lambda: not app.send("kfz", {"n": 0}))  # RabbitMQ may overshoot its limit.
    app.send("eingang", {"n": 1})
    app.run(until_idle=True)
    assert only(app, "kfz", "overflow").json() == {"n": 1}


@on("sqlite", "postgres", "rabbitmq")
def test_a_copy_that_its_destination_refuses_is_logged_and_counted(anywhere, caplog):
    router = {"from": "eingang", "rules": [{"to": ["small", "typed", "kfz"]}]}
    app = anywhere({"r": router}, eingang=None, small={"max_size": 2}, typed={"types": ["a"]}, kfz=None)
    app.send("eingang", {"n": 1})
    assert app.run(until_idle=True) == {"done": 1, "dead": 2}
    assert caplog.text.count('dead in "small" (too-large)') == 1
    assert caplog.text.count('dead in "typed" (invalid)') == 1
