"""A reload is checked whole and swapped last, and none is missed."""

import os
import signal

import pytest

from shunter.deadletters.audit import entries
from shunter.errors import ConfigError
from shunter.runtime.reloading import FileWatch
from tests.support.waiting import eventually


def test_a_change_is_reported_once_and_only_when_the_writing_has_ended(tmp_path):
    path = tmp_path / "shunter.yaml"
    path.write_text("old")
    watch = FileWatch(str(path))
    assert not watch.has_changed()
    for text in ("half", "half and the rest"):
        path.write_text(text)
        assert not watch.has_changed()
    assert [watch.has_changed(), watch.has_changed()] == [True, False]


RULES = """
brokers: {far: "sqlite:///far.db"}
channels:
  inbox: {}
  kfz: {}
routers:
  r:
    from: inbox
    rules: [{when: body.n >= 0, to: kfz}]
    examples: [{body: {n: 1}, to: kfz}]
"""
REFUSED = {
    "example": RULES.replace(">= 0", "< 0"),
    "broker": RULES.replace("inbox: {}", "inbox: {broker: far}"),
    "condition": RULES.replace("kfz: {}", "kfz: {types: [none]}").replace(">= 0", ">= "),
    "setting": RULES.replace("kfz: {}", "kfz: {types: [none]}").replace("inbox: {}", "inbox: {queue: q}"),
    "fifo": RULES.replace("kfz: {}", "kfz: {fifo: true}").replace(
        "inbox: {}", "inbox: {fifo: true, ttl: 1ms}"
    ),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_nothing_that_runs_ever_sees_a_reload_that_is_refused(project, caplog, monkeypatch, fault):
    project.write("shunter.yaml", RULES)
    app, adopted = project.app(), []
    with app.start(watch=True) as worker:
        app.send("kfz", {})
        before = app.brokers.default.stored_settings(list(app.config.channels.values()))
        monkeypatch.setattr(type(app.brokers), "__setattr__", lambda _, *pair: adopted.append(pair))
        project.write("shunter.yaml", REFUSED[fault])
        eventually(lambda: "NOT RELOADED" in caplog.text)
        monkeypatch.undo()
        app.send("inbox", {"n": 1})
        eventually(lambda: worker.counts() == {"done": 1})
    assert adopted == []
    assert app.brokers.default.stored_settings(list(app.config.channels.values())) == before


def test_rules_that_fail_their_examples_neither_start_nor_apply(project):
    project.write("shunter.yaml", REFUSED["example"])
    for act in (project.app().start, project.app().apply):
        with pytest.raises(ConfigError, match=r"shunter.yaml:10: an example"):
            act()


def test_a_reload_keeps_the_counts_and_is_audited_with_its_version(project):
    project.write("shunter.yaml", RULES)
    app = project.app()
    with app.start(watch=True) as worker:
        app.send_many("inbox", [{"n": 1}] * 3)
        eventually(lambda: worker.counts() == {"done": 3})
        old = worker.report().channels["inbox"].version
        project.write("shunter.yaml", RULES.replace("inbox: {}", "inbox: {lease: 1m}").replace(">= 0", "> 0"))
        eventually(lambda: len(entries(app.brokers, "inbox")) == 2)
        reading = worker.report().channels["inbox"]
        assert worker.counts() == reading.counts == {"done": 3}
    assert [(each.act, each.detail) for each in entries(app.brokers, "inbox")] == [
        ("rules", f"version {reading.version}, in place of {old}"),
        ("settings", "version 2: lease: 30s -> 1m"),
    ]


def test_a_change_between_reading_the_file_and_starting_is_not_missed(project):
    project.write("shunter.yaml", RULES)
    app = project.app()
    project.write("shunter.yaml", RULES.replace("inbox: {}", "inbox: {lease: 1m}"))
    with app.start(watch=True):
        eventually(lambda: app.config.channels["inbox"].lease == 60)


SLOW_TO_START = """
    import multiprocessing, os, time
    from shunter import App
    app = App("shunter.yaml")
    if multiprocessing.parent_process() or os.path.exists("alone"):
        with open("started", "a") as file:
            print(os.getpid(), file=file)
        while not os.path.exists("go"):
            time.sleep(0.01)
    """


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--workers", "1")])
def test_a_reload_that_is_asked_for_during_the_start_is_made(project, options):
    project.write("shunter.yaml", RULES)
    project.write("team.py", SLOW_TO_START)
    project.write("other" if options else "alone", "")
    command = project.start("run", "team:app", *options)
    eventually(lambda: project.lines("started"))
    project.write("shunter.yaml", RULES.replace(">= 0", "> 0"))
    command.send_signal(signal.SIGHUP)
    project.write("go", "")
    eventually(lambda: "the rules were reloaded" in project.log())


@pytest.mark.slow
@pytest.mark.parametrize("refused", ["channels: [", REFUSED["broker"]], ids=["broken", "broker"])
def test_a_worker_that_dies_after_a_refused_reload_comes_back_on_the_rules_that_ran(project, refused):
    project.write("shunter.yaml", RULES.replace(">= 0", "== 1"))
    project.write("team.py", SLOW_TO_START)
    project.write("go", "")
    app, command = project.app(), project.start("run", "team:app", "--workers", "2")
    eventually(lambda: project.log().count("reading") == 2)
    for text, logged in ((RULES, "rules were reloaded"), (refused, "NOT RELOADED")):
        project.write("shunter.yaml", text)
        command.send_signal(signal.SIGHUP)
        eventually(lambda logged=logged: project.log().count(logged) == 2)
    for kills, pid in enumerate(project.lines("started"), 1):
        os.kill(int(pid), signal.SIGKILL)
        eventually(lambda kills=kills: project.log().count("NOT RELOADED") == 2 + kills)
    app.send("inbox", {"n": 2})
    eventually(lambda: app.status()["kfz"].ready == 1)
    assert command.poll() is None
