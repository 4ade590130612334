import pytest

from gpuanom.core.secrets import public_url, without_secrets


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://host/a.pq?X-Amz-Signature=abc&x=1", "https://host/a.pq"),
        ("https://host:8443/a b.pq?anything", "https://host:8443/a b.pq"),
        ("https://host?mail=me@host&sig=abc", "https://host"),
        ("https://host/a.pq#access_token=abc", "https://host/a.pq"),
        ("https://token@host/a", "https://host/a"),
        ("ftp://me:p@ss word?@host:21/a@b", "ftp://host:21/a@b"),
        ("s3://KEY:ab/cd+ef@bucket/a", "s3://bucket/a"),
        ("zip://a.pq::https://me:pass@host/z.zip?sig=abc", "zip://a.pq::https://host/z.zip"),
        ("abfs://container/a?sv=1&sig=abc", "abfs://container/a"),
    ],
)
def test_credentials_leave_a_url(url, public):
    assert public_url(url) == public


@pytest.mark.parametrize(
    "url", ["s3://bucket/day=?/me@host/*", "http://[::1]:80/a@b", "http://host:80/a@b", "/a?b=c@d"]
)
def test_other_urls_stay_whole(url):
    assert public_url(url) == url


def test_credentials_leave_a_message(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-the-environment\n")
    options = {"client_kwargs": {"aws_secret_access_key": "nested-key"}, "endpoint_url": "https://the-endpoint"}
    message = (
        "b'from-the-environment\\n' nested-key pass/word at https://the-endpoint, sig=a/bcd, http://u:p@proxy/?t=1"
    )
    cleaned = without_secrets(message, "https://me:pass%2Fword@host/a?sig=a%2Fbcd", options)
    assert cleaned == "b'***\\n' *** *** at https://the-endpoint, ***, http://proxy/"
