"""Several apps on one broker, and several brokers in one app."""

import json
import socket
from pathlib import Path

import pytest

from shunter.brokers import registry
from shunter.deadletters import channels
from shunter.errors import InvalidMessage, UnknownChannel
from shunter.operations.doctor import doctor_of, examine
from shunter.parcels import new_parcels
from tests.deadletters.support import bury, numbered, shunter


@pytest.fixture(params=["rabbitmq", "sqs"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **keys: Path("shunter.yaml").write_text(json.dumps(keys))


def test_another_apps_dead_letters_are_read_but_never_collected(open_app, url, tmp_path):
    ours, theirs = (
        open_app(broker=url, store=f"sqlite:///{tmp_path}/{name}.db", channels={name: {}}) for name in "ab"
    )
    ids = bury(theirs, "b", numbered(1))
    assert [letter.id for letter in ours.dead_letters("b")] == ids
    assert [letter.id for letter in theirs.dead_letters("b")] == ids


def test_an_undeclared_channel_is_shown_but_not_watched(open_app, rabbitmq_url, rules):
    ours, theirs = (open_app(broker=rabbitmq_url, channels={name: {}}) for name in "ab")
    bury(theirs, "b", numbered(1))
    assert not doctor_of(ours.brokers).look(ours.brokers)[0].dead()
    bare = open_app(broker=rabbitmq_url)
    assert doctor_of(bare.brokers).look(bare.brokers)[0].dead() == {"b": 1}
    rules(broker=rabbitmq_url, channels={"a": {}})
    assert "not in the rules file" in shunter("status")
    assert '"b" holds 1 message' in shunter("doctor")


def test_an_idle_run_counts_only_its_own_dead_letters(open_app, rabbitmq_url, rules, monkeypatch):
    theirs = open_app(broker=rabbitmq_url, channels={"b": {}})
    rules(broker=rabbitmq_url, channels={"a": {}})
    monkeypatch.setattr("shunter.cli.run.log_to_stderr", lambda as_json: None)
    monkeypatch.setattr("shunter.cli.run.Job.work", lambda job, app, early: bury(theirs, "b", numbered(1)))
    assert "0 new dead letters" in shunter("run", "--until-idle")


def test_a_declared_channel_without_its_queue_is_reported(open_app, url, rules):
    app = open_app(broker=url, channels={"kfz": {}})
    assert not examine(app.brokers)
    channels.delete(open_app(broker=url).brokers, "kfz")
    assert [(each.kind, each.channel) for each in examine(app.brokers)] == [("missing-queue", "kfz")]
    [error] = app.brokers.default.send(
        app.config.channels["kfz"], new_parcels([1], 0.0, *[None] * 5)
    ).values()
    assert isinstance(error, UnknownChannel)
    assert "has no queue" in str(error)
    rules(broker=url, channels={"kfz": {}})
    assert "no queue" in shunter("status")


@pytest.fixture
def down_url():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        yield f"amqp://127.0.0.1:{refusing.getsockname()[1]}"


def test_status_shows_the_rest_while_one_broker_is_down(sqlite_url, down_url, rules):
    rules(broker=sqlite_url, brokers={"bus": down_url}, channels={"kfz": {}, "fern": {"broker": "bus"}})
    output = shunter("status", code=1)
    assert "kfz" in output
    assert 'Cannot read "fern"' in output


def test_check_refuses_what_the_broker_would_unless_its_driver_is_absent(down_url, rules, monkeypatch):
    rules(broker=down_url, channels={"kfz": {"fifo": True}})
    assert "on_exhausted" in shunter("check", code=2)
    monkeypatch.setattr(registry, "find_spec", lambda driver: None)
    shunter("check")


def test_discarding_a_ref_that_does_not_exist_fails(sqlite_url, rules):
    rules(broker=sqlite_url, channels={"kfz": {}})
    shunter("apply")
    assert "no such dead letter" in shunter("dead", "discard", "kfz", "--ref", "7", "--yes", code=1)


def test_a_message_without_a_type_is_told_so(make_app):
    with pytest.raises(InvalidMessage, match="this message has none"):
        make_app(kfz={"types": ["schaden"]}).send("kfz", 1)
