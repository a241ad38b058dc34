import json
import sqlite3
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from shunter.web.api.sending import EVENT, EVENTS, LINES, MOST
from tests.api.support import BATCH, SEND, ok, refused, typed, waiting
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

EVENT_FIELDS = {"specversion": "1.0", "id": "e-1", "source": "/portal", "type": "schaden"}
EVENT_HEADERS = {f"ce-{name}": value for name, value in EVENT_FIELDS.items()}


def fields(message):
    return message.id, message.body, message.type, dict(message.headers), message.group


def test_bytes_and_labels_arrive_unchanged(api):
    body = bytes(range(256)) + b"\r\n"
    labels = {"type": "null", "group": "kö ln", "id": "a/1", "header": ["Absender=a=b&c", "leer="]}
    assert ok(api.post(SEND, params=labels, content=body)) == {"ids": ["a/1"]}
    [message] = waiting(api)
    assert fields(message) == ("a/1", body, "null", {"Absender": "a=b&c", "leer": ""}, "kö ln")


def test_the_senders_trace_is_carried_and_its_token_is_not(api):
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    ok(api.post(SEND, headers=trace, content="claim"))
    assert waiting(api)[0].headers == trace


@pytest.mark.parametrize(("path", "body"), [(SEND, b"1"), (BATCH, b'[{"body": 1}]')])
def test_delay_and_ttl_hold(api, path, body):
    ok(api.post(path, params={"delay": "1h"}, content=body))
    ok(api.post(path, params={"ttl": "2h"}, content=body))
    assert "before it is due" in refused(api.post(path, params={"delay": 3, "ttl": 2}, content=body), 400)
    assert api.app.status()["kfz"].delayed == 1
    assert [message.ttl for message in waiting(api)] == [7200]


def test_each_line_is_a_message_as_it_was_spelt(api):
    ids = ok(api.post(SEND, content=b'{"a": 1.50}\r\n\n [2]\n', headers=typed(LINES)))["ids"]
    assert [(each.id, each.body) for each in waiting(api)] == [(ids[0], b'{"a": 1.50}'), (ids[1], b" [2]")]


def test_each_message_of_a_batch_has_its_own_labels(api):
    batch = b"""[{"id": "1", "body": {"betrag": 1.10}, "group": "g", "headers": {"a": "b"}},
                 {"id": "2", "body": "<x/>", "type": "xml"}, {"id": "3", "body_base64": "/wA="}]"""
    assert ok(api.post(BATCH, content=batch)) == {"ids": ["1", "2", "3"]}
    assert list(map(fields, waiting(api))) == [
        ("1", b'{"betrag": 1.10}', None, {"a": "b"}, "g"),
        ("2", b"<x/>", "xml", {}, None),
        ("3", b"\xff\0", None, {}, None),
    ]


def test_an_event_is_the_same_message_in_every_mode(api):
    more = {"subject": 'Euro € "1"', "partitionkey": "k", "eilig": True, "rang": 5, "time": None}
    event = EVENT_FIELDS | more | {"data": {"a": 1}}
    headers = {
        "ce-subject": r'"Euro%20%e2%82%AC \"1\""',
        "ce-partitionkey": "k",
        "ce-eilig": "true",
        "ce-rang": "5",
    }
    ok(api.post(SEND, content=b'{"a": 1}', headers=EVENT_HEADERS | headers | typed("application/json")))
    ok(api.post(SEND, content=json.dumps(event), headers=typed(f"{EVENT.upper()}; charset=utf-8")))
    ok(api.post(SEND, content=json.dumps([event]), headers=typed(EVENTS)))
    carried = headers | {"ce-subject": 'Euro € "1"', "ce-source": "/portal", "ce-specversion": "1.0"}
    expected = ("e-1", b'{"a": 1}', "schaden", carried | {"content-type": "application/json"}, "k")
    assert list(map(fields, waiting(api))) == [expected] * 3


