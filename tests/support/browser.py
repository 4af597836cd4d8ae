"""Headless Chromium that can reach one loopback server and nothing else."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_FLAGS = (
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def launched():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def new_tab(browser, allowed, **context):
    """`allowed` is what a URL must start with. The tab gets `blocked` and `errors`, both lists."""
    tab = browser.new_context(service_workers="block", **context).new_page()
    tab.set_default_timeout(60_000)
    tab.blocked, tab.errors = [], []

    def filter_request(route):
        if route.request.url.startswith((allowed, "blob:", "data:")):
            route.continue_()
        else:
            tab.blocked.append(route.request.url)
            route.abort()

    tab.context.route("**/*", filter_request)
    tab.context.route_web_socket("**/*", lambda socket: tab.blocked.append(socket.url))
    tab.on("pageerror", lambda error: tab.errors.append(str(error)))
    tab.on("console", lambda message: message.type == "error" and tab.errors.append(message.text))
    return tab


@contextmanager
def page(allowed, **context):
    with launched() as browser:
        yield new_tab(browser, allowed, **context)
