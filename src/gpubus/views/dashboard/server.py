"""The dashboard's HTTP: who may ask, and the four things that they may ask for."""

import asyncio
import hmac
import json
import re
import secrets
import sys
from collections.abc import Coroutine, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from gpubus.home.addresses import LOOPBACK
from gpubus.home.machine import now_s
from gpubus.messages.jobs import Selection
from gpubus.model.errors import GpubusError, InputError
from gpubus.reports.page import figure
from gpubus.services.client.operations import only
from gpubus.views.dashboard import metrics, sections
from gpubus.views.dashboard.curves import Runs
from gpubus.views.dashboard.page import POLICY, page
from gpubus.views.dashboard.source import SPANS_S, Source

T = TypeVar("T")
PATIENCE_S = 10.0
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?")  # A tunnel has any port.
_HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def new_token() -> str:
    return secrets.token_urlsafe(24)


class Server(ThreadingHTTPServer):
    def __init__(self, port: int, metrics_token: str, source: Source, runs: Runs) -> None:
        super().__init__((LOOPBACK, port), _Handler)
        # New each time, since anyone may take the port and hear an old one from a browser.
        self.token, self.metrics_token = new_token(), metrics_token
        self.source, self._runs = source, runs
        self._loop = asyncio.get_running_loop()

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own would wait for a name server.

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # Else a browser has hung up.
            super().handle_error(request, client_address)

    def parts(self, fields: Mapping[str, str]) -> dict[str, str]:
        choices = sections.Choices(search=fields.get("search", "")[:200])
        if fields.get("span") in SPANS_S:
            choices = choices._replace(span=fields["span"])
        parts = {"job": "", "runs": "".join(map(figure, self._runs.panels()))}
        try:
            if fields.get("job") and not self.source.sight.board.trouble:
                job_id = _id_in(fields["job"])
                parts["job"] = sections.of_a_job(self.on_loop(self.source.open(job_id)))
        except GpubusError as error:
            parts["job"] = sections.warning(str(error))
        return parts | sections.of_the_cluster(self.source.sight, choices)

    def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            limited = asyncio.wait_for(work, PATIENCE_S)
            return asyncio.run_coroutine_threadsafe(limited, self._loop).result()
        except TimeoutError:
            raise GpubusError("the cluster does not answer.\n`gpubus doctor` says why.") from None


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        fields = dict(parse_qsl(query))
        if refusal := self._refusal(path, fields):
            self._send(refusal[1], status=refusal[0])
            return
        self.server.source.watched_s = now_s()
        try:
            self._answer(f"{self.command} {path}", fields)
        except GpubusError as error:
            self._send(str(error), status=HTTPStatus.BAD_REQUEST)

    do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        """An address holds the token."""

    def _refusal(self, path: str, fields: Mapping[str, str]) -> tuple[HTTPStatus, str] | None:
        """Another site's page can reach loopback too, and by a name of its own."""
        host = self.headers.get("Host", "").lower()
        if not _OWN_HOST.fullmatch(host):
            return HTTPStatus.FORBIDDEN, "Ask for localhost. From elsewhere, use ssh -L."
        if self.headers.get("Origin", f"http://{host}").lower() != f"http://{host}":
            return HTTPStatus.FORBIDDEN, "Another site's page may not use this."
        given = self.headers.get("Authorization", "").removeprefix("Bearer ")
        given = given or fields.get("token", "")
        tokens = [self.server.token, *[self.server.metrics_token] * (path == "/metrics")]
        if not any(hmac.compare_digest(given.encode(), token.encode()) for token in tokens):
            return (
                HTTPStatus.UNAUTHORIZED,
                "Open the whole address that `gpubus dashboard` last printed.",
            )
        return None

    def _answer(self, route: str, fields: Mapping[str, str]) -> None:
        server = self.server
        if route == "GET /":
            self._send(page(server.parts({}), sections.Choices().span), "text/html; charset=utf-8")
        elif route == "GET /live":
            self._send(json.dumps(server.parts(fields)), "application/json")
        elif route == "GET /metrics":
            self._send(metrics.exposition(server.source.sight).decode(), metrics.CONTENT_TYPE)
        elif route == "POST /cancel":
            job_id = _id_in(fields.get("sweep") or fields.get("job", ""))
            selection = Selection(sweep=job_id) if "sweep" in fields else only(job_id)
            self._send(str(server.on_loop(server.source.cancel(selection))), "application/json")
        else:
            self._send("There is / and /metrics.", status=HTTPStatus.NOT_FOUND)

    def _send(
        self, body: str, kind: str = "text/plain; charset=utf-8", status: HTTPStatus = HTTPStatus.OK
    ) -> None:
        data = body.encode(errors="backslashreplace")
        self.send_response(status)
        for name, value in {**_HEADERS, "Content-Type": kind, "Content-Length": len(data)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)


def _id_in(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise InputError(f"{text[:40]!r} is not a job id.")
    return int(text)
