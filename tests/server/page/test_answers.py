"""One answer on the page: who wrote it, and steering it."""

import math
import re

import pytest
from playwright.sync_api import expect

from support.browser import MARKUP, STORY, ask, reach, states, write_until
from support.checkpoints import write_bert
from support.serving import HELLO, eventually
from tenuto.backend.llama import LlamaModel
from tenuto.core import team
from tenuto.core.errors import EngineError
from tenuto.core.events import Preview
from tenuto.core.units import format_bytes
from tenuto.server.config import Config
from tenuto.server.errors import HttpError
from tenuto.server.guard import Guard
from tenuto.store import Store

THINKER = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"


def test_its_files_need_no_key_and_nothing_else_is_served(serve):
    http = serve(api_key="secret").http
    index = http.get("/ui/", follow_redirects=True)
    assert f'value="{team.THRESHOLD}"' in index.text
    assert "default-src 'none'" in index.headers["content-security-policy"]
    assert http.get("/ui/main.js").headers["content-type"].startswith("text/javascript")
    for path in ("/ui/__init__.py", "/ui/..%2fapp.py", "/ui/index.html"):
        assert http.get(path).status_code == 401
        assert http.get(path, headers={"x-api-key": "secret"}).status_code == 404


@pytest.mark.parametrize("listening", ["127.0.0.1", "0.0.0.0"])
def test_it_may_call_its_own_server_but_not_under_a_strangers_name(listening):
    def admits(host, origin, **config):
        try:
            Guard(Config(host=listening, **config)).check_origin({"host": host, "origin": origin})
        except HttpError:
            return False
        return True

    assert admits("192.0.2.7:11434", "http://192.0.2.7:11434")
    assert admits("pi.local:11434", "http://pi.local:11434")
    assert admits("llm.example", "https://llm.example", hosts=("llm.example",))
    assert not admits("llm.example", "https://llm.example")
    assert not admits("192.0.2.7:11434", "http://192.0.2.7:8080")


def test_a_chat_shows_exactly_what_was_said_and_explains_each_token(visit, server, puppet, tiny):
    Store().pull(tiny(), name="thinker", template=THINKER)
    thought, answer = "think <é>", f"<{MARKUP[:-1]}\n🎉 \ufeff京\u2028``` end"
    puppet.says(f"<think>\n{thought}\n</think>\n\n{answer}")
    page = visit(server)
    page.get_by_label("Model", exact=True).select_option("thinker:latest")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Seed").fill("7")
    first = ask(page, MARKUP)
    assert first["options"] == {"temperature": 0, "seed": 7}

    turn = reach(page, "done")
    assert turn.locator(".question").text_content() == MARKUP
    assert turn.locator(".thinking .token").all_text_contents() == list(thought)
    assert turn.locator(".answer").text_content() == answer
    assert turn.locator(".answer .token").all_text_contents() == list(answer)
    expect(turn.locator(".status")).to_contain_text(re.compile(r"\d+ tokens · .* tokens a second"))
    expect(page.locator("#loaded")).to_contain_text("thinker")

    whole = server.post("/api/chat", **first | {"stream": False}).json()
    entry = whole["logprobs"][len(f"<think>\n{thought}\n</think>\n\n".encode())]
    token, tip = turn.locator(".answer .token").first, page.get_by_role("tooltip")
    doubt = token.evaluate("span => span.style.getPropertyValue('--doubt')")
    assert float(doubt) == pytest.approx(1 - math.exp(entry["logprob"]), abs=0.006)
    token.hover()
    expect(tip.locator(".chosen td").first).to_have_text("<")
    best = float(tip.locator("tr td").nth(1).text_content().rstrip("%")) / 100
    assert best == pytest.approx(math.exp(entry["top_logprobs"][0]["logprob"]), abs=0.006)
    turn.get_by_text("🎉").hover()
    expect(tip.locator(".chosen td:first-child")).to_have_text([r"\xf0", r"\x9f", r"\x8e", r"\x89"])

    page.mouse.move(0, 0)
    turn.locator("summary").focus()
    for key in ("Tab", "End", "ArrowLeft"):
        page.keyboard.press(key)
    expect(tip.locator(".chosen td").first).to_have_text("n")
    expect(page.get_by_role("status")).to_contain_text("sure")
    page.keyboard.press("Escape")
    expect(tip).to_be_hidden()

    assert ask(page, "And?")["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": MARKUP},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": "And?"},
    ]
    reach(page, "done")
    assert page.locator("main :is(img, b)").count() == 0


def test_text_that_lags_goes_to_the_tokens_that_wrote_it(visit, server):
    """As with the stop string "##!". Each pair is a token, and the text that came with it."""
    chunks = [("a#", "a"), ("#", ""), ("#", "#"), (" b", "## b"), ("c", "not c")]
    script = """async (chunks) => {
        const aligner = new (await import("./ui/tokens.js")).Aligner();
        return chunks.flatMap(([token, text], n) => {
            aligner.add({ n, bytes: new TextEncoder().encode(token) });
            return aligner.split(text, "content").map((p) => [p.text, ...p.tokens.map((t) => t.n)]);
        });
    }"""
    pieces = visit(server).evaluate(script, [list(chunk) for chunk in chunks])
    assert pieces == [["a", 0], ["#", 0], ["#", 1], ["#", 2], [" b", 3], ["not c"]]


