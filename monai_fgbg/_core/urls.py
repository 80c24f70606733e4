"""The secrets in URLs, which are the name and password before the host, and the query. They are never shown."""

from __future__ import annotations

import re

# A password may hold a slash, so it also begins at any colon that begins no port. Punctuation ends a URL in a sentence.
_URL = re.compile(
    r"""(?P<scheme>\w://)(?P<login>[^\s/?]*@|[^\s/:\[]*:(?!\d+/)\S*@)?(?P<place>[^\s?]*?)"""
    r"""(?P<query>\?\S*?)?(?=['"]?[:,.)\]}]*(?:\s|$))"""
)


def is_url(name: str) -> bool:
    """Whether `name` is a URL and not a path."""
    return "://" in name


def secrets_in(text: str) -> list[str]:
    """Those of all URLs in `text`, each with its @ or ?."""
    return [part for found in _URL.finditer(text) for part in found.group("login", "query") if part]


def without_secrets(text: object) -> str:
    """A URL, or a message that may name some, as it may be shown."""
    return _URL.sub(r"\g<scheme>\g<place>", shown) if is_url(shown := str(text)) else shown


def below(path: str, name: object) -> str:
    """The path or URL of `name` in the folder `path`."""
    folder, mark, query = path.partition("?") if is_url(path) else (path, "", "")
    return f"{folder.rstrip('/')}/{name}".rstrip("/") + mark + query
