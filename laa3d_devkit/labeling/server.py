"""The labeling page's server. It listens on loopback and responds only under a random per-run URL token."""

from __future__ import annotations

import logging
import secrets
import threading
import time
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from laa3d_devkit.errors import LAA3DError, NotFoundError, log_warning
from laa3d_devkit.labeling.actions import Action
from laa3d_devkit.labeling.session import Session
from laa3d_devkit.media import encode_image
from laa3d_devkit.media.images import read_image_header
from laa3d_devkit.tables.editor import ConflictError
from laa3d_devkit.tables.query.sample import Sample
from laa3d_devkit.utils.files import translate_read_errors
from laa3d_devkit.utils.imports import import_optional
from laa3d_devkit.utils.typing import PathLike

T = TypeVar("T")

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_MIME_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HOSTS = ("127.0.0.1", "localhost")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _Request(msgspec.Struct, forbid_unknown_fields=True):
    """The page's current state and the requested action."""

    sequence: str
    revision: str
    frame: int
    key: str | None = None
    action: Action | None = None


def make_app(session: Session, token: str) -> Any:
    """Return the Flask application for `session`, with its page at `/<token>/`."""
    flask = import_optional("flask", "labeling")
    app, request = flask.Flask(__name__, static_folder=None), flask.request
    app.config["MAX_CONTENT_LENGTH"] = 1 << 20

    def make_json_response(value: object, status: int = 200) -> Any:
        return flask.Response(msgspec.json.encode(value), status, mimetype="application/json")

    def check_request() -> Any:
        # The port is not compared, since a tunnel may change it. Host and Origin stop other sites' pages.
        host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
        is_same_origin = host.partition(":")[0] in _HOSTS and (
            origin == f"http://{host}" or (origin, request.method) == (None, "GET")
        )
        if is_same_origin and secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            return None
        return make_json_response({"error": "Open the address that `laa3d label` printed."}, 403)

    def add_security_headers(response: Any) -> Any:
        response.headers.update(_HEADERS)
        return response

    def handle_error(error: Exception) -> Any:
        status = 409 if isinstance(error, ConflictError) else 404 if isinstance(error, NotFoundError) else 400
        return make_json_response({"error": str(error)}, status)

    def serve_page(name: str = "index.html") -> Any:
        # Windows' registry may map .js to text/plain, which a browser will not run.
        return flask.send_from_directory(_PAGE_DIRECTORY, name, mimetype=_MIME_TYPES.get(Path(name).suffix))

    def parse_query(name: str, value_type: type[T]) -> T:
        return msgspec.convert(request.args.get(name), value_type, strict=False)

    def serve_image() -> Any:
        data, mimetype = _encode_for_browser(
            session.get_sample(parse_query("sequence", str), parse_query("frame", int))
        )
        return flask.Response(data, mimetype=mimetype)

    def draw() -> Any:
        payload = msgspec.json.decode(request.get_data(), type=_Request)
        return make_json_response(
            session.draw(payload.sequence, payload.frame, payload.key, payload.action, payload.revision)
        )

    def edit() -> Any:
        payload = msgspec.json.decode(request.get_data(), type=_Request)
        if payload.action is None or not payload.revision:
            raise LAA3DError("An edit needs an action, and the revision that it is based on.")
        return make_json_response(session.apply(payload.sequence, payload.action, payload.revision))

    reads = {
        "overview": session.overview,
        "sequence": lambda: session.sequence(parse_query("sequence", str)),
        "guide": lambda: session.guide(
            request.args.get("type"), parse_query("yaw_deg", float), parse_query("tilt_deg", float)
        ),
        "findings": lambda: session.findings(request.args.get("sequence"), images=parse_query("images", bool)),
    }
    for name, read in reads.items():
        app.add_url_rule(f"/{token}/api/{name}", name, lambda read=read: make_json_response(read()))
    for post in (draw, edit):
        app.add_url_rule(f"/{token}/api/{post.__name__}", view_func=post, methods=["POST"])
    for rule, view in (("", serve_page), ("<name>", serve_page), ("api/image", serve_image)):
        app.add_url_rule(f"/{token}/{rule}", view_func=view)
    app.before_request(check_request)
    app.after_request(add_security_headers)
    for value_type in (LAA3DError, msgspec.DecodeError):
        app.register_error_handler(value_type, handle_error)
    return app


def _encode_for_browser(sample: Sample) -> tuple[bytes, str]:
    """Return the bytes and MIME type of an image that a browser shows as `sample.image`. Other files are rejected."""
    header = read_image_header(path := str(sample.path))
    if header.format in ("JPEG", "PNG", "WEBP") and not header.needs_conversion:
        with translate_read_errors(path):
            return Path(path).read_bytes(), f"image/{header.format.lower()}"
    return encode_image(sample.read_image(), ".png"), "image/png"


@contextmanager
def serving(session: Session, port: int = 0) -> Iterator[str]:
    """Serve the page of `session` on `port` (0: any free port) from a thread, and yield its URL."""
    waitress, token, sockets = import_optional("waitress", "labeling"), secrets.token_urlsafe(24), dict[int, Any]()
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    try:
        server = waitress.create_server(make_app(session, token), map=sockets, host=_HOSTS[0], port=port, threads=6)
    except OSError as error:
        raise LAA3DError(
            f"The port {port} cannot be used: {error.strerror}. Choose another, or leave it out."
        ) from error
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield f"http://{_HOSTS[0]}:{server.effective_port}/{token}/"
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(lambda: waitress.wasyncore.close_all(sockets))
        thread.join(5)


def label(root: PathLike, results: Any = None, *, port: int = 0, browser: bool = True, **options: Any) -> None:
    """Serve the labeling page until Ctrl-C.

    Args:
        root: The dataset directory.
        results: Predictions to offer as pre-labels.
        port: TCP port; 0 selects a free one.
        browser: Open the page in the default browser.
        **options: Keyword arguments of `Session`.
    """
    with Session(root, results, **options) as session, serving(session, port) as address, suppress(KeyboardInterrupt):
        print(address, flush=True)
        log_warning("Open that address to label. Every edit is saved at once; press Ctrl-C here when you are done.")
        if browser:
            threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
        while True:
            time.sleep(1)
