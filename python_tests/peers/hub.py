"""A hub on this machine, for huggingface_hub's own client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import HfApi, constants

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


class Hub:
    def __init__(self):
        self.commits, self.branches, self.gated = {}, {}, set()
        self.sent = []  # the files that were downloaded, each with its repository

    def push(self, repository, folder, branch="main", commit=None):
        """Returns the commit."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = commit or hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[repository, commit] = files
        self.branches.setdefault(repository, {})[branch] = commit
        return commit

    def answer(self, method, path):
        """The status, headers and body."""
        repository, route, revision, name = map(unquote, _ROUTE.fullmatch(path).groups())
        if repository not in self.branches:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.branches[repository].get(revision, revision)
        if (files := self.commits.get((repository, commit))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if route == "revision":
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(info).encode()
        if route == "tree":
            tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": tags[x]} for x in files]
            return 200, {}, json.dumps(tree).encode()
        if repository in self.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if method == "GET":
            self.sent.append((repository, name))
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{tags[name]}"'}, files[name]


@contextmanager
def serving(cache):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, urlsplit(self.path).path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        # transformers keeps one client, with the endpoint that there was when it was made.
        usual = constants.ENDPOINT
        endpoint = property(lambda _: address, lambda client, _: vars(client).update(endpoint=usual))
        try:
            with (
                mock.patch.multiple(
                    constants, ENDPOINT=address, HUGGINGFACE_CO_URL_TEMPLATE=template, **settings
                ),
                mock.patch.object(HfApi, "endpoint", endpoint, create=True),
            ):
                yield hub
        finally:
            server.shutdown()
