"""Who may call: those with the key, and no page of another site."""

import hmac
import ipaddress
import re

from starlette.exceptions import HTTPException
from starlette.requests import Request

from .limits import Limits

_OPEN = "/", "/docs", "/v1/health"  # the pages ask for the key, and a load balancer has none


def expect_access(request: Request, limits: Limits) -> None:
    _expect_host(request.headers.get("host", ""), limits)
    _expect_origin(request, limits)
    _expect_key(request, limits)


def host_name(host: str) -> str:
    """Without its port."""
    return re.sub(r":\d*$", "", host.lower()).strip("[].")


def _expect_host(host: str, limits: Limits) -> None:
    """A site can point its own name at this machine (DNS rebinding), but not an address or localhost."""
    name = host_name(host)
    if limits.hosts is None or name in ("", "localhost", *limits.hosts) or name.endswith(".localhost"):
        return
    try:
        ipaddress.ip_address(name)
    except ValueError:
        raise HTTPException(
            403, f"this server does not answer to that name; start it with --allow-host {name:.255}"
        ) from None


def _expect_origin(request: Request, limits: Limits) -> None:
    """CORS only hides the reply: a browser posts any site's form unasked. Programs send no Origin."""
    headers = request.headers
    if (origin := headers.get("origin")) is None or {"*", origin} & {*limits.origins}:
        return
    # The browser's word holds behind a proxy that rewrites Host, but it gives none over plain HTTP.
    site, same_host = headers.get("sec-fetch-site"), origin.partition("://")[2] == headers.get("host")
    if not (site == "same-origin" if site else same_host):
        raise HTTPException(
            403, f"pages of another site may not call this server; start it with --allow-origin {origin:.255}"
        )


def _expect_key(request: Request, limits: Limits) -> None:
    if (key := limits.api_key) is None or request.scope["path"] in _OPEN:
        return
    headers = request.headers
    given = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
    if not any(hmac.compare_digest(each.strip().encode("latin-1"), key.encode()) for each in given):
        raise HTTPException(
            401, "send the API key as 'Authorization: Bearer KEY'", {"WWW-Authenticate": "Bearer"}
        )
