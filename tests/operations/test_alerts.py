import logging
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shunter.operations import alerts
from shunter.operations.alerts import Alarm
from shunter.operations.doctor import Trouble, examine
from shunter.operations.targets import Item, payload
from shunter.web import vigil
from shunter.web.tokens import Tokens
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

LEAP = 301  # Past any pause between two rounds.


class Rounds:
    """Each call is a round of alerts, some time after the last."""

    def __init__(self, app):
        self._ahead = 0
        self._alarm = Alarm(app.brokers)
        app.brokers.clock = lambda: time.time() + self._ahead

    def __call__(self, later=LEAP):
        self._ahead += later
        return self._alarm.round()


@pytest.fixture
def quick_rounds(monkeypatch):
    monkeypatch.setattr(alerts, "ROUND_SECONDS", 0.01)
    monkeypatch.setattr(alerts, "_SHARE_OF_A_CORE", 1.0)


def failing(system, **keys):
    app = system(kfz={"max_attempts": 1}, **keys)

    @app.handler("kfz")
    def handle(claim):
        raise (OSError if claim == 0 else ValueError)("Frau Muster")

    return app


def test_a_flood_makes_one_alert_a_new_cause_another_and_the_cure_a_last(system, sql_url, webhook):
    app = failing(system, broker=sql_url, alerts={"webhook": webhook.url})
    next_round = Rounds(app)
    for _ in range(2):
        app.send_many("kfz", [{"iban": "DE02"}] * 500)
        app.run(until_idle=True)
        next_round()
    [post] = webhook.posts
    assert "500 failed (ValueError in test_alerts.py:" in post["text"]
    assert "Muster" not in str(post)
    assert "DE02" not in str(post)
    app.send("kfz", 0)
    app.run(until_idle=True)
    next_round()
    assert "OSError" in webhook.posts[1]["text"]
    app.dead_letters("kfz").discard()
    next_round()
    next_round()
    assert webhook.news() == [[(state, "dead-letters")] for state in ("new", "ongoing", "resolved")]


def test_a_missing_key_is_named_only_if_the_code_spells_it(system, webhook):
    app = system(kfz={"max_attempts": 1}, alerts={"webhook": webhook.url})
    app.handler("kfz")(lambda claim: {}[claim["surname"]])
    app.send_many("kfz", [{}, {"surname": "Muster"}])
    app.run(until_idle=True)
    Rounds(app)()
    assert "2 dead letters" in webhook.posts[0]["text"]
    assert "KeyError 'surname'" in webhook.posts[0]["text"]
    assert "Muster" not in str(webhook.posts)


def test_text_and_body_come_on_request_and_stay_text(system, webhook):
    app = failing(system, alerts={"webhook": webhook.url, "include_text": True, "include_body": True})
    app.send("kfz", {"note": "<!channel>"})
    app.run(until_idle=True)
    Rounds(app)()
    assert "Frau Muster" in webhook.posts[0]["text"]
    assert "&lt;!channel&gt;" in webhook.posts[0]["text"]


def test_an_alert_repeats_escalates_and_is_resolved_for_all_who_heard(system, webhook, mailbox):
    targets = [webhook.url, {"email": "leitung@example.org", "after": "90m"}]
    app = system(alerts={"to": targets, "smtp": mailbox.url, "from": "shunter@example.org"})
    next_round = Rounds(app)
    app.pause("kfz")
    for minutes, posts, mails in [(0, 1, 0), (50, 1, 0), (11, 2, 0), (30, 2, 1), (10, 2, 1)]:
        assert next_round(60 * minutes) == []
        assert (len(webhook.posts), len(mailbox)) == (posts, mails)
    app.resume("kfz")
    next_round()
    assert webhook.news() == [[(state, "paused")] for state in ("new", "ongoing", "resolved")]
    assert [mail["Subject"] for mail in mailbox] == [
        "Shunter: paused in kfz",
        "Shunter: resolved: paused in kfz",
    ]
    assert "shunter resume kfz" in mailbox[0].get_content()


def test_several_processes_send_each_alert_once(system, sql_url, webhook):
    apps = [system(sql_url, alerts={"webhook": webhook.url}) for _ in range(4)]
    apps[0].pause("kfz")
    Rounds(system(sql_url))()  # One that only logs must not take their turn.
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda app: Alarm(app.brokers).round(), apps))
    Rounds(apps[1])()
    assert webhook.news() == [[("new", "paused")]]


def test_a_failing_webhook_is_a_finding_is_tried_again_and_keeps_its_secret(system, webhook, caplog):
    caplog.set_level(logging.DEBUG)
    app, other = (system(alerts={"webhook": webhook.url}) for _ in range(2))
    next_round, webhook.status = Rounds(app), 500
    app.pause("kfz")
    next_round()
    [trouble] = [each for each in examine(other.brokers) if each.kind == "alert-failing"]
    assert "status 500" in trouble.problem
    webhook.status = 200
    app.resume("kfz")
    assert next_round() == []
    assert examine(other.brokers) == []
    assert webhook.news() == [[("new", "alert-failing")]]
    assert "geheim" not in caplog.text + str(trouble) + str(app.brokers.store.records.read("alerts"))


