"""A front for gcp-storage-emulator that adds the rules which it lacks.

This is our own model of the service, written from Google's documentation of the JSON API. It shows
that tfenv agrees with our reading of those pages, and not that it agrees with Google Cloud.

- `ifGenerationMatch` is checked as an object is published or deleted, and 0 means no live object.
- Only the live generation can be read or copied, as in a bucket without versioning.
- A finished upload session repeats its last answer, and its last request may bring a checksum.
- A rewrite with a body takes all of its attributes from that body.
- A listing comes in pages.
- If `folders` is a set of names, the bucket is hierarchical and has those folders.
- A download names its generation, and is decompressed unless the client accepts gzip.
"""

import base64
import contextlib
import gzip
import hashlib
import http.client
import http.server
import json
import threading
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import google_crc32c

from tests.support.proxy import Handler

EDITABLE = ["cacheControl", "contentDisposition", "contentEncoding", "contentLanguage"]


class Answer(NamedTuple):
    status: int
    headers: dict
    content: bytes


def json_answer(status, value):
    return Answer(status, {"Content-Type": "application/json"}, json.dumps(value).encode())


def refusal(status, message):
    return json_answer(status, {"error": {"code": status, "message": message}})


UNMET = refusal(412, "At least one of the pre-conditions you specified did not hold.")
MISSING = refusal(404, "No such object")


def exchange(endpoint, method, url, body=b"", headers=None):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint).netloc)) as connection:
        connection.request(method, url, body, headers or {})
        response = connection.getresponse()
        framing = ("connection", "content-length")
        kept = {k: v for k, v in response.getheaders() if k.lower() not in framing}
        return Answer(response.status, kept, response.read())


def resource_path(url):
    bucket, _, key = url.removeprefix("gs://").partition("/")
    return f"/storage/v1/b/{bucket}/o/{quote(key, safe='')}"


def described(endpoint, url):
    """Ask for an object's description, with a client that shares no code with tfenv's."""
    return json.loads(exchange(endpoint, "GET", resource_path(url)).content)


def patch(endpoint, path, fields):
    headers = {"Content-Type": "application/json"}
    return exchange(endpoint, "PATCH", path, json.dumps(fields).encode(), headers)


def checksum(kind, data):
    made = hashlib.md5(data) if kind == "md5" else google_crc32c.Checksum(data)
    return base64.b64encode(made.digest()).decode()


class Session:
    def __init__(self):
        self.data = b""
        self.last_answer = None


