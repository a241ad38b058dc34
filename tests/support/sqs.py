"""An emulated SQS for tests and benchmarks, and an environment in which boto3 can find nothing else."""

import json
import os
import subprocess
import sys
import uuid
from collections import Counter
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.missing import missing

REGION = "eu-central-1"


class SqsServer:
    """A private moto, or the emulator whose endpoint is in SHUNTER_TEST_SQS.

    While it is entered, this process and its children have dummy credentials and its endpoint.
    Like SQS itself, it keeps its messages through `stop` or `kill` and `start`.
    """

    url = f"sqs://{REGION}"

    def __init__(self):
        self.endpoint = os.environ.get("SHUNTER_TEST_SQS")
        self._process = None
        self._environment = pytest.MonkeyPatch()

    def __enter__(self):
        if not find_spec("boto3") or not (self.endpoint or find_spec("moto")):
            missing("The SQS tests need boto3 and moto: pip install 'moto[server]'")
        self._seal("http://127.0.0.1:0")
        from botocore import session

        # Or each broker would spend 70 ms on reading botocore's description of AWS again.
        self._environment.setattr(session, "create_loader", cache(session.create_loader))
        if not self.endpoint:
            # Unlike SQS, the stand-in applies a policy at once, and its counts do not lag.
            self._environment.setattr("shunter.brokers.sqs.erasing.SETTLING", 0.1)
            script = Path(__file__).with_name("sqs_server.py")
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"tests.support.{script.stem}"],
                cwd=script.parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            self.endpoint = f"http://127.0.0.1:{self._tell('up')['port']}"
        self._seal(self.endpoint)
        return self

    def __exit__(self, *exception):
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._environment.undo()

    def _seal(self, endpoint):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            self._environment.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
        }.items():
            self._environment.setenv(name, value)

    def _tell(self, command):
        if not self._process:
            pytest.skip("The server in SHUNTER_TEST_SQS cannot be stopped or asked for its counts.")
        print(command, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def start(self):
        self._tell("up")

    def stop(self):
        self._tell("down")

    kill = stop

    def requests(self):
        """How often each API action has been called, by any process. Subtract an earlier count."""
        return Counter(self._tell("requests")["requests"])

    @contextmanager
    def limited(self, **limits):
        """Change the stand-in's `limits` for a while."""
        before = self._tell("requests")["limits"]
        self._tell(f"set {json.dumps(limits)}")
        try:
            yield
        finally:
            self._tell(f"set {json.dumps({name: before[name] for name in limits})}")

    def fresh_url(self):
        """A broker URL under which no queue exists."""
        return f"{self.url}?prefix=t{uuid.uuid4().hex[:8]}-"

    def client(self, region=REGION, account=None):
        import boto3

        client = boto3.Session().client("sqs", region, endpoint_url=self.endpoint)
        if account:
            header = {"x-moto-account-id": account}
            client.meta.events.register("before-send", lambda request, **_: request.headers.update(header))
        return client


@pytest.fixture(scope="session")
def sqs_server():
    with SqsServer() as server:
        yield server


@pytest.fixture
def sqs_url(sqs_server):
    return sqs_server.fresh_url()
