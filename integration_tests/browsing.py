"""Headless Chromium, and a `lego-rl dashboard` process to point it at."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def require(present, what):
    """CI, which sets LEGO_TEST_IMAGE, must not pass by skipping."""
    if not present:
        import pytest  # The benchmark uses this module without it.

        (pytest.fail if os.environ.get("LEGO_TEST_IMAGE") else pytest.skip)(f"needs {what}")


@contextmanager
def chromium(*flags):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[*_QUIET, "--disable-gpu", *flags])
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def dashboard(*folders, **environment):
    """Gives its address."""
    command = [Path(sys.executable).with_name("lego-rl"), "dashboard", *folders, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()


@contextmanager
def file_server(folder):
    """Any plain web server. Gives its port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def click_step(page, title, share):
    """Clicks a chart near its top, that far along its steps."""
    plot = page.get_by_role("figure", name=title, exact=True).locator("svg")
    plot.click(position={"x": 58 + share * (plot.bounding_box()["width"] - 73), "y": 12})
    return settled(page)


def settled(page):
    """Waits until the view has all that it asked for, and has been drawn."""
    page.evaluate(
        """async () => {
            const frame = () => new Promise(requestAnimationFrame);
            do await frame().then(frame);
            while (!document.querySelector("main") || document.querySelector(".loading, .plot:empty"));
        }"""
    )
    return page
