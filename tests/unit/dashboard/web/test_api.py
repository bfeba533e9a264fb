import pytest
from starlette.datastructures import Headers

from volery_services.dashboard.web.api import is_private

LOCAL, PLAIN, SECURE = "http://127.0.0.1:4780/", "http://head:4780", "https://volery.example.org"
HTTPS = {"x-forwarded-proto": "https", "x-forwarded-for": "192.0.2.9"}
HTTP = HTTPS | {"x-forwarded-proto": "http"}


@pytest.mark.parametrize(
    ("peer", "host", "forwarded", "url", "expected"),
    [
        ("127.0.0.1", "localhost:4780", {}, PLAIN, True),
        ("::ffff:127.0.0.1", "127.0.0.1:4780", {}, SECURE, True),
        ("::1", "[::1]:4780", {}, PLAIN, True),
        pytest.param("172.18.0.1", "127.0.0.1:4780", {}, LOCAL, True, id="published by Docker"),
        ("10.0.0.2", "volery.example.org", HTTPS, SECURE, True),
        ("192.0.2.9", "192.0.2.1:4780", {}, LOCAL, False),
        ("192.0.2.9", "localhost", {}, PLAIN, False),
        ("192.0.2.9", "volery.example.org", {}, SECURE, False),
        ("192.0.2.9", "head:4780", HTTPS, PLAIN, False),
        ("127.0.0.1", "volery.example.org", HTTP, SECURE, False),
        ("127.0.0.1", "127.0.0.1:4780", HTTP, LOCAL, False),
    ],
)
def test_a_password_is_taken_only_on_loopback_or_behind_tls(peer, host, forwarded, url, expected):
    assert is_private(Headers({"host": host, **forwarded}), peer, url) is expected
