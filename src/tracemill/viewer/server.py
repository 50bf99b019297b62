"""Serves the viewer on loopback, to whoever has its secret."""

import errno
import os
import secrets
import socket
import threading
import webbrowser
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tracemill.errors import TracemillError, UsageError
from tracemill.explore.dataset import Dataset
from tracemill.explore.report import templates
from tracemill.explore.search import equal_to
from tracemill.folder.manifest import Rebuilt
from tracemill.viewer import conversation, pages
from tracemill.viewer.folder import Build, Folder
from tracemill.viewer.pages import Page, Visit
from tracemill.viewer.review import Change, Review

_HOST = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_PAGES: dict[str, Callable[[Visit], Page | Response]] = {
    "/": pages.overview,
    "/traces": pages.traces,
    "/neighbour": pages.neighbour,
    "/ideas": pages.ideas,
    "/verdicts": pages.verdicts,
    "/trace": conversation.turns,
    "/rows": conversation.rows,
    "/tokens": conversation.tokens,
    "/group": conversation.group,
    "/image": conversation.image,
}


def serve(dataset: Dataset, port: int, verdicts: str | None, browse: bool, announce: Callable[[str], None]) -> None:
    """Serves a folder until the process is interrupted. It calls `announce` with the address once it listens."""
    if verdicts and dataset.manifest["kind"] == "release":
        raise UsageError(f"{dataset.folder} is a release. Give --verdicts with the built folder that it came from.")
    site = _Site(Folder(dataset), Review(dataset, verdicts) if dataset.manifest["kind"] == "build" else None)
    with _listen(port) as listener:
        port = listener.getsockname()[1]
        secret, ticket = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        guard = Middleware(_Guard, secret=secret, ticket=ticket, cookie=f"tracemill-{port}")
        app = Starlette(routes=site.routes(), middleware=[guard], exception_handlers={404: site.not_found})
        announce(f"http://{_HOST}:{port}/?secret={secret}")
        if browse:
            address = f"http://{_HOST}:{port}/?secret={ticket}"
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        settings = uvicorn.Config(
            app, log_level="error", lifespan="off", ws="none", proxy_headers=False, timeout_graceful_shutdown=2
        )
        uvicorn.Server(settings).run([listener])


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        cause = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used: {os.strerror(error.errno or 0)}"
        raise TracemillError(f"port {port} {cause}. Choose another, or leave out --port for a free one.") from None


class _Guard(BaseHTTPMiddleware):
    """Refuses a request for another host name, from another origin, or without the secret.

    The ticket stands in for the secret once. It goes on the browser's command line, which other users can read.
    """

    def __init__(self, app: ASGIApp, secret: str, ticket: str, cookie: str) -> None:
        super().__init__(app)
        self._secret, self._cookie, self._tickets = secret, cookie, [ticket]

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        response = self._intercept(request) or await call_next(request)
        response.headers.update(_HEADERS)
        return response

    def _intercept(self, request: Request) -> Response | None:
        """Returns the answer to a request that is not to reach a page."""
        headers, host = request.headers, request.headers.get("host", "")
        # Any port will do, since a tunnel may change it.
        name, _, port = host.partition(":")
        if name not in (_HOST, "localhost") or not (port or "80").isdecimal():
            return PlainTextResponse(f"The viewer answers only to {_HOST} and localhost.", 421)
        is_read = request.method in ("GET", "HEAD")
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if headers.get("origin", f"http://{host}" if is_read else "") != f"http://{host}" or (
            is_foreign and not (is_read and headers.get("sec-fetch-dest") == "document")
        ):
            return PlainTextResponse("The viewer takes no request from another site.", 403)
        if self._admits(request.query_params.get("secret", "")):
            response = RedirectResponse(request.url.remove_query_params("secret"), 303)
            response.set_cookie(self._cookie, self._secret, httponly=True, samesite="lax")
            return response
        if not _same(request.cookies.get(self._cookie, ""), self._secret):
            return PlainTextResponse("Open the whole address that `tracemill view` printed. It holds a secret.", 403)
        return None

    def _admits(self, given: str) -> bool:
        if self._tickets and _same(given, self._tickets[0]):
            return bool(self._tickets.pop())
        return _same(given, self._secret)


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


