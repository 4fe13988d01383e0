"""Facts about network addresses that both the server and its workers need."""

from ipaddress import ip_address

LOOPBACK = "127.0.0.1"


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is "localhost" or a loopback address. No name is resolved."""
    try:
        return ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
