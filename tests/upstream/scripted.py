"""An upstream that answers as a test says, for what real ones do only rarely."""

import json
import queue
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def scripted_upstream():
    """Put replies in `replies`. A request waits for one, and is noted in `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.replies, server.requests = queue.Queue(), []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def document(status, body, **headers):
    return status, {"content-type": "application/json", **headers}, [json.dumps(body)]


def stream(*parts):
    """A part is a chunk, raw text, or an event to wait for."""
    parts = [f"data: {json.dumps(it)}\n\n" if isinstance(it, dict) else it for it in parts]
    return 200, {"content-type": "text/event-stream"}, parts


def text(piece, finish_reason=None):
    return {"choices": [{"index": 0, "text": piece, "finish_reason": finish_reason}]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.path, self.headers, json.loads(body or "null")))
        with suppress(queue.Empty, ConnectionError):
            status, headers, parts = self.server.replies.get(timeout=60)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            for part in parts:
                self.wfile.write(part.encode()) if isinstance(part, str) else part.wait(60)

    do_GET = do_POST

    def log_message(self, *_):
        pass
