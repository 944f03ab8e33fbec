"""The bytes of the image that a JSON request names."""

import asyncio
import base64
import functools

import httpx

from .limits import Claim, Load
from .requests import ImageSource

_FETCH_SECONDS = 30

_trusted = functools.cache(httpx.create_ssl_context)  # reading the certificates holds up the event loop


async def image_bytes(source: ImageSource, load: Load, claim: Claim) -> bytes:
    if bool(source.url) == bool(source.base64):
        raise ValueError("the image needs either base64 or url")
    given = source.base64 or source.url or ""
    if source.base64 or given.startswith("data:"):
        try:  # padded or not, in either alphabet
            return base64.b64decode(given.encode("ascii").rpartition(b",")[2] + b"==", b"-_")
        except ValueError:
            raise ValueError("the image is not base64") from None
    if not load.limits.urls:
        raise ValueError("this server fetches no URLs; send base64, or start it with --allow-urls")
    try:
        return await asyncio.wait_for(_fetch(given, load, claim), _FETCH_SECONDS)
    except asyncio.TimeoutError:
        raise ValueError(f"the image's URL took over {_FETCH_SECONDS} seconds") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error) or type(error).__name__
        raise ValueError(f"the image's URL cannot be fetched: {cause:.200}") from None


async def _fetch(url: str, load: Load, claim: Claim) -> bytes:
    """httpx speaks only HTTP and HTTPS. Redirects are followed here, as it would read their bodies whole."""
    unpacked = {"Accept-Encoding": "identity"}
    async with httpx.AsyncClient(timeout=None, headers=unpacked, verify=_trusted()) as client:
        for _ in range(client.max_redirects):
            if not 0 <= (httpx.URL(url).port or 0) <= 65535:
                raise ValueError("the image's URL has no such port")
            async with client.stream("GET", url) as response:
                if response.next_request:
                    url = str(response.next_request.url)
                    continue
                if not response.is_success:
                    raise ValueError(f"the image's URL answers with status {response.status_code}")
                if (packing := response.headers.get("content-encoding", "identity")) != "identity":
                    raise ValueError(f"the image's URL answers in the encoding {packing:.20}; send base64")
                return await load.read(claim, response.aiter_raw())
    raise ValueError("the image's URL redirects without end")
