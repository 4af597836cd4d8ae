"""The TensorBoard tab. Every TensorBoard imports this file, so all else is imported on first use."""

import hashlib
from base64 import b64encode
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request, Response

if TYPE_CHECKING:
    from .log_folder import LogFolder
    from .page import Page

_ENTRY = 'export function render() { location.replace(new URL("index.html", document.baseURI)); }'


class LoopprofPlugin(TBPlugin):
    """Serves the page. A request names a run folder or a cycle by a key from our listings, never a path."""

    plugin_name = "loopprof"

    def __init__(self, context: TBContext) -> None:
        self._location = context.logdir or ""

    @cached_property
    def _log_folder(self) -> "LogFolder":
        from .log_folder import LogFolder

        return LogFolder(self._location)

    def is_active(self) -> bool:
        """Is true before the first run too: TensorBoard asks only once, and the page waits for one."""
        return bool(self._location)

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/index.js", tab_name="Loopprof", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        return {
            "/index.js": _route(lambda request: Respond(request, _ENTRY, "text/javascript")),
            "/index.html": _route(self._document),
            "/folders": _route(self._folders),
            "/page": _route(self._page),
            "/state": _route(self._state),
            "/cycle": _route(self._cycle),
            "/trace": _route(self._trace),
        }

    def _document(self, request: Request) -> Response:
        from ..views.html.document import document, scripts

        hashes = [b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts()]
        return Respond(request, document("Runs"), "text/html", csp_scripts_sha256s=hashes)

    def _folders(self, request: Request) -> Response:
        return Respond(request, list(self._log_folder.run_folders()), "application/json")

    def _chosen(self, request: Request) -> "Page":
        folder, started = (request.args.get(name, "") for name in ("folder", "started"))
        return self._log_folder.page(folder, started, request.args.get("rank", type=int))

    def _page(self, request: Request) -> Response:
        page = self._chosen(request)
        if page.version == request.args.get("unless"):
            return Respond(request, "", "text/plain", code=204)
        return Respond(request, page.content, "application/gzip")

    def _state(self, request: Request) -> Response:
        from ..views.html.data import packed, state_data

        page = self._chosen(request)
        return Respond(request, packed(state_data(page.statuses(), page.error)), "application/gzip")

    def _cycle(self, request: Request) -> Response:
        return Respond(request, self._chosen(request).drawing(request.args.get("id", "")), "application/gzip")

    def _trace(self, request: Request) -> Response:
        return Respond(request, self._chosen(request).trace(request.args.get("id", "")), "application/gzip")


def _route(answer: Callable[[Request], Response]) -> Any:
    @Request.application
    def application(request: Request) -> Response:
        try:
            return answer(request)
        except FileNotFoundError as error:
            return Respond(request, str(error), "text/plain", code=404)

    return application
