import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from shunter.web.api import leases
from tests.api.support import BATCH, SEND, ok, refused, settle, take, waiting
from tests.support.waiting import eventually
from tests.web.support import TOKEN


@pytest.fixture
def polls(monkeypatch):
    """The requests that have begun to wait for a message, and those that have stopped."""
    began, ended, fill = [], [], leases.Received.fill

    def watched(*arguments):
        began.append(1)
        fill(*arguments)
        ended.append(1)

    monkeypatch.setattr(leases.Received, "fill", watched)
    return began, ended


def waiting_reader(api):
    reader = socket.create_connection((api.base_url.host, api.base_url.port), timeout=90)
    head = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
    reader.sendall(f"POST /api/channels/kfz/receive?wait=60 HTTP/1.1\r\n{head}".encode())
    return reader


def test_a_message_is_retried_failed_rejected_redriven_and_acknowledged_on_every_broker(serve, broker_url):
    api = serve(broker_url, kfz={"backoff": "10ms"})
    [id] = ok(api.post(SEND, params={"type": "t", "header": "a=b"}, content=b"\xff\0"))["ids"]
    attempts = []
    for act, body in [
        ("retry", {"after": 0}),
        ("fail", {"error": "no IBAN"}),
        ("reject", {"error": "fraud"}),
    ]:
        taken = take(api)
        [message] = taken["messages"]
        assert [message[key] for key in ("id", "body_base64", "type", "headers")] == [
            id,
            "/wA=",
            "t",
            {"a": "b"},
        ]
        attempts.append(message["attempt"])
        assert settle(api, taken, act, **body) == {"settled": [0], "lost": [], "held": []}
    assert attempts == [1, 1, 2]
    [letter] = eventually(lambda: ok(api.get("/channels/kfz/dead"))["letters"])
    assert (letter["reason"], letter["detail"]) == ("rejected", "fraud")
    assert "no IBAN" in letter["errors"][0]["error"]
    assert ok(api.post(f"/channels/kfz/dead/{letter['ref']}/redrive"))["redriven"] == 1
    taken = take(api)
    assert taken["messages"][0]["id"] == id
    assert settle(api, taken, "ack")["settled"] == [0]
    counts = ("ready", "leased", "delayed", "dead")
    eventually(lambda: not any(map(ok(api.get("/status"))["channels"]["kfz"].get, counts)))


@pytest.mark.slow
def test_the_message_of_a_client_that_vanished_comes_back_on_every_broker(serve, broker_url):
    api = serve(broker_url, kfz={"lease": "2s"})
    [id] = ok(api.post(BATCH, json=[{"body": "claim"}]))["ids"]
    forgotten, again = take(api), take(api)
    assert [(each["id"], each["attempt"]) for each in again["messages"]] == [(id, 1)]
    late = api.post(f"/leases/{forgotten['lease']}/reject")
    assert late.status_code == 404 or ok(late)["lost"] == [0]
    assert ok(api.get("/dead"))["causes"] == []


def test_a_group_keeps_its_order_across_a_failure_on_every_broker(serve, broker_url):
    api = serve(broker_url, kfz={"fifo": True, "on_exhausted": "dead", "backoff": "10ms"})
    ok(api.post(BATCH, params={"group": "g"}, json=[{"body": n} for n in range(3)]))
    seen = []
    for act in ("ack", "fail", "ack", "ack"):
        taken = take(api, 10)
        seen += [message["body"] for message in taken["messages"]]
        settle(api, taken, act)
    assert seen == ["0", "1", "1", "2"]


