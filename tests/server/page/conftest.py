"""Headless Chromium, or with TENUTO_TEST_BROWSER=firefox, Firefox."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from support.browser import PATIENCE_MS

QUIET = ["--disable-gpu", "--disable-quic"]  # Playwright turns off background networking itself
IS_FIREFOX = os.environ.get("TENUTO_TEST_BROWSER") == "firefox"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    names = ("firefox", "firefox-esr") if IS_FIREFOX else ("chromium", "chromium-browser")
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"The page's tests need `{names[0]}` on PATH.")
    environment = os.environ | {"HOME": str(tmp_path_factory.mktemp("browser"))}
    with sync_playwright() as driver:
        if IS_FIREFOX:
            yield driver.firefox.launch(
                channel="moz-firefox", executable_path=path, env=environment
            )
        else:
            yield driver.chromium.launch(executable_path=path, args=QUIET, env=environment)


@pytest.fixture
def visit(browser):
    """`visit(server)` is its page, which must neither throw nor break its security policy."""
    faults, contexts = [], []

    def note(message):  # a refused request is logged too, and the page deals with those
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def opened(server, *, on_phone=False):
        device = {"viewport": {"width": 360, "height": 640}} if on_phone else {}
        if not IS_FIREFOX:
            device |= {"is_mobile": on_phone, "has_touch": on_phone, "reduced_motion": "reduce"}
        contexts.append(context := browser.new_context(**device))
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", note)
        page.goto(f"{server.url}/ui")
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not faults
