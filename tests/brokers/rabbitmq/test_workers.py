"""The adapter under real workers and commands."""

import json
from contextlib import closing

import pytest

from tests.support.processes import Project
from tests.support.waiting import eventually

HANDLERS = """
    import os
    from shunter import App

    app = App("shunter.yaml")

    @app.handler("kfz", concurrency=4)
    def handle(claim: dict) -> None:
        if claim["n"] == 20:
            os._exit(1)
        with open("handled", "a") as file:
            print(claim["n"], file=file)
"""


@pytest.fixture
def project(tmp_path):
    with closing(Project(tmp_path)) as project:
        yield project


@pytest.mark.parametrize("settings", ["{}", "{fifo: true, on_exhausted: dead}", "{queue: classic}"])
def test_a_poison_message_drags_no_neighbour_along(project, rabbitmq_url, bare, settings):
    bare.declare("classic")
    project.write("shunter.yaml", f"broker: {rabbitmq_url}\nchannels:\n  kfz: {settings}\n")
    project.write("claims.py", HANDLERS)
    project.app().send_many("kfz", [{"n": n} for n in range(50)])
    assert any(project.run("run", "claims:app", "--until-idle").returncode == 0 for _ in range(12))
    assert {int(line) for line in project.lines("handled")} == set(range(50)) - {20}
    letter = project.json("dead", "list", "kfz")
    assert (json.loads(letter["body"]), letter["reason"]) == ({"n": 20}, "crashed")


def test_a_router_loses_no_message_to_a_deleted_destination(project, rabbitmq_url, bare):
    rules = "routers:\n  r: {from: eingang, rules: [{to: kfz}]}\n"
    project.write("shunter.yaml", f"broker: {rabbitmq_url}\nchannels:\n  eingang:\n  kfz:\n{rules}")
    app = project.app()
    with app.start():
        app.send("eingang", b"first")
        assert bare.get("kfz")[2] == b"first"
        bare.channel.queue_delete("kfz")
        bare.channel.queue_delete("kfz-dead")
        app.send("eingang", b"second")
        eventually(lambda: app.brokers.default.describe("kfz-dead") and bare.count("kfz-dead"))
    assert bare.get("kfz-dead")[2] == b"second"


def test_apply_refuses_a_new_queue_and_its_cure_works(project, rabbitmq_url, bare):
    project.write("shunter.yaml", f"broker: {rabbitmq_url}\nchannels:\n  kfz:\n")
    assert project.run("apply").returncode == 0
    project.write("shunter.yaml", f"broker: {rabbitmq_url}\nchannels:\n  kfz: {{max_length: 5}}\n")
    refused = project.run("apply")
    assert (refused.returncode, "rabbitmqctl delete_queue kfz" in refused.stderr) == (2, True)
    bare.channel.queue_delete("kfz")
    done = project.run("apply")
    assert done.returncode == 0, done.stderr
    assert project.app().brokers.default.describe("kfz").max_length == 5


def test_the_command_line_redrives_a_foreign_dead_letter_queue(project, rabbitmq_url, bare):
    bare.declare("orders-dlq")
    bare.declare("orders", dead_letter_exchange="", dead_letter_routing_key="orders-dlq")
    bare.publish("orders", b"order", correlation_id="c1")
    bare.channel.basic_reject(bare.get("orders", auto_ack=False)[0].delivery_tag, requeue=False)
    eventually(lambda: bare.count("orders-dlq"))
    ref = project.json("dead", "list", "orders-dlq", "--broker", rabbitmq_url)["ref"]
    done = project.run("dead", "redrive", "orders-dlq", "--ref", ref, "--broker", rabbitmq_url)
    assert done.returncode == 0, done.stderr
    _, properties, body = bare.get("orders")
    assert (body, properties.correlation_id, bare.count("orders-dlq")) == (b"order", "c1", 0)
