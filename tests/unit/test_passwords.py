import pytest
from hypothesis import given
from hypothesis import strategies as st

from shunter.config.nodes import quoted
from shunter.passwords import without_passwords
from shunter.web.wording import masked
from tests.deadletters.support import shunter

SECRETS = [
    "postgresql://u:xq/zj@h/d",
    "u:xq/zj@h",
    "amqp://u:xq@zj@h",
    "amqp://u:xq#?:zj@h",
    "amqp://u:xq zj@h",
    "amqp://u:12/xq@h",
    "amqp://u:xq://zj@h",
    "amqp://u:xq'\"zj@h",
    "redis://:xq@h",
    "postgresql://u@server:xq@h",
    "amqp://u:xq@one:5672,u:zj@two:5672/v",
    "amqp://one:5672,u:zj@two",
    "amqp://u:xq@[::1]:5672",
    "amqp://u:xq@one and amqp://u:zj@two",
    "amqp://u:xq",
    "amqp://u:" + "xq" * 1000 + "@h",
    "Password=xq",
    "PGPASSWORD=xq",
    "Server=h;Pwd=xq zj;Uid=u",
    "host=h password = 'xq \\' zj' user=u",
    "postgresql://h/d?sslpassword=xq&zj",
    "postgresql://h:5432/d?user=u&password=xq@zj",
    "sqs://r?aws_secret_access_key=xq",
    "http://h/hook?sig=xq",
    "{'password': 'xq zj'}",
    '{"password":"xq"}',
]


@pytest.mark.parametrize("text", SECRETS, ids=lambda text: text[:50])
def test_no_part_of_a_password_is_shown_by_the_web_the_command_line_or_the_rules_file(text):
    for shown in (masked(f"cannot reach {text}: refused"), quoted(text), shunter("status", text, code=2)):
        assert "***" in shown
        assert "xq" not in shown
        assert "zj" not in shown


@given(st.text("xq1:/@?#&=%'\"[]\\,;", min_size=1), st.sampled_from(["h", "h:1/d", "a:1,b:2", "[::1]"]))
def test_a_password_may_hold_any_sign(password, host):
    assert without_passwords(f"see amqp://u:{password}@{host} now") == f"see amqp://u:***@{host} now"


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://u@h:5432/d is down",
        "GET http://h:8080/claims failed for anna@example.org",
        "amqp://[::1]:5672 and amqp://h:5672 are down",
        "sqlite:///data/shunter.db",
        'Write amqp://USER:PASSWORD@HOST:PORT/VHOST, with any of ":/?#@" percent-encoded',
        'body.token == "x" in claims.py:12',
        '{"email":"anna@example.org"}',
    ],
)
def test_text_without_a_password_stays_as_it_is(text):
    assert without_passwords(text) == text
