"""Handlers, workers and signals, as real processes."""

import os
import signal
from collections import Counter

import pytest

from tests.support.waiting import eventually

PRELUDE = """
import os, time
from shunter import App, Message
app = App("shunter.yaml")

def note(name, text):
    with open(name, "a") as file:
        print(text, file=file)

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


@pytest.fixture
def given(project):
    def set_up(settings, count, handlers, url="sqlite:///shunter.db"):
        project.write("shunter.yaml", f"broker: {url}\nchannels:\n  kfz: {settings}\n  other:\n")
        project.write("handlers.py", handlers)
        project.write("team.py", PRELUDE + (project.folder / "handlers.py").read_text())
        app = project.app()
        app.send_many("kfz", range(count))
        return app

    return set_up


WAITING = """
    @app.handler("kfz", concurrency=2)
    def handle(number: int):
        note("started", f"{os.getpid()} {number}")
        wait_for("go")
        note("finished", number)
    """


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_lets_running_handlers_finish_and_costs_the_rest_nothing(project, given, number):
    app = given("{max_attempts: 1}", 100, WAITING)
    worker = project.start("run", "team:app")
    eventually(lambda: len(project.lines("started")) == 2)
    worker.send_signal(number)
    eventually(lambda: "stopping" in project.log())
    project.write("go", "")
    assert worker.wait() == 0
    assert sorted(project.lines("finished")) == ["0", "1"]
    assert [(each.attempt, each.lost) for each in app.peek("kfz")] == [(1, 0)] * 98


def test_a_fifo_handler_that_outlasts_the_grace_period_goes_back_as_the_process_ends(project, given):
    app = given("{fifo: true, lease: 1h}", 2, WAITING)
    worker = project.start("run", "team:app", "--grace", "10ms")
    eventually(lambda: project.lines("started"))
    worker.terminate()
    assert worker.wait() == 0
    eventually(lambda: [(each.attempt, each.lost) for each in app.peek("kfz")] == [(1, 0)] * 2)


def test_a_handler_that_outlasts_the_grace_period_spends_no_attempt(project, given):
    app = given("{max_attempts: 1}", 2, WAITING)
    worker = project.start("run", "team:app", "--grace", "10ms")
    eventually(lambda: len(project.lines("started")) == 2)
    worker.terminate()
    assert worker.wait() == 0
    assert [(each.attempt, each.lost) for each in app.peek("kfz")] == [(1, 0)] * 2


@pytest.mark.parametrize("broker", ["sqlite", "rabbitmq"])
def test_a_message_that_kills_its_worker_dies_alone(project, given, request, broker):
    handlers = """
        @app.handler("kfz", concurrency=4)
        def handle(number: int, message: Message):
            if number == 25:
                os._exit(1)
            note("finished", f"{number} {message.attempt}")
        """
    app = given("{lease: 500ms, max_attempts: 1}", 50, handlers, request.getfixturevalue(f"{broker}_url"))
    crashes = 0
    while project.run("run", "team:app", "--until-idle").returncode:
        crashes += 1
        assert crashes <= 8
    assert set(project.lines("finished")) == {f"{number} 1" for number in range(50) if number != 25}
    assert [(each.reason, each.body) for each in app.dead_letters("kfz")] == [("crashed", b"25")]


def test_leases_renew_under_a_busy_handler_so_each_message_runs_once(project, given):
    handlers = """
        @app.handler("kfz", concurrency=2)
        def handle(number: int):
            note("started", number)
            until = time.monotonic() + 5
            while time.monotonic() < until:
                pass
        """
    given("{lease: 2s}", 3, handlers)
    workers = [project.start("run", "team:app", "--until-idle") for _ in range(2)]
    assert [worker.wait() for worker in workers] == [0, 0]
    assert sorted(project.lines("started")) == ["0", "1", "2"]


def test_two_workers_share_slow_messages_evenly(project, given):
    handlers = """
        @app.handler("kfz")
        def handle(number: int):
            note("started", os.getpid())
            time.sleep(0.2)
            wait_for(f"go{number // 2}")
        """
    given("{}", 10, handlers)
    supervisor = project.start("run", "team:app", "--workers", "2", "--until-idle")
    for pair in range(5):
        eventually(lambda pair=pair: len(project.lines("started")) == 2 * pair + 2)
        project.write(f"go{pair}", "")
    assert supervisor.wait() == 0
    assert list(Counter(project.lines("started")).values()) == [5, 5]


def test_a_process_pool_survives_crashes_and_enforces_timeouts(project, given):
    handlers = """
        @app.handler("kfz", pool="process", concurrency=2, timeout="3s")
        def handle(number: int):
            note("started", number)
            if number == 1:
                import ctypes
                ctypes.string_at(0)
            while number == 2:
                time.sleep(1)
            1 / number
        """
    app = given("{max_attempts: 1}", 20, handlers)
    assert project.json("run", "team:app", "--until-idle")["new_dead"] == {"kfz": 3}
    assert {each.body: each.cause.split(" in ")[0] for each in app.dead_letters("kfz")} == {
        b"0": "ZeroDivisionError",
        b"1": "it killed its worker",
        b"2": "TimeoutError",
    }
    assert Counter(map(int, project.lines("started"))) == {**dict.fromkeys(range(20), 1), 1: 3}


def test_the_supervisor_replaces_a_dead_worker_and_passes_a_stop_on(project, given):
    app = given("{lease: 1s}", 2, WAITING)
    supervisor = project.start("run", "team:app", "--workers", "1")
    eventually(lambda: len(project.lines("started")) == 2)
    os.kill(int(project.lines("started")[0].split()[0]), signal.SIGKILL)
    eventually(lambda: len(project.lines("started")) == 4)
    supervisor.terminate()
    project.write("go", "")
    assert supervisor.wait() == 0
    assert (sorted(project.lines("finished")), app.status()["kfz"].ready) == (["0", "1"], 0)


def test_no_exit_code_of_a_handler_ends_the_supervisor(project, given):
    handlers = """
        @app.handler("kfz")
        def handle(message: Message):
            if not message.lost:
                os._exit(2)
        """
    app = given("{lease: 500ms}", 1, handlers)
    assert project.run("run", "team:app", "--workers", "1", "--until-idle").returncode == 0
    assert list(app.peek("kfz")) == []


def test_workers_that_cannot_reach_their_broker_at_start_exit_with_1(project, given):
    given("{}", 0, WAITING)
    project.write("broken.db", "This is no database. " * 100)
    project.write("shunter.yaml", "broker: sqlite:///broken.db\nchannels: [kfz]")
    assert project.start("run", "team:app", "--workers", "2").wait(60) == 1


def test_what_a_handler_prints_in_its_own_process_is_not_lost(project, given, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    handlers = """
        @app.handler("kfz", pool="process")
        def handle(number: int):
            print("assessed", number)
        """
    given("{}", 1, handlers)
    assert "assessed 0" in project.run("run", "team:app", "--until-idle").stdout


def test_a_process_that_a_handler_forks_can_be_terminated(project, given):
    handlers = """
        import multiprocessing

        def linger():
            note("lingering", "")
            time.sleep(10)

        @app.handler("kfz")
        def handle(number: int):
            child = multiprocessing.get_context("fork").Process(target=linger)
            child.start()
            wait_for("lingering")
            child.terminate()
            child.join()
            note("code", child.exitcode)
        """
    given("{}", 1, handlers)
    project.run("run", "team:app", "--until-idle")
    assert project.lines("code") == [str(-signal.SIGTERM)]


def test_a_worker_whose_own_thread_dies_exits_instead_of_idling(project, given):
    handlers = """
        from shunter.runtime.worker import Worker
        Worker._keep_leases = lambda self, broker: 1 / 0
        app.handler("kfz")(lambda number: None)
        """
    given("{}", 0, handlers)
    done = project.run("run", "team:app")
    assert done.returncode == 1
    assert "one of its threads died" in done.stderr


@pytest.mark.parametrize("options", [(), ("--workers", "2")])
def test_a_wrong_set_up_exits_with_2(project, given, options):
    given("{}", 0, WAITING)
    done = project.run("run", "team:app", "--only", "kfs", *options)
    assert (done.returncode, 'Did you mean "kfz"' in done.stderr) == (2, True)


def test_an_app_survives_a_fork(make_app, sql_url):
    app = make_app(sql_url, kfz={})
    app.send("kfz", "before")
    if (child := os.fork()) == 0:
        try:
            app.send("kfz", "child")
            app.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    app.send("kfz", "after")
    assert [each.body for each in app.peek("kfz")] == [b"before", b"child", b"after"]
