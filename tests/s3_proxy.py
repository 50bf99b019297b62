"""A loopback proxy in front of the test S3 server, which lets a test watch requests and spoil them."""

import http.client
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    """`meddle(request)` gives None to pass it on, a status to answer with, "drop", or "cut" for half an answer."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Request)
        self.upstream, self.url = upstream.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.meddle, self.lock = lambda request: None, threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Tests kill clients.
        with suppress(ConnectionError, ValueError):
            super().handle()

    def relay(self):
        self.body = self._read_body()
        with self.server.lock:
            verdict = self.server.meddle(self)
        self.close_connection = verdict in ("drop", "cut")
        if isinstance(verdict, int):
            self._answer(verdict, [("Content-Length", "0")], b"")
        elif verdict != "drop":
            headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
            with closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
                chunked = "Transfer-Encoding" in self.headers
                upstream.request(self.command, self.path, self.body, headers, encode_chunked=chunked)
                answer = upstream.getresponse()
                body = answer.read()
            headers = [(k, v) for k, v in answer.getheaders() if k.lower() != "transfer-encoding"]
            headers += [] if answer.getheader("Content-Length") else [("Content-Length", str(len(body)))]
            self._answer(answer.status, headers, body[: len(body) // 2] if verdict == "cut" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass

    def _read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
