"""Puts the console together."""

from importlib import resources

from fastapi import Depends, FastAPI, Response
from fastapi.staticfiles import StaticFiles
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from .._api import ConfigError, Runs
from . import _api, _guards, _inbox, _problems, _run_pages
from ._access import Authenticate, signed_in

_LARGEST_BODY = 2**20


def create_app(runs: Runs, *, authenticate: Authenticate) -> FastAPI:
    """Return the console and its API as an app, to serve or to mount under any path.

    Args:
        runs: The runs to show.
        authenticate: Is given each request, and returns its `User`, or `None` for a 401. It may be sync or async, and
            may raise FastAPI's `HTTPException`, for example to redirect to a login page.

    Raises:
        ConfigError: An argument has the wrong type.

    Example:
        ```py
        app.mount("/agents", create_app(Runs(), authenticate=authenticate))
        ```
    """
    if not isinstance(runs, Runs):
        raise ConfigError(f"create_app takes a Runs, such as Runs(), not {runs!r}.")
    if not callable(authenticate):
        raise ConfigError(f"authenticate= takes a function from a request to a User or None, not {authenticate!r}.")
    # FastAPI's own route for the OpenAPI document would need no user, and its pages load scripts from another host.
    app = FastAPI(title="Flyte agents", version="1", openapi_url=None, redirect_slashes=False)
    app.state.runs, app.state.authenticate, app.state.streams = runs, authenticate, set()
    app.state.how_to_sign_in = "You are not signed in."
    for router in (_api.router, _api.documents, _inbox.router, _run_pages.router):
        app.include_router(router, dependencies=[Depends(signed_in), Depends(_guards.same_origin)])
    report_css = resources.files("flyteplugins.agents.core._report").joinpath("report.css").read_bytes()
    app.add_route("/static/report.css", lambda _: Response(report_css, media_type="text/css"), include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]), name="static")
    _problems.handle_in(app)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_LARGEST_BODY)
    app.add_middleware(_guards.SecurityHeaders)
    return app
