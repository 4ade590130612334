"""Keeps credentials out of everything that gpuanom shows or writes."""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

# A password may contain "/" and "@", as cloud keys do. Digits after the colon are a port.
_LOGIN = re.compile(r"(?<=://)(?:[^/?@:\[\s]*:(?!:|\d+(?:[/?\s]|$))(?:[^/\s]*|\S*?)|[^/?\s]*)@")
# In a web address any query or fragment may be a signature. In other URLs, "?" is also a wildcard.
_QUERY = re.compile(
    r"(?:(https?:/[^?#\s]*)[?#]|(://[^?\s]*)\?\S*?(?:sig|token|secret|credential|password)[\w-]*=)"
    r"""\S*?(?=(?:["'][.,]?)?(?:\s|$))""",  # up to the quote that closes a URL in a message
    re.IGNORECASE,
)
_SECRET_OPTION = re.compile(r"secret|passw|token|key|credential|auth|header|cookie|connection_string", re.I)
_SHORTEST_SECRET = 6  # replacing a shorter text would garble ordinary words


def has_login(url: str) -> bool:
    """Whether the URL holds a user name or a password."""
    return bool(_LOGIN.search(url))


def public_url(url: str) -> str:
    """The URL without its user name, password and signature."""
    spaceless = url.replace(" ", "\0")  # a space ends a URL only inside a longer text
    return _without_url_secrets(spaceless).replace("\0", " ")


def without_secrets(text: str, url: str, options: Mapping[str, object]) -> str:
    """Another library's message about `url`, without the credentials of the URL, the options or the environment."""
    cloud_variables = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_"))}
    login, query = _LOGIN.search(url), url[url.find("?") + 1 :] if "?" in url and "?" not in public_url(url) else ""
    secrets = {*_secret_values({**cloud_variables, **options}), query, *query.split("&")}
    secrets |= {login[0][:-1], *login[0][:-1].split(":", 1)} if login else set()
    text = _without_url_secrets(text.replace(url, public_url(url)))
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret.strip()) >= _SHORTEST_SECRET:
            text = text.replace(secret.strip(), "***")
    return text


def _without_url_secrets(text: str) -> str:
    return _QUERY.sub(r"\1\2", _LOGIN.sub("", text))


def _secret_values(options: Mapping[str, object], is_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        is_own_secret = is_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secret_values(value, is_own_secret)
        elif is_own_secret:
            yield from map(str, value if isinstance(value, tuple | list) else [value])