def test_preview_pause_resume_stop_and_a_new_chat(visit, server, puppet):
    puppet.says(STORY)
    page = visit(server)
    page.clock.install()
    page.get_by_label("Draft").select_option("off")
    server.post("/api/chat", model="tiny", messages=HELLO)

    def begin(question):
        puppet.allow(0)
        body = ask(page, question)
        turn = reach(page, "running")
        expect(turn.locator(".status")).to_contain_text("Reading the prompt")
        write_until("J", server, puppet)
        expect(turn.locator(".content")).to_have_text("J")
        page.clock.fast_forward(1000)
        write_until("Jack", server, puppet).emit(Preview(MARKUP))
        expect(turn.locator(".preview")).to_have_text(MARKUP)
        expect(turn.locator(".content")).to_have_text(f"Jack{MARKUP}")
        expect(turn.locator(".status")).to_contain_text(re.compile(r"4 tokens · [0-4]\.\d tokens"))
        page.get_by_role("button", name="Pause").click()
        eventually(lambda: states(server) == ["paused"])
        puppet.free()
        return body

    begin("One")
    assert reach(page, "paused").locator(".content").text_content() != STORY
    page.get_by_role("button", name="Resume").click()
    assert reach(page, "done").locator(".answer").text_content() == STORY

    begin("Two")
    page.get_by_role("button", name="Stop").click()
    assert STORY.startswith(reach(page, "cancelled").locator(".answer").text_content())
    eventually(lambda: not states(server))

    assert len(begin("Three")["messages"]) == 5
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    page.go_back()
    page.get_by_role("button", name="Resume").click()
    assert reach(page, "done").locator(".answer").text_content() == STORY


def test_a_cascade_marks_each_token_with_its_writer(visit, server, puppet, tiny):
    Store().pull(tiny(kind="Q8_0"), name="large")
    puppet.says(STORY)
    page = visit(server)
    page.get_by_label("Model", exact=True).select_option("large:latest")
    expect(page.locator("#small option")).to_have_text(["None", re.compile(r"tiny \(\d+ KB\)")])
    page.get_by_label("Small model").select_option("tiny:latest")
    page.get_by_label("Threshold").fill("0.01")
    body = ask(page, "Hi")
    assert body["cascade"] == {"small": "tiny:latest", "threshold": 0.01}

    turn = reach(page, "done")
    whole = server.post("/api/chat", **body | {"stream": False}).json()
    writers = [entry["model"].removesuffix(":latest") for entry in whole["logprobs"]]
    lines = "spans => spans.map(span => getComputedStyle(span).textDecorationStyle)"
    styles = {"large": "solid", "tiny": "dotted"}
    assert turn.locator(".token").evaluate_all(lines) == [styles[name] for name in writers]
    assert turn.locator(".legend .writer").evaluate_all(lines) == [*styles.values()]
    for name, item in zip(styles, turn.get_by_role("listitem").all_text_contents(), strict=True):
        share = float(item.removeprefix(name).rstrip("%")) / 100
        assert share == pytest.approx(writers.count(name) / len(writers), abs=0.006)
    expect(page.locator("#loaded .partner")).to_contain_text("tiny")
    budget = format_bytes(server.service.residents.budget_bytes)
    expect(page.locator("#memory-used")).to_contain_text(f"of {budget}")

    page.reload()
    expect(page.get_by_label("Small model")).to_have_value("tiny:latest")
    expect(page.get_by_label("Threshold")).to_have_value("0.01")


def test_a_newcomer_on_a_phone_is_led_past_each_obstacle(
    visit, serve, puppet, tiny, tmp_path, monkeypatch
):
    Store().remove("tiny")
    Store().pull(write_bert(tmp_path / "bert").folder)
    puppet.says(STORY)
    server = serve(api_key="sécret")
    page = visit(server, on_phone=True)
    for key, reply in (("wrong", "refused that key"), ("sécret", "no chat model yet")):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Unlock").click()
        expect(page.get_by_text(reply)).to_be_visible()
    expect(page.locator("#send")).to_be_disabled()

    Store().pull(tiny(), name="late")
    page.dispatch_event("html", "visibilitychange")
    expect(page.locator("#model option")).to_contain_text(["late"])

    def fail(*_):
        raise EngineError(MARKUP)

    with monkeypatch.context() as broken:
        broken.setattr(LlamaModel, "forward", fail)
        ask(page, "Hi")
        expect(reach(page, "failed").get_by_role("alert")).to_contain_text(MARKUP)
    page.get_by_role("button", name="Try again").click()
    reach(page, "done").locator(".token").last.click()
    expect(page.locator("#tip .chosen td").first).to_have_text(".")
    box = page.locator("#tip").bounding_box()
    assert 0 <= box["x"] <= 360 - box["width"]
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.get_by_role("button", name="Settings").click()
    expect(page.locator("#loaded")).to_contain_text("late")
    page.get_by_role("button", name="Done").click()
    server.stop()
    ask(page, "Hello?")
    expect(page.locator("#refusal")).to_contain_text("cannot be reached")
    expect(page.locator("#message")).to_have_value("Hello?")
    if page.evaluate("matchMedia('(pointer: coarse)').matches"):
        boxes = [button.bounding_box() for button in page.locator("button:visible").all()]
        assert min(min(box["width"], box["height"]) for box in boxes) >= 44
