import random
import signal

import pytest

from shunter import App
from shunter.errors import ConfigError, UsageError
from tests.support.waiting import eventually

RULES = """
    channels:
      eingang: {lease: 1s}
      kfz:
      hausrat:
    routers:
      schaden:
        from: eingang
        rules:
          - {name: kfz, when: 'body.sparte == "kfz"', to: kfz}
          - {name: hausrat, when: 'body.sparte == "hausrat"', to: hausrat}
    """


def bodies(app, channel):
    return [each.json() for each in app.peek(channel)]


@pytest.mark.slow
def test_routers_killed_again_and_again_leave_each_claim_in_exactly_one_place(project):
    project.write("shunter.yaml", RULES)
    app, chance = project.app(), random.Random(1)
    lines = chance.choices(["kfz", "hausrat", "wohngebaeude"], [10, 10, 1], k=100_000)
    routers = [project.start("run") for _ in range(2)]
    for start in range(0, 100_000, 10_000):
        app.send_many("eingang", [{"sparte": lines[n], "n": n} for n in range(start, start + 10_000)])
        victim = chance.randrange(2)
        eventually(lambda: app.status()["eingang"].ready < 8000)
        routers[victim].kill()
        routers[victim] = project.start("run")
    assert project.run("run", "--until-idle").returncode == 0
    found = {name: sorted(body["n"] for body in bodies(app, name)) for name in ("kfz", "hausrat")}
    found["wohngebaeude"] = sorted(
        each.json()["n"] for each in app.dead_letters("eingang").where(reason="no-route")
    )
    assert found == {name: [n for n, line in enumerate(lines) if line == name] for name in found}
    assert bodies(app, "eingang") == []


def test_a_flood_of_unroutable_claims_is_summarised_and_names_the_near_miss(project, caplog):
    project.write("shunter.yaml", RULES)
    app = project.app()
    app.send_many("eingang", [{"sparte": "KFZ", "iban": "DE02"}] * 5000)
    app.run(until_idle=True)
    assert "sparte is 'KFZ'; rule kfz wants 'kfz'" in caplog.text
    assert "4,997 more dead" in caplog.text
    assert "DE02" not in caplog.text
    assert len(caplog.records) < 10


@pytest.mark.parametrize("options", [(), ("--watch",), ("--workers", "1")])
def test_rules_reload_and_a_broken_file_leaves_the_old_ones_running(project, options):
    project.write("shunter.yaml", RULES)
    app, worker = project.app(), project.start("run", *options)
    eventually(lambda: "reading" in project.log())

    def change(text, logged):
        project.write("shunter.yaml", text)
        if "--watch" not in options:
            worker.send_signal(signal.SIGHUP)
        eventually(lambda: logged in project.log())

    change(RULES.replace("when", "wehn"), "NOT RELOADED")
    app.send("eingang", {"sparte": "kfz"})
    eventually(lambda: bodies(app, "kfz"))
    rule = """      - {when: 'body.sparte == "reise"', to: reise}\n"""
    change(RULES.replace("      kfz:", "      kfz:\n      reise:") + rule, "rules were reloaded")
    app.send("eingang", {"sparte": "reise"})
    assert eventually(lambda: bodies(app, "reise")) == [{"sparte": "reise"}]
    change(RULES.replace('body.sparte == "hausrat"', 'body.art == "glas"'), "overlap: ")


def test_a_routing_function_that_fails_loses_nothing(make_app):
    app = make_app(eingang={"max_attempts": 1}, a={}, b={})
    app.route("eingang")(lambda message: message.json()["to"])
    app.send_many(
        "eingang", [{"to": "a"}, {"to": ["a", "b"]}, {"to": ["a", "c"]}, {"to": None}, {"to": 5}, {}]
    )
    app.run(until_idle=True)
    assert (bodies(app, "a"), bodies(app, "b")) == ([{"to": "a"}, {"to": ["a", "b"]}], [{"to": ["a", "b"]}])
    assert sorted(each.reason for each in app.dead_letters("eingang")) == [
        "failed",
        "failed",
        "no-receiver",
        "no-route",
    ]


