"""Short rounds of the campaign. A round that fails leaves its ledger and log in the test's folder."""

import pytest

from tests.faults import audit, campaign
from tests.faults.plan import Plan

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

_LOSSES = ("kill a worker", "cut", "cut in a commit", "freeze")


@pytest.fixture(autouse=True)
def private_servers(monkeypatch):
    for name in ("POSTGRES", "RABBITMQ", "SQS"):
        monkeypatch.delenv(f"SHUNTER_TEST_{name}", raising=False)


@pytest.mark.parametrize(
    "plan",
    [
        Plan("sqlite", faults=None),
        Plan("postgres", faults=None),
        Plan("rabbitmq", faults=None, rate=60),
        Plan("sqs", faults=None, only=(*_LOSSES, "dependency down", "rolling deploy"), messages=60, rate=8),
        Plan("postgres-rabbitmq", faults=8, only=_LOSSES),
        Plan("postgres_cluster", faults=None, only=("failover", "address on the standby", "kill a worker")),
        Plan("rabbitmq_cluster", faults=None, only=("loss of a node", "kill a worker"), rate=60),
    ],
    ids=lambda plan: plan.site,
)
def test_the_promises_hold_under_faults(plan, tmp_path):
    result = campaign.run(plan, tmp_path / "round")
    assert result.breaches == {}
    assert result.faults.total() >= (plan.faults or max(len(plan.only), 1))
    assert result.figures["confirmed"] >= plan.messages


def test_workers_recover_quickly_from_a_crash_loop(tmp_path):
    # The recovery is timed after the last fault, so the one that is hardest to recover from has its own round.
    assert campaign.run(Plan("sqlite", faults=1, only=("crash loop",)), tmp_path / "round").breaches == {}


def _play_with(bug, folder, **keys):
    return campaign.run(Plan(**{"site": "sqlite", "messages": 150, **keys}, bug=bug), folder).breaches


@pytest.mark.parametrize(
    ("bug", "keys", "promise"),
    [
        ("body_written_anew", {}, audit.CHANGED),
        ("first_rule_wins", {}, audit.MISROUTED),
        ("repeats_skipped", {}, audit.SKIPPED),
        ("failure_taken_for_a_crash", {}, audit.INNOCENT),
        ("delay_forgotten", {"rate": 50}, audit.EARLY),
        ("sent_outside_the_transaction", {}, audit.UNDONE),
        ("full_without_a_limit", {}, audit.REFUSED),
        ("file_never_read_again", {"faults": 1, "only": ("reload of a broken file",)}, audit.MISJUDGED),
        ("plain_messages_crawl", {"messages": 400, "recovery": 5}, audit.SLOW),
    ],
    ids=lambda value: value if isinstance(value, str) and "_" in value else "",
)
def test_the_audit_catches_a_planted_bug(bug, keys, promise, tmp_path):
    assert promise in _play_with(bug, tmp_path / "round", **keys)


@pytest.mark.parametrize(
    ("bug", "keys", "promise"),
    [
        ("ack_before_confirm", {"site": "sqlite-postgres", "faults": 2, "only": ("cut",)}, audit.LOST),
        ("no_lease_token", {"faults": 2, "only": ("clock jump",), "rare": 0.15, "rate": 300}, audit.REPEATED),
        ("newest_of_a_group_first", {"rare": 0.15, "rate": 300}, audit.DISORDERED),
    ],
    ids=lambda value: value if isinstance(value, str) and "_" in value else "",
)
def test_the_audit_catches_a_planted_bug_that_needs_the_right_moment(bug, keys, promise, tmp_path):
    assert any(promise in _play_with(bug, tmp_path / str(seed), seed=seed, **keys) for seed in range(1, 13))
