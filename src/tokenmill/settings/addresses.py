"""URLs and keys, as people write them."""

import ipaddress
import re

from yarl import URL


def parse_url(text: str) -> URL:
    """Raises ValueError. Its message repeats no password and no query."""
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
        if url.scheme not in ("http", "https") or not url.raw_host or re.search(r"[\s/]", url.raw_host):
            raise ValueError("it should begin with http:// or https:// and a host")
        url.raw_host.encode("idna")
    except ValueError as error:
        raise ValueError(f"{re.sub(r'[^/]*@', '', text).partition('?')[0]!r} is not a URL: {error}") from None
    return url


def is_key(text: str) -> bool:
    """Whether it can stand in a header."""
    return bool(re.fullmatch(r"[!-~]+", text))


def names_loopback(host: str) -> bool:
    """With no lookup, since the name may be meant for another machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_host(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return bool(re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", text, re.ASCII))
    return True
