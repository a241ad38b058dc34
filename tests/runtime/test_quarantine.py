"""After crashes and outages, only a real culprit dies, and all else goes on."""

import asyncio
import threading
from collections import Counter

import pytest

from shunter import Message
from shunter.runtime import quarantine, trials
from shunter.runtime.trials import Judge, Trial, Verdict
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


def lose_leases(app, channel, count):
    """As if its messages had been in so many crashes."""
    with app.brokers.default.database.write() as session:
        session.run("UPDATE shunter_deliveries SET lost = :n WHERE channel = :name", n=count, name=channel)


@pytest.mark.parametrize("lost", [2, 3, 8])
def test_suspects_run_in_groups_that_grow_and_none_dies_for_lost_leases(make_app, lost):
    app, running, peaks = make_app(kfz={}), set(), []

    @app.handler("kfz", concurrency=200)
    async def handle(number: int):
        running.add(number)
        await asyncio.sleep(0.02)
        peaks.append(len(running))
        running.remove(number)

    app.send_many("kfz", range(count := 300 if lost < 8 else 24))
    lose_leases(app, "kfz", lost)
    assert app.run(until_idle=True)["done"] == count
    assert peaks[0] <= {2: 32, 3: 4, 8: 1}[lost] < max(peaks)


def test_a_message_that_loses_its_lease_without_end_spends_attempts(make_app):
    app = make_app(kfz={"max_attempts": 1})
    app.handler("kfz")(lambda claim: None)
    app.send("kfz", 1)
    lose_leases(app, "kfz", 25)
    assert app.run(until_idle=True) == {"dead": 1}
    assert ["lost its lease 25 times" in each.detail for each in app.dead_letters("kfz")] == [True]


def test_fresh_messages_and_other_channels_pass_a_suspect_and_doctor_names_it(make_app):
    app, go, handled = make_app(inbox={}, kfz={}, other={}), threading.Event(), []
    app.router("r", source="inbox", rules=[{"to": "other"}])
    app.handler("other")(lambda body: handled.append(body))

    @app.handler("kfz", concurrency=8)
    def handle(message: Message):
        go.wait() if message.lost else handled.append(message.body)

    app.send_many("kfz", range(5))
    lose_leases(app, "kfz", 4)
    with app.start():
        try:
            [finding] = eventually(app.doctor)
            assert (finding.kind, finding.channel) == ("quarantine", "kfz")
            app.send_many("kfz", range(50))
            app.send_many("inbox", range(50))
            eventually(lambda: len(handled) == 100)
        finally:
            go.set()


@pytest.mark.slow
def test_cut_connections_kill_no_message_whichever_worker_gets_it_next(make_app, rabbitmq_url):
    go, starts = threading.Event(), []
    with Proxy(rabbitmq_url) as proxy:
        apps = [make_app(proxy.url, kfz={}) for _ in range(4)]
        for app in apps:
            app.handler("kfz", concurrency=16)(lambda claim: starts.append(claim) or (go.wait() and None))
        apps[0].send("kfz", 1)
        workers = [app.start(grace=1) for app in apps]
        try:
            for cuts in range(10):
                eventually(lambda cuts=cuts: len(starts) > cuts)
                proxy.cut()
            go.set()
            eventually(lambda: any(worker.counts()["done"] for worker in workers))
        finally:
            go.set()
            for worker in workers:
                worker.close()
        assert apps[0].status()["kfz"].dead == 0


def test_a_trial_counts_as_a_crash_only_once_its_notice_stands_still(make_app, monkeypatch):
    monkeypatch.setattr(trials, "_RENEWAL_SECONDS", 0.01)
    monkeypatch.setattr(trials, "_WATCH_SECONDS", 1e9)
    app = make_app(kfz={})
    app.send("kfz", 1)
    broker, channel, [message] = app.brokers.default, app.brokers.channel("kfz"), app.peek("kfz")
    first, second, judge = Trial(broker, channel, message, 600), Trial(broker, channel, message, 600), Judge()
    assert judge.verdict(broker, channel, message) is Verdict.PENDING
    before = broker.notices(channel).items()
    eventually(lambda: not before & broker.notices(channel).items())
    monkeypatch.setattr(trials, "_WATCH_SECONDS", 0.0)
    assert judge.verdict(broker, channel, message) is Verdict.FIRST_TRIAL
    for trial in (first, second):
        trial.abandon()
        trial.end(wait=60)
    assert judge.verdict(broker, channel, message) is Verdict.GUILTY


