"""Choosing and fetching models on the page."""

import re
import threading

import pytest
from playwright.sync_api import expect

from support.browser import ask, reach
from support.servers import FileServer, Registry
from support.tiny import write_tiny
from tenuto.store import Store

pytestmark = pytest.mark.usefixtures("samples")


@pytest.fixture
def registry(monkeypatch, tiny):
    monkeypatch.setattr("tenuto.store.http.RETRY_SECONDS", ())
    with FileServer() as storage, Registry(storage) as registry:
        monkeypatch.setenv("TENUTO_REGISTRY", registry.url)
        registry.publish("library/fresh:latest", model=tiny(kind="Q8_0").read_bytes())
        yield registry


def test_a_download_fails_is_cancelled_and_then_arrives(visit, server, puppet, registry):
    Store().remove("tiny")
    page = visit(server, on_phone=True)
    page.get_by_role("button", name="Get a model").click()
    expect(page.locator("#offers li").first).to_contain_text(re.compile(r"MB · about \d+ tokens"))
    for name in ("absent", "fresh"):
        page.get_by_label("A model's name").fill(name)
        page.get_by_role("button", name="Look up").click()
        if name == "absent":
            expect(page.locator("#models > .error")).to_contain_text("absent")
    row = page.locator("#offers li", has_text="fresh")
    expect(row).to_contain_text("tokens a second")

    def tampering(change):
        registry.storage.tamper = lambda request, reply: request.is_for_header or change(reply)
        row.get_by_role("button", name="Download").click()

    tampering(lambda reply: setattr(reply, "status", 500))
    expect(row.get_by_role("alert")).to_contain_text("500")
    release = threading.Event()
    tampering(lambda _: release.wait(60))
    expect(row.locator(".status")).to_contain_text("Downloading")
    row.get_by_role("button", name="Cancel").click()
    expect(row.locator(".status")).to_contain_text("Cancelled")
    assert Store().list() == []
    release.set()
    tampering(lambda _: None)
    expect(row.get_by_role("button", name="Here")).to_be_disabled()

    page.locator("#models").get_by_role("button", name="Done").click()
    puppet.says("Hello")
    assert ask(page, "Hi")["model"] == "fresh:latest"
    reach(page, "done")


def test_the_smallest_is_the_default_and_only_models_that_can_help_are_offered(
    visit, server, tiny, tmp_path
):
    Store().pull(tiny(kind="F16"), name="a-large")
    keys = {"tokenizer.ggml.pre": "qwen2"}
    Store().pull(write_tiny(tmp_path / "other.gguf", kind="Q8_0", keys=keys), name="other")
    page = visit(server)
    expect(page.locator("#model")).to_have_value("tiny:latest")
    expect(page.locator("#small option")).to_have_text(["None"])
    page.locator("#model").select_option("a-large:latest")
    expect(page.locator("#small .model")).to_contain_text(["tiny", "other"])
    expect(page.locator("#draft .model")).to_have_text([re.compile("tiny")])


def test_a_plan_takes_only_names(server, tiny):
    with FileServer() as site:
        url = site.add({"m.gguf": tiny().read_bytes()})
        for name in (str(tiny()), url, f"{site.url[7:]}/library/m"):
            assert server.post("/api/page/plan", model=name).status_code == 400
        assert site.requests == []