def test_an_events_data_is_read_by_its_content_type(api):
    cases = [
        ({"data": "text"}, b'"text"'),
        ({"data": None}, b"null"),
        ({"data": "<a/>", "datacontenttype": "application/xml"}, b"<a/>"),
        ({"data": "x", "datacontenttype": "application/a+json; v=1"}, b'"x"'),
        ({"data_base64": "/wA="}, b"\xff\0"),
        ({}, b""),
    ]
    ok(api.post(SEND, content=json.dumps([EVENT_FIELDS | data for data, _ in cases]), headers=typed(EVENTS)))
    assert [message.body for message in waiting(api)] == [body for _, body in cases]
    assert ok(api.post(SEND, content=b"[]", headers=typed(EVENTS))) == {"ids": []}


def test_bad_input_names_its_place_and_sends_nothing(api):
    def event(**changes):
        return json.dumps([EVENT_FIELDS, EVENT_FIELDS | changes])

    deep = "[" * 200_000 + "]" * 200_000
    for path, headers, content, status, words in [
        ("/channels/kzf/messages", {}, "1", 404, "not a declared channel"),
        ("/channels/kzf/batch", {}, "[]", 404, "not a declared channel"),
        ("/channels/k%00/messages", {}, "1", 404, "no such channel"),
        (f"{SEND}/", {}, "1", 404, "/api/openapi.json"),
        ("/status", {}, "1", 405, "takes GET"),
        (f"{SEND}?gruop=1", {}, "1", 400, 'Did you mean "group"'),
        (f"{SEND}?group=1&group=2", {}, "1", 400, '"group" twice'),
        (f"{SEND}?group=%ff", {}, "1", 400, "not UTF-8"),
        (f"{SEND}?id=", {}, "1", 400, "The id must have"),
        (f"{SEND}?delay=soon", {}, "1", 400, "delay must be a duration"),
        (f"{SEND}?header=a", {}, "1", 400, "NAME=VALUE"),
        (f"{SEND}?header=shunter-a=1", {}, "1", 400, "reserved"),
        (f"{BATCH}?id=1", {}, "[]", 400, "single message"),
        (SEND, {"Content-Encoding": "gzip"}, "1", 415, "Content-Encoding"),
        (SEND, {}, "x" * (2**20 + 1), 413, "max_size"),
        (SEND, typed(LINES), "1\n{\n", 400, "Line 2 is not JSON"),
        (
            SEND,
            typed(LINES),
            f"1\n{deep}",
            400,
            "Line 2 is not JSON that can be read: it is nested too deeply",
        ),
        (SEND, typed(LINES), "1\n" * (MOST + 1), 413, "2,000 messages"),
        (BATCH, {}, '{"body": 1}', 400, "JSON array"),
        (BATCH, {}, '[{"body": 1}, {"body": 1, "gruop": "a"}]', 400, "Message 1 does not fit"),
        (BATCH, {}, '[{"body": 1}, {"body": 1, "group": ""}]', 400, "Message 1 does not fit"),
        (BATCH, {}, '[{"body": 1}, {}]', 400, 'either "body" or "body_base64"'),
        (BATCH, {}, r'[{"body": "\ud800"}]', 400, "not JSON"),
        (BATCH, {}, b'[{"body": ["\xff"]}]', 400, "not UTF-8"),
        (BATCH, {}, f'[{{"body": {deep}}}]', 400, "nested too deeply"),
        (SEND, typed("application/cloudevents+avro"), "1", 415, EVENT),
        (SEND, typed(EVENTS), event(specversion="0.3"), 400, "Event 1 does not fit"),
        (SEND, typed(EVENTS), event(data=1, data_base64=""), 400, "Keep one"),
        (SEND, typed(EVENTS), event(data={}, datacontenttype="text/xml"), 400, 'its "data"'),
        (SEND, typed(EVENTS), event(Rang=1), 400, "'Rang'"),
        (SEND, typed(EVENTS), event(rang=[1]), 400, "attribute 'rang'"),
        (SEND, {"ce-id": "1"}, "1", 400, "ce-specversion"),
        (SEND, EVENT_HEADERS | {"ce-subject": "%C0%A0"}, "1", 400, "ce-subject"),
        (SEND, EVENT_HEADERS | {"ce-datacontenttype": "a/b"}, "1", 400, "Content-Type"),
    ]:
        assert words in refused(api.post(path, headers=headers, content=content), status)
    assert waiting(api) == []


