"""What a worker does in and after an outage."""

from shunter import App
from shunter.errors import BrokerError
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


def test_an_outage_of_sqs_is_logged_once_and_so_is_its_end(sqs_server, sqs_url, monkeypatch, caplog):
    with Proxy(sqs_server.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        with App(broker=sqs_url, channels={"kfz": {}}, accept_retention=True) as app:
            app.handler("kfz")(lambda body: None)
            with app.start() as worker:
                pump, errors = worker.pumps["kfz"], []
                step = pump._step

                def counted():
                    try:
                        step()
                    except BrokerError as error:
                        errors.append(error)
                        raise

                pump._step = counted
                proxy.refuse()
                eventually(lambda: len(errors) > 3)
                proxy.restore()
                eventually(lambda: pump.error is None)
    assert [caplog.text.count(words) for words in ("waits for its broker", "has its broker again")] == [1, 1]
