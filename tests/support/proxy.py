"""An HTTP proxy on loopback that misbehaves on request."""

import contextlib
import http.client
import http.server
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

SLOW_STEP_BYTES = 32 << 10
SLOW_STEP_SECONDS = 0.02


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: Mapping[str, str] = {}


class LoseReply(NamedTuple):
    """Passes the request on, calls `then`, and drops the connection."""

    then: Callable[[], object]


class Received(NamedTuple):
    request: str
    headers: Mapping[str, str]
    length: int


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def serve(self):
        request = f"{self.command} {self.path}"
        action = self.server.action_for(request)
        with self.server.under_way():
            time.sleep(self.server.delay)
        length = int(self.headers.get("Content-Length", 0))
        if action in ("stay silent", "cut request"):
            self.close_connection = True
            self.server.stopping.wait() if action == "stay silent" else self.rfile.read(length // 2)
            return
        body = b"".join(map(self.rfile.read, steps(length, action)))
        self.server.received.append(Received(request, self.headers, len(body)))
        if callable(action):
            action = action()
        if isinstance(action, int):
            action = Reply(action)
        if isinstance(action, Reply):
            headers = [*action.headers.items(), ("Content-Length", str(len(action.body)))]
            self.reply(action.status, headers, b"" if self.command == "HEAD" else action.body, None)
            return
        if action == "change a byte":
            middle = len(body) // 2
            body = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
        with contextlib.closing(http.client.HTTPConnection(self.server.target)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            content = response.read()
        if isinstance(action, LoseReply):
            action.then()
        if action == "lose reply" or isinstance(action, LoseReply):
            self.close_connection = True
            return
        framing = ("transfer-encoding", "connection")
        headers = [item for item in response.getheaders() if item[0].lower() not in framing]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(content))))
        if status := self.server.statuses.get(response.status):
            self.reply(status, [("Content-Length", "0")], b"", None)
        else:
            self.reply(response.status, headers, content, action)

    def reply(self, status, headers, content, action):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if share := {"cut reply": 2, "cut reply early": 20}.get(isinstance(action, str) and action):
            content, self.close_connection = content[: len(content) // share], True
        self.server.bytes_served += len(content)
        rest = memoryview(content)
        for size in steps(len(content), action):
            self.wfile.write(rest[:size])
            rest = rest[size:]

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


def steps(length, action):
    if action != "crawl":
        yield length
        return
    for start in range(0, length, SLOW_STEP_BYTES):
        time.sleep(SLOW_STEP_SECONDS)
        yield min(SLOW_STEP_BYTES, length - start)


class Proxy(http.server.ThreadingHTTPServer):
    """`requests` lists what came, as "METHOD /path?query", and `received` adds the headers.

    Each request is held up for `delay` seconds, and `most_at_once` counts those held together.
    `statuses` maps a status of the server's to one that is answered in its place.
    """

    request_queue_size = 256

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), Handler)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.target = endpoint.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.received = []
        self.bytes_served = 0
        self.statuses = {}
        self.delay = 0
        self.most_at_once = self.at_once = 0
        self.rules = []
        self.fired = 0
        self.stopping = threading.Event()
        self.lock = threading.Lock()

    def on(self, pattern, action, times=1):
        """Act on the next requests that match.

        The action is a status or a `Reply` to answer with, a `LoseReply`, or "stay silent",
        "cut request", "lose reply", "cut reply", "cut reply early", "change a byte" or "crawl".
        A function is called before the request is passed on, and returns an action or None.
        """
        self.rules.append([re.compile(pattern), action, times])

    def action_for(self, request):
        with self.lock:
            self.requests.append(request)
            for rule in self.rules:
                if rule[2] > 0 and rule[0].search(request):
                    rule[2] -= 1
                    self.fired += 1
                    return rule[1]
        return None

    @contextlib.contextmanager
    def under_way(self):
        with self.lock:
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
        yield
        with self.lock:
            self.at_once -= 1

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.stopping.set()
        self.shutdown()
        self.server_close()
