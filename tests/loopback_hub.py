"""A mock of the Hub's model and dataset repositories on loopback, for the real `huggingface_hub` client."""

import base64
import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

_ROUTE = re.compile(r"(?:/api)?(?:/datasets|/models)?/(me/[\w-]+)/?([\w-]*)/?([\w-]*)/?([^?]*)")
# An LFS request has the action "batch", "upload" or "verify". The last two end in the object's SHA-256.
_LFS_ROUTE = re.compile(r"(?:/datasets)?/(me/[\w-]+)\.git/info/lfs/objects/(\w+)/?(\w*)")
_LFS_SUFFIXES = (".safetensors", ".parquet", ".bin")


class Failure(NamedTuple):
    """An error response. If `is_applied`, the request takes effect nevertheless, as behind a failing gateway."""

    status: int
    reason: str = "Injected failure."
    headers: tuple = ()
    is_applied: bool = False


class Repo:
    def __init__(self, private, files=(), gated=False):
        self.private, self.gated, self.commits, self.refs = private, gated, {}, {}
        self.lfs_objects = {}
        self.commit(dict(files))

    @property
    def files(self):
        return self.get_files("main")

    def get_files(self, revision):
        return self.commits[self.refs.get(revision, revision)]

    def commit(self, files):
        self.refs["main"] = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[self.refs["main"]] = files
        return self.refs["main"]


class _Handler(BaseHTTPRequestHandler):
    failure = None

    def send_body(self, body, status=200, headers=()):
        if self.failure:
            body, status = {"error": self.failure.reason}, self.failure.status
            headers = {"X-Error-Message": self.failure.reason, **dict(self.failure.headers)}
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def inject_failure(self, name, action):
        """Take the next pending failure of the request, and return whether it has been sent instead of a response."""
        failures = self.server.pending_failures.get((name, action))
        self.failure = failures.pop(0) if failures else None
        if is_rejected := bool(self.failure and not self.failure.is_applied):
            self.send_body({})
        return is_rejected

    def read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def send_not_found(self, resource, **headers):
        self.send_body({}, 404, {"X-Error-Code": f"{resource}NotFound", **headers})

    def parse_route(self):
        name, action, revision, path = match.groups() if (match := _ROUTE.match(self.path)) else ("",) * 4
        repo = self.server.repos.get(name)
        return name, action, path, repo, repo and repo.refs.get(revision or "main", revision)

    def do_GET(self):
        name, action, path, repo, commit = self.parse_route()
        if self.inject_failure(name, action):
            return None
        if repo is None or commit not in repo.commits:
            return self.send_not_found("Revision" if repo else "Repo")
        if repo.gated and action == "resolve" and path != "README.md":
            return self.send_body({}, 403, {"X-Error-Code": "GatedRepo"})
        files = repo.get_files(commit)
        object_ids = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action == "resolve" and path not in files:
            return self.send_not_found("Entry", **{"X-Repo-Commit": commit})
        if action == "resolve":
            return self.send_body(files[path], headers={"ETag": object_ids[path], "X-Repo-Commit": commit})
        if action == "tree":
            return self.send_body(
                [{"type": "file", "path": p, "size": len(files[p]), "oid": object_ids[p]} for p in files]
            )
        self.send_body(
            {"id": name, "sha": commit, "private": repo.private, "siblings": [{"rfilename": p} for p in files]}
        )

    do_HEAD = do_GET

    def do_PUT(self):
        content, (name, action, object_id) = self.read_body(), _LFS_ROUTE.match(self.path).groups()
        if not self.inject_failure(name, action):
            self.server.repos[name].lfs_objects[hashlib.sha256(content).hexdigest()] = content
            self.send_body({}, 200 if object_id in self.server.repos[name].lfs_objects else 400)

    def handle_lfs_request(self, request, name, action, object_id):
        stored = self.server.repos[name].lfs_objects
        if action == "verify":
            return self.send_body({}, 200 if len(stored.get(object_id, b"")) == request["size"] else 404)
        url = self.server.address + self.path.removesuffix("/batch")
        for entry in request["objects"]:
            if entry["oid"] not in stored:
                entry["actions"] = {step: {"href": f"{url}/{step}/{entry['oid']}"} for step in ("upload", "verify")}
        self.send_body({"transfer": "basic", "objects": request["objects"]})

    def do_POST(self):
        requests = [json.loads(line) for line in self.read_body().splitlines()]
        if match := _LFS_ROUTE.match(self.path):
            return self.inject_failure(match[1], match[2]) or self.handle_lfs_request(requests[0], *match.groups())
        name, action, _, repo, commit = self.parse_route()
        if self.path == "/api/repos/create":
            name, action = f"me/{requests[0]['name']}", "create"
        if self.inject_failure(name, action):
            return None
        is_dataset = "/datasets/" in self.path or requests[0].get("type") == "dataset"
        address = self.server.address + "/datasets" * is_dataset
        if action == "create":
            status = 409 if name in self.server.repos else 200
            self.server.repos.setdefault(name, Repo(private=requests[0].get("visibility") == "private"))
            return self.send_body({"url": f"{address}/{name}"}, status)
        if self.path == "/api/validate-yaml" and "\nlicense: unlisted\n" in requests[0]["content"]:
            return self.send_body({"errors": [{"message": '"license" must be one of [apache-2.0, mit]'}]}, 400)
        if action == "preupload":
            paths = [file["path"] for file in requests[0]["files"]]
            modes = {path: "lfs" if path.endswith(_LFS_SUFFIXES) else "regular" for path in paths}
            files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            return self.send_body({"files": files})
        if action == "tag":
            status = 409 if requests[0]["tag"] in repo.refs else 200
            repo.refs.setdefault(requests[0]["tag"], commit)
            return self.send_body({}, status)
        if action == "commit":
            if requests[0]["value"].get("parentCommit", commit) != commit:
                return self.send_body({"error": "A commit has happened since."}, 412)
            files = dict(repo.files)
            for request in requests:
                if request["key"] == "file":
                    files[request["value"]["path"]] = base64.b64decode(request["value"]["content"])
                elif request["key"] == "lfsFile":
                    files[request["value"]["path"]] = repo.lfs_objects[request["value"]["oid"]]
                elif request["key"] == "deletedFile":
                    del files[request["value"]["path"]]
            commit = repo.commit(files)
            return self.send_body({"commitOid": commit, "commitUrl": f"{address}/{name}/commit/{commit}"})
        self.send_body({})

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        # The list of `Failure`s for the next requests, by (repository, action).
        self.pending_failures = {}

    def get_environment(self, home):
        """Return the environment for a subprocess, because the client reads its endpoint when it is imported."""
        return os.environ | {
            "HF_ENDPOINT": self.address,
            "HF_HOME": str(home),
            "HF_TOKEN": "dummy",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "no_proxy": "127.0.0.1",
        }


@contextlib.contextmanager
def serve():
    with _Server() as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
