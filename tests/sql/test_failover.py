"""A PostgreSQL cluster whose primary changes, on a real primary and a real standby."""

import pytest

pytestmark = pytest.mark.slow


def test_no_confirmed_message_is_lost_in_two_failovers(postgres_cluster, make_app):
    cluster = postgres_cluster
    app = make_app(cluster.url, claims={})
    app.send("claims", 1)
    cluster.lose_primary()
    cluster.promote()
    app.send("claims", 2)
    cluster.rebuild_standby()
    app.send("claims", 3)
    cluster.promote()
    assert app.status()["claims"].ready == 3
