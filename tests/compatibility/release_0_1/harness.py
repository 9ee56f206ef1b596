"""Helpers for the `test_released_*` modules, which freeze the interface of version 0.1.

The files in this directory record what the documentation of 0.1 showed. Do not update them to
follow a refactoring: a failure means that users' jobs, scripts or plug-ins would break. Later
versions may add names, options, columns and keys, and may reword any message.
"""

import json
import os
import subprocess
import sysconfig
import threading
import tomllib
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

DATA_DIRECTORY = Path(__file__).parent
#: The modification time of each file that `write_files` creates, unless `modified` is passed.
MODIFIED = datetime(2010, 3, 4, 5, 6, 7, tzinfo=UTC)


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    body: str


def load_data(file_name):
    return tomllib.loads((DATA_DIRECTORY / file_name).read_text("utf-8"))


def write_files(directory, contents, modified=MODIFIED):
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        os.utime(path, (modified.timestamp(),) * 2)
    return directory


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix() for path in paths}


def format_sidecar(properties):
    entries = "".join(f'<entry key="{key}">{value}</entry>' for key, value in properties.items())
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n'
        '<!DOCTYPE properties SYSTEM "http://java.sun.com/dtd/properties.dtd">\n'
        f"<properties>{entries}</properties>"
    )


def index_rows(frame):
    return {row["source_path"]: row for row in frame.to_dicts()}


def assert_contains(actual, expected):
    """Assert that the dict `actual` has each item of `expected`. It may have other keys."""
    selected = {key: actual.get(key, "<missing>") for key in expected}
    assert selected == expected, f"expected {expected}, got {selected}"


def run_cli(directory, *arguments, status=0, environment=None):
    """Run the installed `reshelve` script in `directory`, check `status` and return stdout.

    The history is `directory/history`. A value of None in `environment` unsets that variable.
    """
    variables = {**os.environ, "RESHELVE_HISTORY": directory / "history", **(environment or {})}
    result = subprocess.run(
        [Path(sysconfig.get_path("scripts"), "reshelve"), *arguments],
        cwd=directory,
        env={name: str(value) for name, value in variables.items() if value is not None},
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )
    assert result.returncode == status, f"{arguments}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def format_chat_completion(content):
    message = {"role": "assistant", "content": json.dumps(content)}
    return json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]})


@contextmanager
def serve_http(response_body="", status=200):
    """Serve one fixed response on loopback. Yield the URL and the list of received requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            headers = {name.lower(): value for name, value in self.headers.items()}
            requests.append(Request(self.command, self.path, headers, body))
            self.send_response(status)
            self.send_header("Content-Length", str(len(response_body.encode())))
            self.end_headers()
            self.wfile.write(response_body.encode())

        do_CONNECT = do_GET = do_HEAD = do_POST = handle_request  # noqa: N815

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
