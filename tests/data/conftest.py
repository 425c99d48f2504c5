"""A local web server for the download tests, which can reach nothing else."""

import threading
import urllib.error
import urllib.request
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tfmgpu.data import download


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, asked = self.server, self.headers.get("Range")
        server.requests.append((self.path, asked))
        if (content := server.files.get(self.path[1:])) is None:
            self.send_error(404)
            return
        start = int(asked[6:-1]) if asked and server.resumes else 0
        if start and start >= len(content):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        self.send_header("ETag", f'"{zlib.crc32(content)}"')
        self.send_header("Content-Length", str(len(content) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(content[start : server.breaks_at.pop(0) if server.breaks_at else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*_, **__):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)


@pytest.fixture
def server(monkeypatch):
    """Serves `files`. Each of `breaks_at` is the byte at which one answer breaks off."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.files, made.requests, made.breaks_at, made.resumes = {}, [], [], True
        made.url = f"http://127.0.0.1:{made.server_port}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def urlopen(request, timeout):
            assert request.full_url.startswith(f"{made.url}/")
            return opener.open(request, timeout=timeout)

        monkeypatch.setattr(urllib.request, "urlopen", urlopen)
        monkeypatch.setattr(download, "_PAUSE_SECONDS", 0)
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()
