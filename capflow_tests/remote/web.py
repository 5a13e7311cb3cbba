"""A web server of the tests' own, on loopback, whose every answer a test can set."""

import io
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def picture(seed, side=24):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)).save(file, "PNG")
    return file.getvalue()


@dataclass
class Answer:
    """`length` is the Content-Length to claim; False sends none."""

    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0
    length: int | bool | None = None


class Site(ThreadingHTTPServer):
    """`pages` maps a path to bytes, an Answer, or a list of them to give in turn, the last one for ever."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.requests = {}, []
        self.busy = self.most_busy = 0
        self.lock = threading.Lock()

    def url(self, path, host="127.0.0.1"):
        return f"http://{host}:{self.server_port}{path}"

    def asked(self):
        """The paths that were fetched since the last call."""
        requests, self.requests = self.requests, []
        return sorted(path for method, path, _ in requests if method == "GET")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        with site.lock:
            site.requests.append((self.command, self.path, time.monotonic()))
            page = site.pages.get(self.path, Answer(b"gone", 404))
            if isinstance(page, list):
                page = page.pop(0) if len(page) > 1 else page[0]
            site.busy += 1
            site.most_busy = max(site.most_busy, site.busy)
        answer = page if isinstance(page, Answer) else Answer(page)
        time.sleep(answer.delay)
        with site.lock:
            site.busy -= 1
        with suppress(ConnectionError):
            self.send_response(answer.status)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            if answer.length is not False:
                self.send_header("Content-Length", answer.length or len(answer.body))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(answer.body)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *arguments):
        pass


@contextmanager
def running(server):
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        thread.join()
        server.server_close()