def test_a_loop_ends_with_its_path_even_if_it_fans_out(make_app):
    app = make_app(a={}, b={})
    app.route("a")(lambda message: ["a", "b"])
    app.route("b")(lambda message: ["a", "b"])
    app.send("a", {})
    app.run(until_idle=True)
    letters = [*app.dead_letters("a"), *app.dead_letters("b")]
    assert {each.reason for each in letters} == {"loop"}
    assert len(letters) < 100
    assert any("a -> b -> a -> b" in each.detail for each in letters)


@pytest.fixture
def dynamic(make_app):
    def make(match):
        app = make_app(eingang={}, a={}, b={})
        app.router("thema", source="eingang", match=match, dynamic=True)
        return app

    return make


def test_subscriptions_reach_a_running_router_and_outlive_it(dynamic):
    router, receiver = dynamic("all"), dynamic("all")
    with router.start() as worker:
        before = worker.report().channels["eingang"].version
        receiver.subscribe("thema", "a")
        eventually(lambda: worker.report().channels["eingang"].version != before)
        receiver.send("eingang", 1)
        eventually(lambda: bodies(receiver, "a") == [1])
    receiver.subscribe("thema", "b", when="body > 2")
    receiver.send_many("eingang", [2, 3])
    dynamic("all").run(until_idle=True)
    assert (sorted(bodies(receiver, "a")), bodies(receiver, "b")) == ([1, 2, 3], [3])
    assert [receiver.unsubscribe("thema", "a") for _ in range(2)] == [True, False]
    receiver.send("eingang", 0)
    router.run(until_idle=True)
    assert [each.reason for each in router.dead_letters("eingang")] == ["no-route"]


def test_a_subscription_expires_unless_it_is_renewed(dynamic, rehearse):
    app = dynamic("all")
    rehearsal = rehearse(app)
    app.subscribe("thema", "a", ttl="1m")
    rehearsal.advance("50s")
    app.subscribe("thema", "a", ttl="1m")
    rehearsal.advance("50s")
    rehearsal.assert_routed("eingang", {}, to="a")
    rehearsal.advance("11s")
    rehearsal.assert_routed("eingang", {}, dead="no-route")


def test_an_overlapping_subscription_is_refused_with_an_example(dynamic):
    app = dynamic("one")
    app.subscribe("thema", "a", when='body.sparte == "kfz"')
    with pytest.raises(UsageError, match=r'subscription "a" \(to a\) also takes {"art": "glas"') as refusal:
        app.subscribe("thema", "b", when='body.art == "glas"')
    assert "overrides" not in str(refusal.value)
    with pytest.raises(UsageError, match='collides with subscription "a"'):
        app.subscribe("thema", "b")
    with pytest.raises(UsageError, match="not a declared channel"):
        app.subscribe("thema", "c", when='body.sparte == "reise"')
    assert [rule.name for rule in app.subscriptions("thema")] == ["a"]


def test_a_subscription_that_may_overlap_is_refused_and_the_advice_works(dynamic):
    app, mine = dynamic("one"), 'matches(body, "(?m)^b")'  # Both take "a\nb".
    app.subscribe("thema", "a", when='matches(body, "^a")')
    with pytest.raises(UsageError, match="cannot be shown") as refusal:
        app.subscribe("thema", "b", when=mine)
    app.subscribe("thema", "b", when=f"{mine} {str(refusal.value).split('`')[1]}")
    app.send_many("eingang", ['"a\\nb"', '"b"'])
    app.run(until_idle=True)
    assert (bodies(app, "a"), bodies(app, "b")) == (["a\nb"], ["b"])


def test_a_subscription_gets_everything_that_is_sent_after_it_and_nothing_after_its_end(dynamic):
    router, receiver = dynamic("all"), dynamic("all")
    receiver.subscribe("thema", "a")
    with router.start():
        for number in range(10):
            receiver.unsubscribe("thema", "b") if number % 2 else receiver.subscribe("thema", "b")
            receiver.send("eingang", number)
            eventually(lambda: number in bodies(receiver, "a"))  # noqa: B023
    assert bodies(receiver, "b") == [0, 2, 4, 6, 8]