def test_a_chunked_body_is_refused_at_the_limit(api):
    assert "bytes long at most" in refused(api.post(SEND, content=(b"x" * 2**20 for _ in range(17))), 413)


def test_millions_of_tiny_items_are_refused_without_being_built(api):
    content = b"[" + b"0," * 2_000_000 + b"0]"
    tracemalloc.start()
    try:
        refused(api.post(BATCH, content=content), 413)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(content)
    finally:
        tracemalloc.stop()
    assert len(ok(api.post(BATCH, json=[{"body": 0}] * MOST))["ids"]) == MOST


def test_a_partial_batch_says_which_were_confirmed(serve):
    api = serve(kfz={"max_size": 10, "max_length": 2})
    answer = api.post(
        BATCH, json=[{"id": str(n), "body": body} for n, body in enumerate(["a", "b" * 11, "c", "d"])]
    )
    assert "2 of 4 were sent" in refused(answer, 409)
    assert answer.json()["confirmed"] == [message.id for message in waiting(api)] == ["0", "2"]
    left = [(each["index"], each["id"], each["outcome"]) for each in answer.json()["unconfirmed"]]
    assert left == [(1, "1", "refused"), (3, "3", "refused")]
    assert "is full" in refused(api.post(SEND, content="e"), 429)


def test_requests_that_wait_together_share_a_commit_and_none_is_answered_before_it(
    api, tmp_path, monkeypatch
):
    ok(api.post(SEND, content="first"))
    broker, aio, sizes, entered = api.app.brokers.default, api.app.aio, [], threading.Semaphore(0)
    store, send = broker.send, aio.send
    monkeypatch.setattr(
        broker, "send", lambda to, parcels, **more: sizes.append(len(parcels)) or store(to, parcels, **more)
    )
    monkeypatch.setattr(aio, "send", lambda *given, **more: entered.release() or send(*given, **more))
    writer = sqlite3.connect(tmp_path / "shunter.db")
    writer.execute("BEGIN IMMEDIATE")
    with ThreadPoolExecutor(20) as clients:
        answers = [clients.submit(api.post, SEND, content=str(n)) for n in range(20)]
        assert all(entered.acquire(timeout=90) for _ in answers)
        assert not any(answer.done() for answer in answers)
        writer.close()
    assert len({ok(answer.result())["ids"][0] for answer in answers}) == sum(sizes) == 20
    assert len(sizes) <= 2


def test_a_lost_answer_of_the_broker_is_told_from_an_outage(serve, postgres_url, sqlite_url):
    with Proxy(postgres_url) as proxy:
        host = urlsplit(proxy.url).netloc.rpartition("@")[2]
        login = f"{urlsplit(proxy.url).username}:{urlsplit(proxy.url).password or 'geheim-4711'}"
        api = serve(
            proxy.url.replace(urlsplit(proxy.url).netloc, f"{login}@{host}"), store=sqlite_url, kfz=None
        )
        for _ in range(2):
            ok(api.post(SEND, content="warm"))
        proxy.cut_reply_to(b"doubtful")
        unknown = api.post(SEND, content="doubtful")
        proxy.refuse()
        down = api.post(BATCH, json=[{"body": 1}])
        assert "outcome is unknown" in refused(unknown, 504)
        refused(down, 503)
        [doubtful], [unsent] = unknown.json()["unconfirmed"], down.json()["unconfirmed"]
        assert (doubtful["outcome"], unsent["outcome"]) == ("unknown", "not-sent")
        assert login not in unknown.text + down.text
        assert "geheim" not in unknown.text + down.text
        proxy.restore()
        assert [each.id for each in waiting(api) if each.body != b"warm"] == [doubtful["id"]]


def test_what_was_answered_or_leased_survives_a_killed_server(served, project):
    server, api = served
    ids = [ok(api.post(SEND, content=str(n)))["ids"][0] for n in range(5)]
    assert ok(api.post("/channels/kfz/receive?max=2"))["lease"]
    server.kill()
    app = project.app()
    eventually(lambda: sorted(message.id for message in app.peek("kfz")) == sorted(ids))
