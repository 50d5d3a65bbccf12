"""Stands between a client and a gateway on loopback, and misbehaves as networks and proxies do."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOSE_ANSWER = object()


class Relay(ThreadingHTTPServer):
    """Each request takes one of `faults`: LOSE_ANSWER, or a (status, headers, body) to give."""

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api, self.faults, self.arrivals = api, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        relay = self.server
        relay.arrivals.append(time.monotonic())
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = relay.faults.pop(0) if relay.faults else None
        if isinstance(fault, tuple):
            return self.answer(*fault)
        response = relay.api.request(
            self.command, self.path, content=body, headers=dict(self.headers)
        )
        if fault is not LOSE_ANSWER:
            self.answer(response.status_code, response.headers, response.content)
        return None

    def do_GET(self):
        self.do_POST()

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in {**headers, "connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
