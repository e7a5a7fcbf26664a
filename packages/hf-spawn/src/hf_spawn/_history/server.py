"""`hf-watch serve`: the report as a live page, and as metrics. It serves nothing else, and changes nothing."""

import importlib.util
import ipaddress
import socket
import socketserver
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from hf_spawn._errors import UsageError
from hf_spawn._history.render.page import page

_TEXT = "text/plain; charset=utf-8"
NO_METRICS = "/metrics needs prometheus_client: pip install prometheus-client"


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, read: Callable[[], dict[str, Any]], host: str, port: int) -> None:
        self.routes = {"/": lambda: ("text/html; charset=utf-8", page(read(), is_live=True).encode())}
        if importlib.util.find_spec("prometheus_client"):
            from hf_spawn._history.metrics import Metrics

            self.routes["/metrics"] = Metrics(read).render
        try:
            self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port."
            ) from None
        self.names = (host.lower(), "localhost")

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if not self._is_meant_for_us():
            self._answer(403, _TEXT, b"Ask for localhost, or start hf-watch serve with --host.\n")
        elif route := self.server.routes.get(path):
            try:
                answer = (200, *route())
            except (OSError, ValueError, UsageError) as error:
                answer = (503, _TEXT, f"{error}\n".encode(errors="replace"))
            self._answer(*answer)
        elif path == "/metrics":
            self._answer(501, _TEXT, f"{NO_METRICS}\n".encode())
        else:
            self._answer(404, _TEXT, b"There are only / and /metrics.\n")

    def _is_meant_for_us(self) -> bool:
        """A web page could reach loopback through a name of its own, and read the job's stacks."""
        if not ipaddress.ip_address(self.server.socket.getsockname()[0]).is_loopback:
            return True
        try:
            name = urlsplit("//" + self.headers.get("Host", "localhost")).hostname
            return name in self.server.names or bool(ipaddress.ip_address(name or ""))
        except ValueError:
            return False

    def _answer(self, status: int, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        try:
            self.end_headers()
            self.wfile.write(body)
        except OSError:  # the reader has gone
            self.close_connection = True

    def log_message(self, format: str, *args: Any) -> None:
        pass