def test_a_new_rule_in_the_file_may_have_the_name_of_a_subscription(dynamic, make_app):
    dynamic("one").subscribe("thema", "a", when="body == 1")
    app = make_app(eingang={}, a={}, b={})
    app.router("thema", source="eingang", dynamic=True, rules=[{"when": "body == 2", "to": "a"}])
    app.send_many("eingang", [1, 2])
    app.run(until_idle=True)
    assert sorted(bodies(app, "a")) == [1, 2]
    assert app.subscribe("thema", "a", when="body == 3") == "a"


def test_a_file_that_no_longer_fits_the_subscriptions_names_the_cure(dynamic):
    for name in "ab":
        dynamic("all").subscribe("thema", name)
    with pytest.raises(ConfigError, match=r'subscription "a".*shunter unsubscribe'):
        dynamic("one").run(until_idle=True)


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        ({"when": 'depth("nix") < 5'}, "not a declared channel"),
        ({"when": 'depth("a") < 5'}, "tear groups apart"),
        ({"ttl": 0}, "would end at once"),
    ],
)
def test_a_subscription_that_cannot_work_is_refused(make_app, keys, refusal):
    app = make_app(eingang={"fifo": True}, a={"fifo": True})
    app.router("thema", source="eingang", dynamic=True)
    with pytest.raises(UsageError, match=refusal):
        app.subscribe("thema", "a", **keys)
    assert app.subscriptions("thema") == []


def bridge(sqlite_url, far_url, **far):
    return App(
        broker=sqlite_url,
        brokers={"far": far_url},
        channels={"eingang": {}, "a": {}, "b": {"broker": "far", **far}},
        routers={"both": {"from": "eingang", "rules": [{"to": ["a", "b"]}]}},
    )


def test_a_bridge_changes_nothing(sqlite_url, broker_url):
    with bridge(sqlite_url + "2", broker_url) as app:
        sent = app.send("eingang", b"\0\xff", type="t", headers={"ä": "ö"}, group="g")
        app.run(until_idle=True)
        for name in "ab":
            with app.receive(name, max=5, wait=30) as messages:
                assert [(m.id, m.body, m.type, m.headers, m.group) for m in messages] == [
                    (sent, b"\0\xff", "t", {"ä": "ö"}, "g")
                ]


def test_a_copy_that_a_far_channel_refuses_dies_there_alone(sqlite_url):
    with bridge(sqlite_url, sqlite_url + "2", max_length=1) as app:
        app.send_many("eingang", [1, 2])
        app.run(until_idle=True)
        assert [(each.reason, each.json()) for each in app.dead_letters("b")] == [("overflow", 2)]
        with app.receive("b"):
            pass
        app.dead_letters("b").redrive()
        assert (bodies(app, "a"), bodies(app, "b")) == ([1, 2], [2])


def test_a_broker_that_is_down_neither_repeats_nor_holds_back_the_other_copies(sqlite_url, postgres_url):
    from tests.support.proxy import Proxy

    with Proxy(postgres_url) as proxy, bridge(sqlite_url, proxy.url) as app, app.start() as worker:
        proxy.refuse()
        app.send_many("eingang", range(3))
        eventually(lambda: worker.counts()["returned"] >= 3)
        assert bodies(app, "a") == [0, 1, 2]
        proxy.restore()
        eventually(lambda: worker.counts()["done"] == 3)
        assert bodies(app, "a") == sorted(bodies(app, "b")) == [0, 1, 2]
        [(hop,)] = {tuple(each.hops) for name in "ab" for each in app.peek(name)}
        assert (hop.router, len(hop.rules)) == ("both", 1)


def test_a_dynamic_router_waits_for_its_store_and_loses_nothing(sqlite_url, postgres_url):
    from tests.support.proxy import Proxy

    topic = {"thema": {"from": "eingang", "dynamic": True, "unmatched": "drop"}}
    with (
        Proxy(postgres_url) as proxy,
        App(broker=sqlite_url, store=proxy.url, channels=["eingang", "a"], routers=topic) as app,
    ):
        app.subscribe("thema", "a")
        with app.start() as worker:
            proxy.refuse()
            app.send_many("eingang", range(3))
            eventually(lambda: worker.counts()["returned"])
            proxy.restore()
            eventually(lambda: sorted(bodies(app, "a")) == [0, 1, 2])
