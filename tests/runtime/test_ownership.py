"""Whose settings count when two apps, or two versions of one, declare the same channel."""

import logging

import pytest

from shunter import App, Message
from shunter.deadletters.audit import entries
from shunter.errors import ConfigError, InvalidMessage
from tests.support.waiting import eventually

LEDGER = "{fifo: true, on_exhausted: dead, max_size: 200 KiB}"
ROUTING = "routers: {r: {from: inbox, rules: [{to: ledger}]}}"


@pytest.fixture
def deploy(tmp_path, sqlite_url):
    """`deploy("a", settings)` is an app whose own rules file has these settings for "ledger"."""
    apps = []

    def make(name, ledger, *, url=sqlite_url, reads=True, more=""):
        file = tmp_path / f"{name}.yaml"
        file.write_text(
            f"broker: {url}\naccept_retention: true\nchannels:\n  inbox:\n  ledger: {ledger}\n{more}"
        )
        apps.append(app := App(file))
        app.seen = []
        if reads:

            @app.handler("ledger", concurrency=4)
            def book(message: Message):
                app.seen.append(message.body.decode())

        return app

    yield make
    for app in apps:
        app.close()


def stored(app, name="ledger"):
    declared = app.brokers.declared(name)
    return app.brokers.of(declared).stored_settings([declared])[name]


def restart(app):
    app.start().close()
    return stored(app)


def test_an_app_that_only_routes_into_a_channel_resets_nothing(deploy, broker_url):
    owner = deploy("a", LEDGER, url=broker_url)
    before = restart(owner)
    other = deploy("b", "", url=broker_url, reads=False, more=ROUTING)
    with other.start() as worker:
        other.send("inbox", "routed", group="g")
        eventually(lambda: worker.counts()["done"])
    [note] = other.apply()
    assert "fifo: true" in note
    assert stored(other) == before
    other.send_many("ledger", map(str, range(8)), group="g")
    assert other.status()["ledger"].ready == 9
    owner.run(until_idle=True)
    assert owner.seen == ["routed", *map(str, range(8))]


def test_the_app_that_came_first_resets_nothing_either(deploy):
    other = deploy("b", "", reads=False, more=ROUTING)
    other.apply()
    before = restart(deploy("a", LEDGER))
    assert (before.fifo, before.max_size) == (True, 204_800)
    other.apply()
    assert restart(other) == before


def test_a_sender_changes_what_it_states_and_no_retry_setting(deploy):
    restart(deploy("a", "{max_attempts: 9, max_size: 4 MiB}"))
    after = restart(deploy("b", "{ttl: 1h, max_attempts: 1}", reads=False, more=ROUTING))
    assert (after.ttl, after.max_size, after.max_attempts) == (3600, 4 * 2**20, 9)


def test_a_worker_that_only_routes_into_a_channel_takes_no_type_from_it(deploy):
    restart(deploy("a", "{types: [a, b]}"))
    assert restart(deploy("b", "{types: [a]}", reads=False, more=ROUTING)).types == ("a", "b")
    assert restart(deploy("b", "{types: [a, b, c]}", reads=False, more=ROUTING)).types == ("a", "b", "c")


def test_a_reader_goes_by_its_own_retry_settings(deploy):
    restart(deploy("a", "{max_attempts: 9}"))
    poller = deploy("b", "{max_attempts: 1}", reads=False)
    poller.send("ledger", "once")
    with poller.receive("ledger") as messages:
        messages.fail(None, ValueError())
    assert poller.status()["ledger"].dead == 1


def test_an_older_worker_runs_under_the_newer_settings_and_says_so(deploy, broker_url, caplog):
    old, new = deploy("old", "{types: [a]}", url=broker_url), deploy("new", "{types: [a, b]}", url=broker_url)
    restart(old)
    assert restart(new).types == restart(old).types == ("a", "b")
    assert "runs under its stored settings, version" in caplog.text
    old.send("ledger", "of the new type", type="b")
    old.run(until_idle=True)
    assert old.seen == ["of the new type"]


def test_doctor_names_a_file_that_is_not_in_force_until_apply_goes_back(deploy):
    old, new = deploy("old", "{types: [a]}"), deploy("new", "{types: [a, b]}")
    for app in (old, new, old):
        restart(app)
    [finding] = old.doctor()
    assert (finding.kind, "types: [a, b]" in finding.problem) == ("settings-differ", True)
    assert old.apply() == []
    assert (stored(old).types, old.doctor()) == (("a",), [])


def test_a_release_that_was_rolled_back_can_be_deployed_again(deploy):
    old, new = deploy("old", "{types: [a]}"), deploy("new", "{types: [a, b]}")
    for app in (old, new):
        restart(app)
    old.apply()
    assert restart(new).types == restart(old).types == ("a", "b")


def test_a_later_file_may_bring_back_earlier_settings(deploy, broker_url):
    first, second = deploy("v1", "", url=broker_url), deploy("v2", "{ttl: 1h}", url=broker_url)
    third = deploy("v3", "", url=broker_url, more="  archive:")
    assert [restart(app).ttl for app in (first, second, first, third, second)] == [
        None,
        3600,
        3600,
        None,
        None,
    ]