def crash_on_trial(app, channel, times):
    broker, [message] = app.brokers.default, app.peek(channel)
    for _ in range(times):
        trial = Trial(broker, app.brokers.channel(channel), message, 600)
        trial.abandon()
        trial.end(wait=60)


def test_a_slow_suspect_is_not_blamed_for_what_starts_after_its_last_trial(make_app, monkeypatch):
    monkeypatch.setattr(quarantine, "_HOLD_BACK", 0.05)
    app, began, go, on_record = make_app(slow={}, other={}), threading.Event(), threading.Event(), []
    app.handler("slow")(lambda claim: began.set() or (go.wait() and None))

    @app.handler("other")
    def may_crash(claim):
        notices = app.brokers.default.notices(app.brokers.channel("slow"))
        on_record.append(sum(key.startswith("trial-") for key in notices))

    app.send("slow", 1)
    lose_leases(app, "slow", 5)
    crash_on_trial(app, "slow", 1)
    with app.start():
        try:
            eventually(began.is_set)
            app.send("other", 1)
            assert (eventually(lambda: on_record), app.status()["slow"].leased) == ([1], 1)
        finally:
            go.set()


def test_no_other_suspect_runs_while_a_culprit_is_being_judged(make_app, monkeypatch):
    monkeypatch.setattr(trials, "_WATCH_SECONDS", 0.5)
    monkeypatch.setattr(quarantine, "_TIME_TO_RETURN", 1e9)
    app, ran = make_app(kfz={}), []
    app.handler("kfz", concurrency=8)(ran.append)
    app.send("kfz", "culprit")
    crash_on_trial(app, "kfz", 2)
    app.send("kfz", "next culprit")
    lose_leases(app, "kfz", 6)
    with app.start():
        eventually(lambda: app.status()["kfz"].dead)
    assert (ran, [each.body for each in app.dead_letters("kfz")]) == ([], [b"culprit"])


def test_a_poller_gets_a_suspect_by_itself_and_only_one_that_never_comes_back_dies(make_app, monkeypatch):
    monkeypatch.setattr(trials, "_WATCH_SECONDS", 0.0)
    app, handled = make_app(kfz={"lease": "200ms"}), []
    app.send_many("kfz", range(3))
    lose_leases(app, "kfz", 8)
    while not app.status()["kfz"].dead or len(handled) < 2:
        with app.receive("kfz", max=10, wait="100ms") as messages:
            for message in messages:
                assert len(messages) == 1
                if message.body == b"1":
                    messages.close()  # As when the lease of an HTTP client runs out.
                    messages._held.clear()
                else:
                    handled.append(message.body)
    assert (sorted(handled), [each.body for each in app.dead_letters("kfz")]) == ([b"0", b"2"], [b"1"])


POISONED = """
    import asyncio, os, threading
    from shunter import App
    app = App("shunter.yaml")

    @app.handler("kfz", concurrency=200)
    async def handle(number: int):
        await asyncio.sleep(0.05)
        if number in (150, 151):
            os._exit(1)
        with open("finished", "a") as file:
            print(number, file=file)

    @app.handler("other")
    def endless(claim):
        threading.Event().wait()
    """


@pytest.mark.slow
@pytest.mark.parametrize("broker", ["sqlite", "rabbitmq"])
def test_only_the_culprits_die_beside_a_crowd_and_a_handler_that_never_ends(project, request, broker):
    url = request.getfixturevalue(f"{broker}_url")
    project.write("shunter.yaml", f"broker: {url}\nchannels: {{kfz: {{lease: 1s}}, other: {{lease: 1s}}}}")
    project.write("team.py", POISONED)
    app = project.app()
    app.send("other", {})
    app.send_many("kfz", range(600))
    worker, crashes = project.start("run", "team:app"), Counter()

    def is_over():
        nonlocal worker
        if worker.poll() is not None:
            crashes.update(["all"])
            worker = project.start("run", "team:app")
        return app.status()["kfz"].dead >= 2 and len(set(project.lines("finished"))) == 598

    eventually(is_over, timeout=240)
    assert sorted((each.reason, each.body) for each in app.dead_letters("kfz")) == [
        ("crashed", b"150"),
        ("crashed", b"151"),
    ]
    assert (app.status()["other"].dead, crashes["all"] <= 20) == (0, True)