def test_each_receipt_is_settled_once(api):
    ok(api.post(BATCH, json=[{"body": n} for n in range(3)]))
    taken = take(api, 3)
    path = f"/leases/{taken['lease']}/ack"
    assert "unknown field" in refused(api.post(path, json={"receipt": [0]}), 400)
    assert "0 to 2" in refused(api.post(path, json={"receipts": [0, -1]}), 400)
    assert settle(api, taken, "ack", receipts=[])["held"] == [0, 1, 2]
    assert settle(api, taken, "reject", receipts=[1]) == {"settled": [1], "lost": [], "held": [0, 2]}
    assert settle(api, taken, "ack", receipts=[0, 1]) == {"settled": [0], "lost": [], "held": [2]}
    assert settle(api, taken, "retry", after="1h")["settled"] == [2]
    assert "no such lease" in refused(api.post(path), 404)
    stats = api.app.status()["kfz"]
    assert (stats.ready, stats.leased, stats.delayed, stats.dead) == (0, 0, 1, 1)


def test_a_settle_that_the_broker_no_longer_honours_is_reported_as_lost(api):
    api.app.send("kfz", "claim")
    taken = take(api)
    with api.app.brokers.default.database.write() as session:
        session.run("UPDATE shunter_deliveries SET token = 1")
    assert settle(api, taken, "ack") == {"settled": [], "lost": [0], "held": []}


def test_extending_moves_the_end_of_the_lease(api):
    def end():
        return ok(api.get("/trace", params={"id": id}))["sightings"][0]["at"]

    id = api.app.send("kfz", "claim")
    taken = take(api)
    before = end()
    assert ok(api.post(f"/leases/{taken['lease']}/extend")) == {"seconds": 30, "held": [0]}
    assert end() > before


def test_readers_that_wait_hold_up_no_send_and_are_woken_by_it(api, polls):
    with ThreadPoolExecutor(45) as readers:
        answers = [readers.submit(take, api) for _ in range(45)]
        eventually(lambda: len(polls[0]) >= 45)
        ids = ok(api.post(BATCH, json=[{"body": n} for n in range(45)]))["ids"]
    assert sorted(answer.result()["messages"][0]["id"] for answer in answers) == sorted(ids)


def test_a_reader_that_hangs_up_takes_nothing(api, polls):
    with waiting_reader(api):
        eventually(lambda: polls[0])
    eventually(lambda: polls[1], timeout=50)
    ok(api.post(SEND, content="claim"))
    assert [(message.attempt, message.lost) for message in waiting(api)] == [(1, 0)]


def test_a_server_that_stops_sends_waiting_readers_away_in_good_order(served):
    server, api = served
    with waiting_reader(api) as reader, reader.makefile() as answer:
        ok(api.get("/status"))  # By now the server has read the earlier request.
        server.terminate()
        assert '"lease":null' in answer.read()
    assert server.wait(90) == 0


def test_a_paused_channel_gives_nothing_until_it_is_resumed(api):
    api.app.send("kfz", "claim")
    assert ok(api.post("/channels/kfz/pause"))["paused"]
    assert ok(api.get("/status"))["channels"]["kfz"]["paused"]
    assert ok(api.post("/channels/kfz/receive")) == {"lease": None, "seconds": 30, "messages": []}
    assert [message["body"] for message in ok(api.get(SEND))["messages"]] == ["claim"]
    ok(api.post("/channels/kfz/resume"))
    assert take(api)["messages"][0]["body"] == "claim"


def test_waits_and_open_leases_are_limited(api, monkeypatch):
    assert "60s at most" in refused(api.post("/channels/kfz/receive?wait=2m"), 400)
    assert "It takes max, wait" in refused(api.post("/channels/kfz/receive", json={"max": 5}), 400)
    monkeypatch.setattr(leases, "MOST_OPEN", 1)
    api.app.send_many("kfz", [1, 2])
    taken = take(api)
    assert "Settle some" in refused(api.post("/channels/kfz/receive"), 429)
    settle(api, taken, "ack")
    assert take(api)["messages"][0]["body"] == "2"


def test_null_for_an_empty_list_neither_acknowledges_nor_selects_everything(api):
    ok(api.post(SEND, content="claim"))
    taken = take(api)
    assert "null" in refused(api.post(f"/leases/{taken['lease']}/ack", json={"receipts": None}), 400)
    assert settle(api, taken, "ack", receipts=[])["held"] == [0]
    assert "null" in refused(api.post("/channels/kfz/selections", json={"act": "discard", "refs": None}), 400)
