"""Drives the page at /ui. A test waits for what it expects, never for a time."""

import json

from playwright.sync_api import expect

from support.serving import eventually
from tenuto.core.events import Text

PATIENCE_MS = 60_000
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
STORY = "Jackdaws love my big sphinx of quartz."
# Firefox does not tell Playwright a request's body.
_LISTENING = """() => {
    const usual = fetch;
    window.sent = new Promise((resolve) => {
        window.fetch = (url, options) => {
            if (url === "api/chat") resolve(options.body);
            return usual(url, options);
        };
    });
}"""

expect.set_options(timeout=PATIENCE_MS)


def ask(page, question):
    """The body of the request that it makes."""
    expect(page.locator("#send")).to_be_enabled()
    page.locator("#message").fill(question)
    page.evaluate(_LISTENING)
    page.keyboard.press("Enter")
    return json.loads(page.evaluate("window.sent"))


def reach(page, state):
    """The last turn, once it is in that state."""
    turn = page.locator(".turn").last
    expect(turn).to_have_attribute("data-state", state)
    if state == "done":
        expect(turn.locator(".content")).not_to_have_attribute("aria-busy", "true")
    return turn


def states(server):
    return [listed["state"] for listed in server.http.get("/api/generations").json()["generations"]]


def write_until(text, server, puppet):
    """The server's one generation, held where it has said `text`."""
    puppet.wait_until_held()
    (tracked,) = server.service.requests.working
    eventually(lambda: tracked.controls)  # the engine may begin before the server has noted it
    generation = tracked.controls[0].generation
    while text != "".join(event.text for event in generation.since(0) if isinstance(event, Text)):
        puppet.allow(1)
        puppet.wait_until_held()
    return generation