class FrontHandler(Handler):
    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.route, query = urlsplit(self.path)[2:4]
        self.query = dict(parse_qsl(query))
        with self.server.lock:
            status, headers, content = self.answer()
        self.send_response_only(status)
        for header in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_DELETE = do_PATCH = serve

    def answer(self):
        if self.route.endswith("/storageLayout"):
            return json_answer(200, {"hierarchicalNamespace": {"enabled": self.has_folders}})
        if self.route.split("/")[5:6] == ["folders"]:
            return self.folders()
        if "upload_id" in self.query:
            return self.continue_upload()
        if "uploadType" in self.query:
            return self.pass_on() if self.holds(self.uploaded_path()) else UNMET
        if "/rewriteTo/" in self.route:
            return self.rewrite()
        if self.route.endswith("/o") and self.route.count("/") == 5:
            return self.page()
        path = self.route.removeprefix("/download")
        item = self.live(path)
        if not item or self.query.get("generation", item["generation"]) != item["generation"]:
            return MISSING
        if not self.holds(path):
            return UNMET
        return self.download(item) if self.query.get("alt") == "media" else self.pass_on()

    @property
    def has_folders(self):
        return self.server.folders is not None

    def folders(self):
        if not self.has_folders:
            return refusal(409, "The bucket does not support hierarchical namespace.")
        folders, query = self.server.folders, self.query
        if self.command == "GET":
            names = [name for name in sorted(folders) if name.startswith(query.get("prefix", ""))]
            start, end = query.get("startOffset", ""), query.get("endOffset", "\uffff")
            return json_answer(200, {"items": [{"name": n} for n in names if start <= n < end]})
        if (name := unquote(self.route.split("/")[6])) not in folders:
            return MISSING
        below = self.route.partition("/folders")[0] + "/o?prefix=" + quote(name)
        objects = json.loads(exchange(self.server.target, "GET", below).content)["items"]
        if objects or any(each.startswith(name) for each in folders - {name}):
            return refusal(409, "The folder you tried to delete is not empty.")
        folders.remove(name)
        return Answer(204, {}, b"")

    def pass_on(self):
        return exchange(self.server.target, self.command, self.path, self.body, dict(self.headers))

    def live(self, path):
        answer = exchange(self.server.target, "GET", path)
        return json.loads(answer.content) if answer.status == 200 else None

    def holds(self, path):
        wanted = self.query.get("ifGenerationMatch")
        return wanted is None or wanted == (self.live(path) or {"generation": "0"})["generation"]

    def uploaded_path(self):
        # The emulator's address for a session repeats the query that began it.
        return f"{self.route.removeprefix('/upload')}/{quote(self.query['name'], safe='')}"

    def continue_upload(self):
        session = self.server.sessions.setdefault(self.query["upload_id"], Session())
        if self.command == "DELETE":
            session.last_answer = session.last_answer or refusal(499, "Cancelled")
        if not session.last_answer:
            data = session.data + self.body
            is_last = self.headers["Content-Range"].endswith(f"/{len(data)}")
            answer = (is_last and self.objection_to(data)) or self.pass_on()
            if answer.status == 308:
                session.data = data
                return answer if data else Answer(308, {}, b"")
            session.last_answer = answer
        session.data = b""
        return session.last_answer

    def objection_to(self, data):
        kind, _, given = self.headers.get("X-Goog-Hash", "").partition("=")
        if kind and given != (found := checksum(kind, data)):
            return refusal(400, f'Provided {kind} "{given}" doesn\'t match calculated "{found}".')
        return None if self.holds(self.uploaded_path()) else UNMET

    def rewrite(self):
        source, _, destination = self.route.partition("/rewriteTo")
        destination, item = "/storage/v1" + destination, self.live(source)
        if not item or self.query.get("sourceGeneration", item["generation"]) != item["generation"]:
            return MISSING
        if not self.holds(destination):
            return UNMET
        answer = self.pass_on()
        if answer.status != 200:
            return answer
        fields = {"storageClass": "STANDARD"}
        if given := json.loads(self.body or "{}"):
            fields |= dict.fromkeys([*EDITABLE, "contentType"], "") | {"metadata": {}} | given
        resource = json.loads(patch(self.server.target, destination, fields).content)
        return json_answer(200, json.loads(answer.content) | {"resource": resource})

    def page(self):
        answer = self.pass_on()
        if answer.status != 200:
            return answer
        listing = json.loads(answer.content)
        entries = [(item["name"], "items", item) for item in listing["items"]]
        prefixes, start = set(listing["prefixes"]), self.query.get("prefix", "")
        if self.has_folders and self.query.get("includeFoldersAsPrefixes") == "true":
            below = [n.removeprefix(start) for n in self.server.folders if n.startswith(start)]
            prefixes |= {start + name for name in below if name.count("/") == 1}
        entries += [(prefix, "prefixes", prefix) for prefix in prefixes]
        after = bytes.fromhex(self.query.get("pageToken", "")).decode()
        entries = sorted((each for each in entries if each[0] > after), key=lambda each: each[:2])
        size = min(int(self.query.get("maxResults", 1000)), self.server.page_size)
        page = {"kind": "storage#objects"}
        for _, field, value in entries[:size]:
            page.setdefault(field, []).append(value)
        if entries[size:]:
            page["nextPageToken"] = entries[size - 1][0].encode().hex()
        return json_answer(200, page)

    def download(self, item):
        # The emulator fails on metadata that a header cannot carry, so that is put aside.
        path, metadata = self.route.removeprefix("/download"), item.get("metadata")
        if metadata:
            patch(self.server.target, path, {"metadata": {}})
        status, headers, content = self.pass_on()
        if metadata:
            patch(self.server.target, path, {"metadata": metadata})
        encoding = item.get("contentEncoding") or "identity"
        headers["X-Goog-Generation"] = item["generation"]
        headers["X-Goog-Stored-Content-Length"] = str(item["size"])
        headers["X-Goog-Stored-Content-Encoding"] = encoding
        if encoding == "gzip" and "gzip" not in self.headers.get("Accept-Encoding", ""):
            whole = exchange(self.server.target, "GET", self.path).content
            return Answer(200, headers, gzip.decompress(whole))
        if encoding != "identity":
            headers["Content-Encoding"] = encoding
        return Answer(status, headers, content)


class Front(http.server.ThreadingHTTPServer):
    """Serves one request at a time, so that a check and the change after it are one step."""

    request_queue_size = 256

    def __init__(self, emulator):
        super().__init__(("127.0.0.1", 0), FrontHandler)
        self.target = emulator
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.page_size = 1000
        self.folders = None
        self.sessions = {}
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
