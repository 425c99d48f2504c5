"""A local web server for the download tests, which can reach nothing else."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pooch
import pytest
import requests


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if (content := server.files.get(self.path[1:])) is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: server.breaks_at.pop(0) if server.breaks_at else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*_, **__):
        raise requests.ConnectionError("no network")

    monkeypatch.setattr(requests, "get", refuse)
    monkeypatch.setattr(pooch.core, "time", SimpleNamespace(sleep=lambda _: None))


@pytest.fixture
def server(monkeypatch, no_network):
    """Serves `files`. Each of `breaks_at` is the byte at which one answer breaks off."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made, requests.Session() as session:
        made.files, made.requests, made.breaks_at = {}, [], []
        made.url = f"http://127.0.0.1:{made.server_port}"
        session.trust_env = False  # No proxy.

        def get(url, **options):
            assert url.startswith(f"{made.url}/")
            return session.get(url, **options)

        monkeypatch.setattr(requests, "get", get)
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()