class _Site:
    """The answers to the requests that were let in."""

    def __init__(self, folder: Folder, review: Review | None) -> None:
        self._folder, self._review = folder, review
        self._templates = templates("tracemill.viewer", "tracemill.explore")
        self._templates.globals |= {"url": pages.url, "equal_to": equal_to, "folder": folder.location, "review": review}
        self._templates.filters["json"] = lambda value: msgspec.json.encode(value).decode()

    def routes(self) -> list[Route]:
        """Returns a route for each page and each static file. No part of a request ever names a file."""
        own, said = files("tracemill.viewer") / "static", files("tracemill.explore") / "templates/said.css"
        style = (own / "viewer.css").read_bytes() + said.read_bytes()
        return [
            *(Route(path, self._page) for path in _PAGES),
            Route("/viewer.css", lambda _: Response(style, media_type="text/css")),
            Route("/viewer.js", lambda _: Response((own / "viewer.js").read_bytes(), media_type="text/javascript")),
            Route("/stamp", self._stamp_now),
            Route("/verdict", self._save, methods=["POST"]),
        ]

    def not_found(self, request: Request, error: Exception) -> Response:
        return self._failure(request, "The viewer has no such page.", 404)

    def _page(self, request: Request) -> Response:
        given = {name: value for name, value in request.query_params.items() if value}
        awaited, stamp = request.headers.get("x-wait", "").split(), ""

        def answer(build: Build) -> Response:
            nonlocal stamp
            stamp = self._stamp(build)
            page = _PAGES[request.url.path](Visit(build, self._review, given, awaited))
            return page if isinstance(page, Response) else self._render(request, page, build.dataset, stamp)

        try:
            # A watched run can be rebuilt in less time than its plots take. They are drawn again for the next build.
            return self._folder.read(answer, exact=request.url.path != "/")
        except (TracemillError, OSError) as error:
            status = 400 if isinstance(error, UsageError) else 503 if isinstance(error, Rebuilt) else 404
            return self._failure(request, str(error), status, stamp)

    def _failure(self, request: Request, message: str, status: int, stamp: str = "") -> Response:
        return self._render(request, Page("failure.html", {"message": message}, status), None, stamp)

    def _render(self, request: Request, page: Page, dataset: Dataset | None, stamp: str) -> Response:
        shared: dict[str, Any] = {"path": request.url.path, "manifest": dataset and dataset.manifest, "stamp": stamp}
        text = self._templates.get_template(page.template).render(shared | page.values)
        return HTMLResponse(text.encode(errors="backslashreplace"), page.status)

    def _stamp(self, build: Build) -> str:
        """Returns a text that changes with the build and with the verdicts. An open page asks for it to keep up."""
        return f"{build.stamp} {self._review.stamp if self._review else ''}"

    def _stamp_now(self, request: Request) -> Response:
        try:
            return PlainTextResponse(self._stamp(self._folder.latest()))
        except (TracemillError, OSError) as error:
            return PlainTextResponse(str(error), 503)

    async def _save(self, request: Request) -> Response:
        def save(body: bytes) -> dict[str, Any]:
            if self._review is None:
                raise TracemillError("a release takes no verdicts.")
            append = partial(self._review.save, change=msgspec.json.decode(body, type=Change))
            before, after = self._folder.read(append, exact=False)
            states = [{"verdict": each.verdict, "note": each.note} for each in (before, after)]
            return {"before": states[0], "after": states[1]}

        try:
            return JSONResponse(await run_in_threadpool(save, await request.body()))
        except (msgspec.DecodeError, TracemillError, OSError) as error:
            return PlainTextResponse(str(error), 400)