def test_a_wrong_mail_password_is_told_to_the_other_target_and_shown_nowhere(
    system, webhook, mailbox, caplog
):
    caplog.set_level(logging.DEBUG, "shunter")
    smtp = mailbox.url.replace("%401", "")
    app = system(alerts={"to": ["a@example.org", webhook.url], "smtp": smtp})
    next_round = Rounds(app)
    app.pause("kfz")
    next_round()
    next_round()
    assert "a@example.org" in webhook.posts[1]["text"]
    assert "SMTPAuthenticationError 535" in webhook.posts[1]["text"]
    assert "geheim" not in str(webhook.posts) + caplog.text


def test_a_server_without_tls_gets_no_mail_when_tls_was_asked_for(system, mailbox):
    app = system(alerts={"email": "a@example.org", "smtp": mailbox.url.replace("smtp:", "smtp+starttls:")})
    app.pause("kfz")
    assert [each.kind for each in Rounds(app)()] == ["alert-failing"]
    assert mailbox == []


@pytest.mark.parametrize("scheme", ["smtps", "smtp+starttls"])
def test_mail_goes_over_tls_and_only_to_a_server_that_is_trusted(
    system, mail_server, certificate, scheme, monkeypatch
):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate)
    tls = (
        {"ssl_context": context} if scheme == "smtps" else {"tls_context": context, "require_starttls": True}
    )
    mailbox = mail_server(scheme, **tls)
    app = system(alerts={"email": "a@example.org", "smtp": mailbox.url})
    next_round = Rounds(app)
    app.pause("kfz")
    [trouble] = next_round()
    assert ("SSLCertVerificationError" in trouble.problem, mailbox) == (True, [])
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert next_round() == []
    assert "paused in kfz" in mailbox[0]["Subject"]


def test_one_refused_address_is_a_finding_and_floods_no_other(system, mailbox):
    app = system(alerts={"email": ["gone@example.org", "a@example.org"], "smtp": mailbox.url})
    next_round = Rounds(app)
    app.pause("kfz")
    for _ in range(5):
        [trouble] = next_round()
    assert "refuses gone@example.org" in trouble.problem
    assert len(mailbox) == 2


def test_a_hanging_webhook_holds_up_no_message(system, webhook, quick_rounds):
    app = system(alerts={"webhook": webhook.url})
    app.handler("kfz")(lambda number: None)
    app.pause("glas")
    webhook.open.clear()
    with app.start() as worker:
        assert webhook.called.wait(60)
        app.send_many("in", range(100))
        eventually(lambda: worker.counts()["done"] == 200)
        assert webhook.posts == []
        webhook.open.set()


def test_the_brake_alerts_once(system, webhook, quick_rounds, monkeypatch):
    app, up = system(kfz={"brake": 10}, alerts={"webhook": webhook.url}), threading.Event()
    app.handler("kfz")(lambda number: 1 / up.is_set())
    app.send_many("kfz", range(1000))
    with app.start() as worker:
        eventually(lambda: webhook.posts)
        up.set()
        eventually(lambda: worker.counts()["done"] == 1000 and len(webhook.posts) > 1)
    assert webhook.news() == [[("new", "paused")], [("resolved", "paused")]]
    assert "brake" in webhook.posts[0]["text"]


def test_an_outage_of_the_store_is_told_once_and_resolves_nothing(system, postgres_url, webhook):
    proxy = Proxy(postgres_url)
    try:
        app = system(proxy.url, alerts={"webhook": webhook.url})
        next_round = Rounds(app)
        app.pause("kfz")
        next_round()
        proxy.refuse()
        next_round()
        next_round()
        proxy.restore()
        next_round()
    finally:
        proxy.close()
    assert webhook.news() == [[("new", "paused")], [("new", "broker-down")], [("resolved", "broker-down")]]


def test_doctor_from_cron_reports_a_dead_router_once_and_then_its_cure(project, webhook):
    rules = "channels: {a: }\nrouters: {r: {from: a, unmatched: drop, dynamic: true}}"
    project.write("shunter.yaml", f"{rules}\nalerts: {{down_after: 0, webhook: '{webhook.url}'}}")
    project.app().send("a", 1)
    assert (project.run("doctor", "--no-alerts").returncode, webhook.posts) == (1, [])
    assert [project.run("doctor").returncode for _ in range(2)] == [1, 1]
    assert project.run("run", "--until-idle").returncode == 0
    assert webhook.news() == [[("new", "router-down")], [("resolved", "router-down")]]


def test_serve_sends_each_alert_once_even_without_a_store(
    system, rabbitmq_url, webhook, quick_rounds, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(vigil, "_ROUND_SECONDS", 0.01)
    monkeypatch.setattr(alerts, "_LEAST_SECONDS_PER_QUEUE", 0.02)
    app = system(rabbitmq_url, alerts={"webhook": webhook.url})
    app.send("kfz", 1)
    with app.receive("kfz", wait=60) as messages:
        messages.reject()
    with vigil.Vigil(app, Tokens(app.brokers), lambda token: None):
        eventually(lambda: webhook.posts)
        eventually(app.dead_letters("kfz").discard)
        eventually(lambda: [("resolved", "dead-letters")] in webhook.news())
    assert webhook.news() == [[(state, "dead-letters")] for state in ("new", "resolved")]


def test_teams_gets_a_card_within_its_size_limit_and_without_links():
    items = [Item("new", Trouble("paused", "kfz", "", ""), 0, "[click](x) " * 999)] * 999
    message = payload("https://prod-1.westeurope.logic.azure.com:443/workflows/x", items)
    [attachment] = message["attachments"]
    assert (message["type"], attachment["content"]["type"]) == ("message", "AdaptiveCard")
    assert "](" not in str(message)
    assert len(str(message)) < 28_000
