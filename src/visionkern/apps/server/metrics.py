"""What Prometheus is told."""

import time
from collections.abc import Callable, Collection
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300


class Metrics:
    def __init__(self, workers: Callable[[], list[dict[str, Any]]]) -> None:
        self.registry = registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "visionkern", "registry": registry}
        self.requests = Counter(
            "requests", "Answered, or 499 if the client left", ["route", "status"], **ours
        )
        self.seconds = Histogram(
            "request_seconds", "From arrival to the end", ["route"], buckets=_SECONDS, **ours
        )
        self.tokens = Counter("tokens", "Read and generated", ["kind"], **ours)
        Gauge("requests_waiting", "In the queue", **ours).set_function(
            lambda: sum(x["waiting"] for x in workers())
        )
        Gauge("requests_running", "In the model", **ours).set_function(
            lambda: sum(x["running"] for x in workers())
        )
        ProcessCollector(registry=registry)

    def around(self, app: ASGIApp, routes: Callable[[], Collection[str]]) -> ASGIApp:
        """A path that is no route gets no label of its own, or a client could make any number."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            start, status = time.perf_counter(), 499

            async def sending(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, sending)
            except Exception:
                status = 500
                raise
            finally:
                route = scope["path"] if scope["path"] in routes() else "other"
                self.requests.labels(route, status).inc()
                self.seconds.labels(route).observe(time.perf_counter() - start)

        return counted
