import os
import pty
import re
import signal
import subprocess

import pytest

from tests.support.waiting import eventually


def lines(count):
    return [b'{"n": %d}' % number for number in range(count)]


def waiting(app, channel):
    return [message.body for message in app.peek(channel)]


def test_bytes_and_labels_survive_receive_and_send_as_envelopes(shunter, app):
    bodies = [b"\xff\x00\x1b[2J", "zwölf\n\x9b".encode(), b""]
    ids = app.send_many("in", bodies, type="t", headers={"h": "a=b"}, group="g")
    shunter("send", "out", "--file", "-", "--envelopes", input=shunter("receive", "in", "--json"))
    assert [(m.id, m.type, m.headers, m.group) for m in app.peek("out")] == [
        (id, "t", {"h": "a=b"}, "g") for id in ids
    ]
    assert shunter("receive", "out") == b"\n".join(bodies) + b"\n"
    assert waiting(app, "in") == waiting(app, "out") == []


def test_a_file_comes_back_whole_from_every_broker(shunter, broker_url):
    (shunter.folder / "shunter.yaml").write_text("channels: [in]")
    shunter("send", "in", "--file", "-", "--broker", broker_url, input=b"\n".join(lines(150)))
    received = shunter("receive", "in", "--wait", "30s", "--broker", broker_url)
    assert sorted(received.splitlines()) == sorted(lines(150))


def test_exported_dead_letters_can_be_sent_again(shunter, app):
    id = app.send("in", b"\xff", headers={"h": "v"})
    with app.receive("in") as messages:
        messages.reject()
    shunter("send", "out", "--file", "-", "--envelopes", input=shunter("dead", "export", "in"))
    assert [(m.id, m.body, m.headers) for m in app.peek("out")] == [(id, b"\xff", {"h": "v"})]


@pytest.mark.parametrize("body", ["CLAIMS.JSON", "@CLAIMS.JSON"])
def test_a_file_name_is_not_taken_in_place_of_the_file(shunter, body):
    (shunter.folder / "CLAIMS.JSON").write_text("{}")
    assert "write --file CLAIMS.JSON" in shunter("send", "in", body, code=2)
    assert "write - < CLAIMS.JSON" in shunter("explain", "r", body, code=2)


@pytest.mark.parametrize("source", [["1"], ["--file", "-"]])
def test_a_delay_that_uses_up_the_ttl_is_refused(shunter, app, source):
    refusal = shunter("send", "in", *source, "--delay", "3s", "--ttl", "2s", input=b"1", code=2)
    assert "expire before it is due" in refusal
    assert app.status()["in"].delayed == 0


def test_one_body_is_sent_with_its_options(shunter, app):
    assert (
        shunter("send", "in", "hallo", "--id", "x1", "--header", "a=b=c", "--type", "t", "--ttl", "1h")
        == b"x1\n"
    )
    shunter("send", "in", "later", "--delay", "1h")
    assert shunter.json_lines("peek", "in") == [
        {"id": "x1", "body": "hallo", "type": "t", "headers": {"a": "b=c"}, "group": None}
    ]
    assert app.status()["in"].delayed == 1


@pytest.mark.parametrize(
    ("options", "last", "code", "error"),
    [
        (["--type", "claim"], b"{oops}", 2, ":2501: not valid JSON"),
        (["--type", "claim"], b'{"text": "far too long"}', 1, ":2501: The body has 24 bytes"),
        ([], b"{}", 2, ":1: .*only the types claim"),
        (["--type", "claim", "--id", "x"], b"{}", 2, "--id is for one message"),
    ],
)
def test_nothing_is_sent_from_a_file_with_a_fault(shunter, app, options, last, code, error):
    content = b"\n".join([*lines(2500), last])
    assert re.search(
        f"{error}.*\nNothing was sent",
        shunter("send", "small", "-f", "-", *options, input=content, code=code),
    )
    assert waiting(app, "small") == []


def test_the_skip_that_a_failure_prints_sends_exactly_the_rest(shunter, app):
    (shunter.folder / "f.jsonl").write_bytes(b"\n\n".join(lines(6)))
    send = ("send", "small", "--file", "f.jsonl", "--type", "claim")
    assert re.search("3 of 5 messages confirmed.*--skip 4\n", shunter(*send, "--skip", 1, code=1))
    first = shunter("receive", "small")
    shunter(*send, "--skip", 4)
    assert first.splitlines() + waiting(app, "small") == lines(6)[1:]


def test_an_interrupted_send_prints_exactly_what_arrived(shunter, app):
    (shunter.folder / "f.jsonl").write_bytes(b"{}\n" * 400_000)
    app.apply()
    process = shunter.start("send", "in", "--file", "f.jsonl")
    eventually(lambda: app.status()["in"].ready)
    process.terminate()
    errors = process.communicate()[1].decode()
    assert process.returncode == 143
    assert f"--skip {app.status()['in'].ready}\n" in errors


def test_receive_takes_max_and_then_all_that_is_ready(shunter, app):
    app.send_many("in", lines(6000))
    assert shunter("receive", "in", "--max", 2).splitlines() == lines(2)
    assert shunter("receive", "in").splitlines() == lines(6000)[2:]
    assert shunter("receive", "in") == b""


def test_receive_waits_for_the_first_message(shunter, app):
    app.send("in", "late", delay="1s")
    assert shunter("receive", "in", "--wait", "60s") == b"late\n"


@pytest.mark.parametrize("wanted", [1, 7, 150])
def test_head_loses_nothing(shunter, app, wanted):
    app.send_many("in", lines(200))
    process = shunter.start("receive", "in")
    with subprocess.Popen(["head", f"-{wanted}"], stdin=process.stdout, stdout=subprocess.PIPE) as head:
        process.stdout.close()
        printed = head.stdout.read().splitlines()
    assert (process.wait(), process.stderr.read()) == (141, b"")
    assert {*printed, *waiting(app, "in")} == set(lines(200))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_back_what_nobody_has_read(shunter, app, number):
    app.send_many("in", lines(10))
    process = shunter.start("receive", "in")
    assert process.stdout.peek(1)
    process.send_signal(number)
    assert (process.wait(), process.stderr.read()) == (128 + number, b"")
    assert waiting(app, "in") in (lines(10), lines(10)[1:])
    assert {message.attempt for message in app.peek("in")} == {1}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_loses_nothing(shunter, app):
    app.send_many("in", lines(3))
    with open("/dev/full", "wb") as full:
        assert shunter("receive", "in", stdout=full, code=1) == "No space left on device.\n"
    assert waiting(app, "in") == lines(3)


@pytest.mark.parametrize("arguments", [["receive"], ["peek"], ["peek", "--json"]])
def test_a_message_cannot_drive_a_terminal(shunter, app, arguments):
    app.send("in", "a\x1b[2J\x9b\x07\u202ez")
    screen, terminal = pty.openpty()
    shunter(*arguments, "in", stdout=terminal)
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert "[2J" in shown
    assert shown.strip().isprintable()
