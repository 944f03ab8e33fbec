"""The bytes of the image that a JSON request names."""

import asyncio
import base64

import httpx

from .guard import Limits, expect_size
from .requests import ImageSource

_FETCH_SECONDS = 30


async def image_bytes(source: ImageSource, limits: Limits) -> bytes:
    if bool(source.url) == bool(source.base64):
        raise ValueError("the image needs either base64 or url")
    given = source.base64 or source.url or ""
    if source.base64 or given.startswith("data:"):
        try:  # padded or not, in either alphabet
            return base64.b64decode(given.rpartition(",")[2] + "==", "-_")
        except ValueError:
            raise ValueError("the image is not base64") from None
    if not limits.urls:
        raise ValueError("this server fetches no URLs; send base64, or start it with --allow-urls")
    try:
        return await asyncio.wait_for(_fetch(given, limits), _FETCH_SECONDS)
    except asyncio.TimeoutError:
        raise ValueError(f"the image's URL took over {_FETCH_SECONDS} seconds") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error) or type(error).__name__
        raise ValueError(f"the image's URL cannot be fetched: {cause:.200}") from None


async def _fetch(url: str, limits: Limits) -> bytes:
    """httpx speaks only HTTP and HTTPS. Redirects are followed here, as it would read their bodies whole."""
    async with httpx.AsyncClient(timeout=None, headers={"Accept-Encoding": "identity"}) as client:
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
                body = bytearray()
                async for chunk in response.aiter_raw():
                    body += chunk
                    expect_size(len(body), limits)
                return bytes(body)
    raise ValueError("the image's URL redirects without end")
