"""A reverse proxy on loopback: a load balancer, a TLS front, and a source of faults."""

import gzip
import http.client
import itertools
import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support.programs import require_program

HANG = "hang"
LOSE_THE_ANSWER = "lose the answer"


def certificate(folder):
    """A self-signed certificate for 127.0.0.1, with its key in the same file."""
    path = folder / "proxy.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", path]
    names = ["-subj", "/CN=proxy", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [require_program("openssl", "openssl"), "req", "-x509", *key, *names]
    public = subprocess.run(command, check=True, capture_output=True).stdout
    path.write_bytes(path.read_bytes() + public)
    return path


class Proxy:
    """Passes requests to its upstreams in turn, and answers 502 for one that is down.

    `fault(batch)` sees each ingest batch. It returns None to pass it on, `HANG`, `LOSE_THE_ANSWER`, or a status
    with optional headers.
    """

    def __init__(self, *upstreams, fault=lambda batch: None, prefix="", tls=None):
        self.fault = fault
        self.batches = []
        self.targets = []
        self._prefix = prefix
        self._upstreams = itertools.cycle(upstreams)
        self._closed = threading.Event()
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                proxy._answer(self)

            do_POST = do_GET

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *killed_client: None
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls)
            self._server.socket = context.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}{prefix}"

    def _answer(self, request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        self.targets.append(request.path)
        fault = None
        if request.path.endswith("/ingest"):
            self.batches.append(json.loads(gzip.decompress(body)))
            fault = self.fault(self.batches[-1])
        if fault == HANG:
            self._closed.wait()
        status, headers, content = (*fault, b"") if isinstance(fault, tuple) else (fault, {}, b"")
        if fault in (None, LOSE_THE_ANSWER):
            status, headers, content = self._forward(request, body)
        if fault in (HANG, LOSE_THE_ANSWER):
            request.close_connection = True
            return
        request.send_response_only(status)
        for name, value in {**headers, "content-length": len(content)}.items():
            request.send_header(name, value)
        request.end_headers()
        request.wfile.write(content)

    def _forward(self, request, body):
        # As a forward proxy is asked, the target is a whole URL.
        target = urlsplit(request.path)._replace(scheme="", netloc="").geturl()
        if not target.startswith(f"{self._prefix}/"):
            return 404, {}, b""
        upstream = http.client.HTTPConnection(urlsplit(next(self._upstreams)).netloc)
        try:
            upstream.request(request.command, target.removeprefix(self._prefix), body, dict(request.headers))
            answer = upstream.getresponse()
            headers = {name.lower(): value for name, value in answer.getheaders()}
            headers.pop("transfer-encoding", None)
            return answer.status, headers, answer.read()
        except (OSError, http.client.HTTPException):
            return 502, {}, b""
        finally:
            upstream.close()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()


def in_turn(*faults):
    """These faults for the first batches, and none after."""
    left = list(faults)
    return lambda batch: left.pop(0) if left else None