def test_a_file_that_an_earlier_release_stored_counts_as_older(deploy):
    old = deploy("old", "{types: [a]}")
    old.brokers.default.declare([old.config.channels["ledger"]], update=True)
    restart(deploy("new", "{types: [a, b]}"))
    assert restart(old).types == ("a", "b")


def test_apply_and_doctor_know_a_file_with_which_a_worker_has_read_the_channel(deploy):
    for app in (deploy("v1", ""), deploy("v2", "{ttl: 1h}")):
        restart(app)
    without_handlers = deploy("elsewhere", "", reads=False)
    assert [each.kind for each in without_handlers.doctor()] == ["settings-differ"]
    assert (without_handlers.apply(), stored(without_handlers).ttl) == ([], None)


def test_an_older_sender_does_not_undo_its_newer_self(deploy):
    def sender(size):
        return deploy(f"b{size}", f"{{max_size: {size}}}", reads=False, more=ROUTING)

    restart(sender(100))
    restart(sender(200))
    restart(deploy("a", "{max_size: 200, ttl: 1h}"))
    assert restart(sender(100)).max_size == 200


def test_workers_and_senders_that_were_running_take_up_a_new_type(deploy, broker_url):
    old = deploy("old", "{types: [a]}", url=broker_url, more=ROUTING)
    with old.start():
        old.send("ledger", "known", type="a")
        with pytest.raises(InvalidMessage):
            old.send("ledger", "early", type="b")
        old.send("inbox", "known too", type="a")
        eventually(lambda: len(old.seen) == 2)
        new = deploy("new", "{types: [a, b]}", url=broker_url)
        new.apply()
        new.send("inbox", "routed", type="b")
        eventually(lambda: len(old.seen) == 3)
        old.send("ledger", "sent", type="b")
        eventually(lambda: len(old.seen) == 4)
    assert old.status()["ledger"].dead == 0


def test_only_apply_turns_fifo_off(deploy, caplog):
    restart(deploy("a", "{fifo: true}"))
    edited = deploy("a", "{ttl: 1h}")
    after = restart(edited)
    assert (after.fifo, after.ttl) == (True, 3600)
    assert "a worker does not make this change (fifo: false)" in caplog.text
    edited.apply()
    assert not stored(edited).fifo


def test_a_worker_makes_no_queue_anew(deploy, rabbitmq_url):
    restart(deploy("a", "", url=rabbitmq_url))
    assert restart(deploy("a", "{max_length: 5}", url=rabbitmq_url)).max_length is None
    with pytest.raises(ConfigError, match="shunter apply"):
        deploy("a", LEDGER, url=rabbitmq_url).start()


def test_apply_takes_back_what_this_file_alone_stated_or_what_it_is_told_to(deploy):
    deploy("a", "{ttl: 1h}", reads=False).apply()
    edited = deploy("a", "", reads=False)
    assert (edited.apply(), stored(edited).ttl) == ([], None)
    restart(deploy("reader", "{ttl: 2h}"))
    assert "--reset ledger" in edited.apply()[0]
    assert (edited.apply(reset=["ledger"]), stored(edited).ttl) == ([], None)


def test_the_command_prints_what_it_keeps_on_a_line_of_its_own(deploy, project, sqlite_url):
    restart(deploy("reader", "{ttl: 2h}"))
    project.write("shunter.yaml", f"broker: {sqlite_url}\nchannels: {{ledger: }}")
    declared, kept = project.run("apply").stdout.splitlines()
    assert (declared, "shunter apply --reset ledger" in kept) == ("Declared 1 channel.", True)


def test_each_change_of_settings_is_logged_and_audited_with_its_version(deploy, caplog):
    caplog.set_level(logging.INFO, "shunter")
    restart(deploy("a", ""))
    app = deploy("a", "{ttl: 1h, lease: 1m}")
    restart(app)
    restart(app)
    change = "version 2: ttl: none -> 1h; lease: 30s -> 1m"
    assert [(each.act, each.detail) for each in entries(app.brokers, "ledger")] == [("settings", change)]
    assert caplog.text.count(change) == 1


def test_a_change_that_loses_a_race_is_made_again_on_top(deploy, monkeypatch):
    restart(deploy("a", ""))
    slow, quick = (deploy(*each, reads=False) for each in [("b", "{ttl: 1h}"), ("c", "{max_size: 100}")])
    declare, races = slow.brokers.default.declare, [quick.apply]

    def after_the_other(channels, update):
        if channels[0].ttl and races:
            races.pop()()
        declare(channels, update=update)

    monkeypatch.setattr(slow.brokers.default, "declare", after_the_other)
    slow.apply()
    assert (stored(slow).ttl, stored(slow).max_size) == (3600, 100)


def test_doctor_names_messages_that_a_change_of_broker_left_behind(deploy, tmp_path):
    more = f"brokers: {{far: 'sqlite:///{tmp_path}/far.db'}}"
    deploy("a", "", more=more).send("ledger", "left")
    moved = deploy("a", "{broker: far}", more=more)
    moved.apply()
    assert [(each.kind, each.channel) for each in moved.doctor()] == [("stranded", "ledger")]
