"""Chromium with WebGPU, and a loopback server for the folders that tests build."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import Session, build
from playwright.sync_api import sync_playwright
from support import SPECS


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--enable-unsafe-webgpu"])


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """A function from a temporary folder to its URL."""
    root = tmp_path_factory.getbasetemp()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield lambda folder: f"http://127.0.0.1:{server.server_port}/{folder.relative_to(root).as_posix()}"
        server.shutdown()


@pytest.fixture
def page(browser):
    """A page that fails its test if anything in it throws and is not caught."""
    errors = []
    with browser.new_context() as context:
        opened = context.new_page()
        opened.on("pageerror", lambda error: errors.append(str(error)))
        yield opened
    assert not errors


@pytest.fixture(scope="module")
def open_session(browser, serve):
    """A function from a module's folder, and features of WebGPU, to a Session."""
    return lambda module, features=(): Session(browser.new_page(), serve(module), features)


@pytest.fixture(scope="session")
def library_module(tmp_path_factory):
    return build(tmp_path_factory.mktemp("library"), SPECS)
