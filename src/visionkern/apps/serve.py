"""Serve a model over HTTP, with the Falcon server's routes, OpenAI's chat, and a page to try it on."""

import argparse
import ipaddress
import os
import signal
import socket

import torch

from ..checks import expect_number
from ..data.images import MAX_PIXELS
from ..extras import needs_extra
from ..models.load import DEFAULT_MODEL
from .options import add_options, load_replicas, model_help, predict_options, public_name
from .report import report

_KEY_VARIABLE = "VISIONKERN_API_KEY"
_DRAIN_SECONDS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help=f"{model_help()} (default: %(default)s)")
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in (%(default)s)")
    add("--port", type=int, default=7860, metavar="N", help="0 takes a free one (%(default)s)")
    add("--api-key", metavar="KEY", help=f"what clients must send (default: ${_KEY_VARIABLE}, or none)")
    add("--allow-urls", action="store_true", help="fetch images from any URL that a client gives")
    add("--allow-origin", action="append", metavar="URL", help="a site whose pages may call the server, or *")
    add("--allow-host", action="append", metavar="NAME", help="a name that the server is called by, or *")
    add("--max-body-mb", type=float, default=32, metavar="N", help="of a request or an image (%(default)s)")
    add("--max-megapixels", type=float, default=70, metavar="N", help="of an image (%(default)s)")
    add("--max-queue", type=int, metavar="N", help="requests under way (for each device, 64 or two batches)")
    add_options(parser, several_devices=True)


def main(args: argparse.Namespace) -> int:
    with needs_extra("serve", "the server"):
        import fastapi  # noqa: F401
        import httpx  # noqa: F401
        import prometheus_client  # noqa: F401
        import python_multipart  # noqa: F401
        import uvicorn
    from .server.access import host_name
    from .server.connections import Connection
    from .server.limits import Limits
    from .server.routes import make_app

    expect_number("--port", args.port, 0, 65535, whole=True)
    expect_number("--max-body-mb", args.max_body_mb, 0.001, 2000)
    expect_number("--max-megapixels", args.max_megapixels, 0.001, MAX_PIXELS // 10**6)
    if args.max_queue is not None:
        expect_number("--max-queue", args.max_queue, 1, whole=True)
    key = os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not key.strip():
        raise ValueError(f"the API key is empty; give one, or leave out --api-key and {_KEY_VARIABLE}")

    with _listen(args.host, args.port) as listener:  # before the model, which may take long
        address, port = listener.getsockname()[:2]
        local = ipaddress.ip_address(address).is_loopback
        # Other machines call it by names that it cannot know, and a foreign page has no key.
        hosts = args.allow_host or ([] if local and key is None else ["*"])
        limits = Limits(
            api_key=key and key.strip(),
            body_bytes=int(args.max_body_mb * 1e6),
            queue=args.max_queue,
            urls=args.allow_urls,
            origins=[origin.lower().rstrip("/") for origin in args.allow_origin or ()],
            hosts=None if "*" in hosts else [host_name(host) for host in (*hosts, args.host)],
            pixels=round(args.max_megapixels * 1e6),
        )
        models = load_replicas(args)
        if len(models) > 1:  # each dispatcher has a pool of its own
            torch.set_num_threads(max(1, torch.get_num_threads() // len(models)))
        app = make_app(models, public_name(args.model), predict_options(args), limits)
        if key is None and not local:
            report("warning: anyone who can reach this machine can use the server; consider --api-key")
        config = uvicorn.Config(
            app, http=Connection, ws="none", log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS
        )
        server = uvicorn.Server(config)
        # uvicorn drains on the signal and then raises it again, which is no reason to fail.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        served = f"{args.model} on {', '.join(str(model.device) for model in models)}"
        report(f"serving {served} at http://{f'[{address}]' if ':' in address else address}:{port}/")
        server.run([listener])
    return 0


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host}:{port} ({error.strerror}); try another --port or --host"
        ) from None
