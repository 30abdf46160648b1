"""Whether an address can be reached only from this machine."""

import ipaddress
import socket

from tokenmill.errors import SettingsError


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        raise SettingsError(f"--host is {host}, which is not an address or a known name.") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
