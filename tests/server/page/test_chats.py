"""Conversations on the page: nothing that was typed or answered is lost."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.browser import MARKUP, STORY, ask, reach, states, write_until
from support.serving import eventually
from support.sighted import picture, saved
from tenuto.cli.transcript import ChatState
from tenuto.store import Store

STORED = """async () => (await (await import("./ui/library.js")).readTurns(location.hash.slice(1)))
    .map((turn) => `${turn.answer.state} ${turn.answer.content}`)"""
PASTING = """(box, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
    box.dispatchEvent(Object.assign(new Event("paste"), { clipboardData }));
}"""


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def kept(page, text):
    eventually(lambda: text in page.evaluate(STORED))


def answered(page, puppet, question, answer):
    puppet.says(answer)
    body = ask(page, question)
    expect(reach(page, "done").locator(".answer")).to_have_text(answer)
    kept(page, f"done {answer}")
    return [message["content"] for message in body["messages"]]


def test_a_reload_back_and_a_new_chat_lose_nothing(visit, server, puppet, tmp_path):
    page = visit(server)
    answered(page, puppet, MARKUP, "One")
    page.locator("#message").fill("half a thought")
    page.reload()
    expect(reach(page, "done").locator(".token")).to_have_text(list("One"))
    press(page, "New chat")
    expect(page.locator(".turn")).to_have_count(0)
    expect(page.locator("#message")).to_have_value("half a thought")
    answered(page, puppet, "Second", "Two")
    expect(page.locator("#chat-list a")).to_have_text(["Second", MARKUP])
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator(".answer")).to_have_text("One")
    page.go_back()
    expect(page.locator(".answer")).to_have_text("Two")

    press(page, "Options for Second")
    page.get_by_label("Title").fill("Renamed")
    page.keyboard.press("Enter")
    press(page, "Options for Renamed")
    page.evaluate("URL.createObjectURL = (blob) => { window.file = blob; return 'javascript:' }; 0")
    page.evaluate("HTMLAnchorElement.prototype.click = () => {}; 0")
    for button, name in (("Export as JSON", "a.json"), ("Export as Markdown", "a.md")):
        page.evaluate("window.file = null")
        press(page, button)
        Path(tmp_path, name).write_text(eventually(lambda: page.evaluate("window.file?.text()")))
    assert (tmp_path / "a.md").read_text() == "# Renamed\n\n## You\n\nSecond\n\n## tiny\n\nTwo\n"
    loaded = ChatState.load(str(tmp_path / "a.json"))
    assert [message.content for message in loaded.messages] == ["Second", "Two"]

    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    expect(page.locator(".turn")).to_have_count(0)
    page.reload()
    expect(page.locator("#chat-list a")).to_have_text([MARKUP])


def test_editing_and_asking_again_keep_the_old_version(visit, server, puppet):
    page = visit(server)
    answered(page, puppet, "a", "One")
    answered(page, puppet, "b", "Two")
    puppet.says("Three")
    page.get_by_role("button", name="Try again").first.click()
    expect(page.locator(".answer")).to_have_text(["Three"])
    reach(page, "done")
    press(page, "Edit")
    page.get_by_label("Question").fill("c")
    page.keyboard.press("Enter")
    expect(reach(page, "done").locator(".versions span")).to_have_text("3 of 3")
    assert answered(page, puppet, "d", "Four") == ["c", "Three", "d"]
    page.reload()
    for answers in (["Three"], ["One", "Two"]):
        page.get_by_role("button", name="Earlier version").first.click()
        expect(page.locator(".answer")).to_have_text(answers)


def test_two_tabs_share_their_chats_and_keep_each_others_settings(visit, server, puppet):
    first = visit(server)
    answered(first, puppet, "a", "One")
    (second := first.context.new_page()).goto(first.url)
    first.get_by_label("Seed").fill("7")
    second.get_by_label("Temperature").fill("0.5")
    answered(first, puppet, "b", "Two")
    answered(second, puppet, "c", "Three")
    first.reload()
    expect(first.locator(".versions span").last).to_have_text("2 of 2")
    expect(first.get_by_label("Seed")).to_have_value("7")
    expect(first.get_by_label("Temperature")).to_have_value("0.5")


def test_double_clicks_refusals_and_a_question_without_an_answer(visit, server, puppet):
    puppet.says(STORY)
    page = visit(server)
    box = page.locator("#message")
    ask(page, "x" * 600)
    expect(page.locator("#refusal")).to_contain_text("too long for the model")
    expect(box).to_have_value("x" * 600)
    expect(page.locator(".turn")).to_have_count(0)

    puppet.allow(0)
    box.fill("First")
    page.locator("#send").dblclick()
    reach(page, "running")
    box.fill("half")
    box.press("Enter")
    expect(page.locator("#refusal")).to_contain_text("press Stop")
    page.locator("#stop").dblclick()
    puppet.free()
    reach(page, "cancelled")
    expect(box).to_have_value("half")
    assert answered(page, puppet, "Second", "Yes") == ["First\n\nSecond"]


@pytest.mark.parametrize("how", ["restart", "paused restart", "reload", "paused reload"])
def test_an_answer_that_was_cut_off_goes_on(visit, serve, puppet, how):
    puppet.says(STORY)
    server = serve(grace_seconds=0)
    page = visit(server)
    page.get_by_label("Draft").select_option("off")
    puppet.allow(0)
    ask(page, "Hi")
    write_until("Jack", server, puppet)
    expect(page.locator(".content")).to_have_text("Jack")
    if "paused" in how:
        press(page, "Pause")
        eventually(lambda: states(server) == ["paused"])
        kept(page, "paused Jack")
    if "restart" in how:
        server.begin_to_stop()
        eventually(lambda: [one.state for one in server.service.requests.working] == ["paused"])
        puppet.free()
        server.stop()
        expect(reach(page, "interrupted").locator(".content")).to_contain_text("Jack")
        server = serve(port=server.port)
    else:
        page.reload()
        reach(page, "interrupted")
        puppet.free()
    if how != "restart":
        press(page, "Resume")
    assert reach(page, "done").locator(".token").all_text_contents() == list(STORY)
    eventually(lambda: not states(server))


def test_pictures_are_attached_or_pasted(visit, server, puppet, sighted, tmp_path):
    Store().pull(sighted(), name="eyes")
    page = visit(server)
    picture((3000, 1500)).save(large := tmp_path / "large.bmp")
    (tmp_path / "notes.txt").write_text("No picture")
    page.locator("#files").set_input_files([large, tmp_path / "notes.txt"])
    expect(page.locator("#refusal")).to_contain_text("notes.txt is not a picture")
    page.locator("#message").evaluate(PASTING, list(saved(picture())))
    expect(page.locator("#attached img")).to_have_count(2)

    page.get_by_label("Model", exact=True).select_option("tiny:latest")
    ask(page, "What?")
    expect(page.locator("#refusal")).to_contain_text("cannot see pictures")
    expect(page.locator("#attached img")).to_have_count(2)
    page.get_by_label("Model", exact=True).select_option("eyes:latest")
    images = ask(page, "What?")["messages"][0]["images"]
    assert [image[:4] for image in images] == ["/9j/", "iVBO"]
    reach(page, "done")
    assert page.locator(".turn img").first.evaluate("img => img.naturalWidth") == 2048
    assert "eyes" in json.dumps(server.loaded())
