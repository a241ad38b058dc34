"""moto's SQS on a loopback port, steered by lines on standard input: up, down, requests, set.

moto's queues are not safe under concurrent requests (a delete can lose a message that is being
sent), and its long poll judges FIFO groups by a stale view. So requests run one at a time here,
and a long poll is a series of short ones. It also counts the whole queue several times for each
message, so that is made cheap.

What SQS does and moto does not is added in front:

- An account may make 30 tagging calls a second, none on another account's queue, and a queue has 50 tags.
- A FIFO group yields no more while any of it is hidden.
- A poll can be empty although messages wait.
- A queue belongs to its region and its account, and without permission it is said not to exist.
- A queue's own policy can deny sends.
"""

import io
import json
import logging
import re
import sys
import threading
import time
from collections import Counter, deque
from datetime import datetime, timezone

from moto.moto_server.werkzeug_app import create_backend_app
from moto.sqs import models
from moto.sqs.models import Queue, SQSBackend
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

OWN_ACCOUNT = "123456789012"
TAGGING = {"ListQueueTags", "TagQueue", "UntagQueue"}
TAG_TEXT = re.compile(r"[\w .:/=+@-]*")
# `empty_polls` counts down. `denied` lists pairs of an action and the end of a queue's name.
limits = {"tagging": 30, "empty_polls": 0, "denied": []}
tagged_at = deque()
turn = threading.Condition()
up = threading.Event()
requests = Counter()
serving = None
moto = create_backend_app("sqs")
short_poll = SQSBackend.receive_message


def long_poll(backend, name, count, wait, *rest):
    if limits["empty_polls"] and backend.get_queue(name).messages:
        limits["empty_polls"] -= 1
        return []
    deadline = time.monotonic() + wait
    while up.is_set():
        queue = backend.get_queue(name)
        queue.pending_messages.difference_update([m for m in queue.pending_messages if m.visible])
        if messages := short_poll(backend, name, count, 0, *rest):
            return messages
        if time.monotonic() >= deadline:
            break
        turn.wait(0.1)
    return []


def within_retention(backend, name, message):
    return time.time() < message.sent_timestamp / 1000 + backend.get_queue(name).message_retention_period


def counted_on_request(count):
    return property(lambda queue: count.fget(queue) if serving == "GetQueueAttributes" else 0)


def error(code, text, status=400):
    body = json.dumps({"__type": f"com.amazonaws.sqs#{code}", "message": text})
    return Response(body, status, content_type="application/x-amz-json-1.0")


def denies_sends(queue):
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return any(
        (rule["Effect"], rule["Action"]) == ("Deny", "sqs:SendMessage")
        and now < rule["Condition"]["DateLessThan"]["aws:CurrentTime"]
        for rule in json.loads(queue.policy or "{}").get("Statement", ())
    )


def refusal(action, request, account, region):
    name = request.get("QueueName") or request.get("QueueUrl", "").rpartition("/")[2]
    queue = models.sqs_backends[account][region].queues.get(name)
    if any(action == denied and name.endswith(end) for denied, end in limits["denied"]):
        if action == "GetQueueUrl":
            return error("QueueDoesNotExist", "The specified queue does not exist.")
        return error("AccessDenied", "Access to the resource is denied.", 403)
    if action.startswith("SendMessage") and queue and denies_sends(queue):
        return error("AccessDenied", "The queue's policy denies this.", 403)
    if action not in TAGGING:
        return None
    if account != OWN_ACCOUNT:
        return error("AccessDenied", "Tags cannot be used across accounts.", 403)
    while tagged_at and tagged_at[0] < time.monotonic() - 1:
        tagged_at.popleft()
    if len(tagged_at) >= limits["tagging"]:
        return error("RequestThrottled", "Rate exceeded.")
    tagged_at.append(time.monotonic())
    tags = {**queue.tags, **request.get("Tags", {})} if queue else {}
    if len(tags) > 50 or not all(
        len(key) <= 128 and len(value) <= 256 and TAG_TEXT.fullmatch(key + value)
        for key, value in tags.items()
    ):
        return error("InvalidParameterValue", "Too many tags, or one that is not allowed.")
    return None


def application(environ, start_response):
    global serving
    body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    environ["wsgi.input"], request = io.BytesIO(body), json.loads(body or "{}")
    region = environ["HTTP_AUTHORIZATION"].split("/")[2]
    owner = request["QueueUrl"].split("/")[-2] if "QueueUrl" in request else None
    account = owner or request.get("QueueOwnerAWSAccountId") or environ.get("HTTP_X_MOTO_ACCOUNT_ID")
    account = environ["HTTP_X_MOTO_ACCOUNT_ID"] = account or OWN_ACCOUNT
    with turn:
        serving = action = environ.get("HTTP_X_AMZ_TARGET", "").rpartition(".")[2]
        requests[action] += 1
        reply = (refusal(action, request, account, region) or moto)(environ, start_response)
        if action != "ReceiveMessage":
            turn.notify_all()
        return reply


def main():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    SQSBackend.receive_message = long_poll
    SQSBackend.is_message_valid_based_on_retention_period = within_retention
    models.unix_time_millis = lambda: time.time() * 1000
    for kind in "", "_delayed", "_not_visible":
        name = f"approximate_number_of_messages{kind}"
        setattr(Queue, name, counted_on_request(getattr(Queue, name)))
    server, port = None, 0
    for command in map(str.strip, sys.stdin):
        if command == "up" and not up.is_set():
            server = make_server("127.0.0.1", port, application, threaded=True)
            port = server.port
            up.set()
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        elif command == "down" and up.is_set():
            up.clear()
            server.shutdown()
            server.server_close()
        with turn:
            if command.startswith("set "):
                limits.update(json.loads(command.removeprefix("set ")))
            print(json.dumps({"port": port, "requests": requests, "limits": limits}), flush=True)


if __name__ == "__main__":
    main()
