"""A request's path, as the routes want it."""

from starlette.types import ASGIApp, Receive, Scope, Send

_FOR_PROGRAMS = ("/api/", "/metrics/", "/healthz/")


class PathMiddleware:
    """Makes the proxy's prefix optional, which uvicorn's `root_path` does not, and the slash at the end too."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app, self._root_path = app, root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"]
            # No redirect: curl shows one just as it shows a DELETE that worked, and it would lose the prefix.
            if path.endswith("/") and path.removeprefix(self._root_path).startswith(_FOR_PROGRAMS):
                path = path.rstrip("/")
            scope = {**scope, "path": path, "root_path": self._root_path}
        await self._app(scope, receive, send)
