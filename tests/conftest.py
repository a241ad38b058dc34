import signal
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parent / "support"
pytest_plugins = [
    f"tests.support.{name}" for name in ("postgres", "rabbitmq", "sqs") if (SUPPORT / f"{name}.py").exists()
]

TESTS = Path(__file__).parent
# These kill processes, start servers or wait out real leases in most of their tests.
SLOW_PATHS = (
    "acceptance/test_frameworks.py",
    "api/test_openapi.py",
    "brokers/rabbitmq/test_cluster.py",
    "brokers/rabbitmq/test_faults.py",
    "brokers/rabbitmq/test_strict_node.py",
    "cli/test_stories.py",
    "deadletters/test_kills.py",
    "dispatch/test_processes.py",
    "dispatch/test_stopping.py",
    "faults/",
    "install/",
    "operations/test_alerts.py",
    "operations/test_endpoint.py",
    "runtime/test_brake.py",
    "transactions/test_crashes.py",
    "web/test_serve.py",
)
SLOW_FIXTURES = {"browser", "pgbouncer_url", "postgres_cluster"}
SLOW_BROKERS = ("rabbitmq", "sqs")


def pytest_configure(config):
    # A shell's background job ignores SIGQUIT and passes that on, so a server would never stop.
    if not hasattr(config, "workerinput"):
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses by the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        path = item.path.relative_to(TESTS).as_posix()
        if (
            path.startswith(SLOW_PATHS)
            or SLOW_FIXTURES.intersection(item.fixturenames)
            or any(uses(item, broker) for broker in SLOW_BROKERS)
        ):
            item.add_marker(pytest.mark.slow)


def uses(item, broker):
    """By a fixture, or by a parameter from which a fixture chooses the broker."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = (broker, f"{broker}+store", f"on_{broker}")
    return f"{broker}_server" in item.fixturenames or any(value in names for value in values)


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'shunter.db'}"


@pytest.fixture(params=["sqlite", "postgres"])
def sql_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["sqlite", "postgres", "rabbitmq", "sqs"])
def broker_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def shared_data():
    """Outside test data, which is kept beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture
def project(tmp_path):
    from tests.support.processes import Project

    made = Project(tmp_path)
    yield made
    made.close()


@pytest.fixture
def make_app(sqlite_url):
    """`make_app(kfz={"lease": 2})` is an App with those channels, on SQLite unless given a URL first."""
    from shunter import App

    apps = []

    def make(url=sqlite_url, **channels):
        apps.append(App(broker=url, channels=channels, accept_retention=True))
        return apps[-1]

    yield make
    for app in apps:
        app.close()
