"""Keeps pages on other origins from changing runs or framing the console, and keeps injected markup from running."""

from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; connect-src 'self'; "
    "img-src 'self' data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


class SecurityHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(HEADERS)
                # A static file has an ETag. Anything else is one user's, and soon out of date.
                headers.setdefault("Cache-Control", "no-cache" if "etag" in headers else "no-store")
            await send(message)

        await self._app(scope, receive, send_with_headers)


async def same_origin(request: Request) -> None:
    """Refuse a change that a page on another origin asks for. A browser says where it is from; a script need not."""
    if request.method in ("GET", "HEAD"):
        return
    headers = request.headers
    if site := headers.get("sec-fetch-site"):  # This holds behind a proxy that rewrites `Host`, too.
        is_own = site in ("same-origin", "none")
    else:
        source = headers.get("origin") or headers.get("referer")
        is_own = source is None or _host_of(source) == headers.get("host", "").lower()
    if not is_own:
        raise HTTPException(403, "A page on another site cannot change runs.")


def _host_of(url: str) -> str | None:
    try:
        return urlsplit(url).netloc.lower() or None
    except ValueError:
        return None
