"""Which addresses a webhook may be sent to. Pure."""

import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from celeriac.errors import InvalidRequest

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_allowed(address: str, allowed: Sequence[Network]) -> bool:
    """Public addresses are, and others only inside an allowed network."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        # These forms lead to the IPv4 address inside them.
        translated = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None
        ip = ip.ipv4_mapped or ip.sixtofour or translated or ip
    is_site_local = isinstance(ip, ipaddress.IPv6Address) and ip.is_site_local
    is_public = ip.is_global and not (ip.is_multicast or ip.is_reserved or is_site_local)
    return is_public or any(ip in network for network in allowed)


def check_url(url: str, allowed: Sequence[Network]) -> None:
    """Refuse a malformed URL or a private address. A host's name is checked at delivery."""
    try:
        parts = urlsplit(url)
        host = parts.hostname if parts.port != 0 else None
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https") or not url.isprintable() or " " in url:
        raise InvalidRequest("webhook must be an http:// or https:// URL.")
    try:
        refused = not is_allowed("127.0.0.1" if host == "localhost" else host, allowed)
    except ValueError:
        return
    if refused:
        raise InvalidRequest(
            f"webhook points at {host}, which is not public and not in CELERIAC_WEBHOOK_ALLOW."
        )
