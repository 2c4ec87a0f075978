"""The preview on its way to a client. The model is held between steps, and tests guess for it."""

from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tenuto
from support.serving import HELLO, eventually, lines
from tenuto.core.events import Done, Logprob, Preview, Text
from tenuto.engine.saving import paused_store
from tenuto.server.requests.chunks import Chunker
from tenuto.server.requests.transcript import Transcript

ID = "an-id-of-my-own-choice"
OWN = f"/api/generations/{ID}"
STORY = "It is. So be it. Go."
ASK = {"model": "tiny", "generation_id": ID, "stream": True, "preview": True, "draft": "off"}
PROMPTS = {
    "/api/chat": {"messages": HELLO},
    "/api/generate": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HELLO, "stream_options": {"include_usage": True}},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
}


class Prompter:
    def __init__(self, server, puppet):
        self.server, self.puppet = server, puppet
        puppet.says(STORY)

    @contextmanager
    def asked(self, path="/api/generate", **more):
        self.puppet.allow(0)
        with self.server.http.stream("POST", path, json=ASK | PROMPTS[path] | more) as reply:
            yield lines(reply)

    def write(self, text):
        """Lets the model go on until it has said `text`."""
        self.puppet.wait_until_held()
        while text != "".join(e.text for e in self._generation().since(0) if isinstance(e, Text)):
            self.puppet.allow(1)
            self.puppet.wait_until_held()

    def guess(self, text, choice=0):
        self._generation(choice).emit(Preview(text))

    def _generation(self, choice=0):
        (tracked,) = self.server.service.requests.working
        return tracked.controls[choice].generation


@pytest.fixture
def prompter(server, puppet):
    return Prompter(server, puppet)


def text_of(chunk):
    match chunk:
        case (
            {"message": {"content": str(text)}}
            | {"response": str(text)}
            | {"choices": [{"text": text} | {"delta": {"content": text}}]}
            | {"type": "response.output_text.delta", "delta": text}
        ):
            return text
    return ""


def until(chunks, wanted):
    """The chunks up to the first that has the text and the preview in `wanted`."""
    for chunk in chunks:
        yield chunk
        if (text_of(chunk), chunk["preview"]) == wanted:
            return
    raise AssertionError(f"no chunk had {wanted}")


def said(chunks):
    return "".join(map(text_of, chunks))


def test_every_chunk_of_every_api_says_what_is_left_of_the_guess(prompter, puppet):
    for path in PROMPTS:
        with prompter.asked(path) as chunks:
            prompter.write("I")
            prompter.guess("t was")
            seen = [next(chunks)]
            while seen[-1]["preview"] != "t was":
                seen.append(next(chunks))
            for text, wanted in [("It", ("t", " was")), ("It i", ("i", ""))]:
                prompter.write(text)
                seen += until(chunks, wanted)
            prompter.guess("s. So be it. Go. And more")
            puppet.free()
            seen += chunks
        assert said(seen) == STORY
        assert all(isinstance(chunk["preview"], str) for chunk in seen)
        assert seen[-1]["preview"] == ""
        assert "preview" not in seen[-1].get("response", "")
        eventually(lambda: not prompter.server.service.requests.working)


def test_a_client_that_does_not_ask_or_does_not_stream_sees_none(prompter, puppet):
    with prompter.asked(preview=False) as chunks:
        prompter.write("It")
        prompter.guess(" was")
        puppet.free()
        seen = list(chunks)
    assert said(seen) == STORY
    assert not any("preview" in chunk for chunk in seen)
    for path, prompt in PROMPTS.items():
        whole = prompter.server.post(path, model="tiny", preview=True, stream=False, **prompt)
        assert (STORY in whole.text, "preview" in whole.text) == (True, False)


def test_a_heartbeat_repeats_the_preview(serve, puppet):
    prompter = Prompter(serve(heartbeat_seconds=0.01), puppet)
    with prompter.asked() as chunks:
        prompter.write("")
        prompter.guess("It was")
        list(until(chunks, ("", "It was")))
        assert [next(chunks)["preview"] for _ in range(3)] == ["It was"] * 3


def test_each_choice_has_its_own(prompter):
    with prompter.asked("/v1/completions", n=2) as chunks:
        prompter.write("")
        for choice, guess in [(1, "Two"), (0, "One")]:
            prompter.guess(guess, choice)
            chunk = next(chunks)
            assert (chunk["choices"][0]["index"], chunk["preview"]) == (choice, guess)


def test_attaching_again_brings_only_the_latest(prompter, puppet):
    def attached(offset):
        return prompter.server.http.stream("GET", f"{OWN}/stream", params={"offset": offset})

    with prompter.asked() as chunks:
        for text, guess in [("", "It was"), ("It i", "s not")]:
            prompter.write(text)
            prompter.guess(guess)
            while next(chunks)["preview"] != guess:
                pass
        with attached(2) as behind, attached(6) as ahead:
            replay = [(text_of(c), c["preview"]) for c in until(lines(behind), ("i", "s not"))]
            assert replay == [(" ", ""), ("i", "s not")]
            puppet.free()
            assert not any(chunk["preview"] for chunk in lines(ahead))


def test_text_that_waits_for_its_sentence_leads_the_preview_across_the_disk(prompter, puppet):
    server = prompter.server
    with prompter.asked(pause_after_chunk=True, chunking="sentence") as chunks:
        prompter.write("It i")
        prompter.guess("s. So it goes")
        seen = list(until(chunks, ("", "It is. So it goes")))
        assert server.http.get(OWN).json() == {"state": "running", "text": "", "tokens": 0}
        puppet.free()
        seen += until(chunks, ("It is. ", "So it goes"))
        assert server.post(f"{OWN}/pause", release="memory").json()["text"] == "It is. "
        seen += until(chunks, ("", ""))
        (stub,) = paused_store.folder().rglob("*.json")
        assert "goes" not in stub.read_text()

        server.post(f"{OWN}/resume")
        seen += (restored := list(until(chunks, ("So be it. ", "G"))))
        assert all("So be it. G".startswith(chunk["preview"]) for chunk in restored[:-1])
        server.post(f"{OWN}/resume")
        assert said([*seen, *chunks]) == STORY


def test_connect_yields_previews_that_follow_the_librarys_rule(prompter, puppet):
    with tenuto.connect(prompter.server.url) as model:
        puppet.allow(0)
        reply = model.complete("Hi", preview=True, draft="off")
        events = (event for event in reply.events(60) if isinstance(event, Text | Preview))
        prompter.write("")
        prompter.guess("It was")
        assert next(events) == Preview("It was")
        puppet.free()
        assert [event.text for event in events if isinstance(event, Text)] == list(STORY)
        assert reply.result().text == STORY


PIECES = st.sampled_from(["It", " is", ". ", "So", ", be", "\n", "A. B. C", ""])
MODELS = st.sampled_from(["small", "large"])
EVENTS = st.lists(
    st.builds(Preview, st.lists(PIECES, max_size=3).map("".join))
    | st.builds(
        lambda text, model: Text(text, (7,), (Logprob(7, b"", 0, model=model),), model=model),
        PIECES,
        MODELS,
    ),
    max_size=20,
)


@given(EVENTS, st.sampled_from(["token", "phrase", "sentence"]))
def test_chunking_changes_neither_what_is_shown_nor_who_wrote_it(events, chunking):
    chunker, transcript = Chunker(chunking, previewing=True), Transcript(1)
    unasked, plain = Chunker(chunking), []
    committed, guess, writers = "", Preview(""), []
    for event in events:
        if isinstance(event, Text):
            committed, guess = committed + event.text, guess.after(event.text)
            writers.append(event.model)
        else:
            guess = event
        for chunk in chunker.feed(event):
            transcript.add(0, chunk)
        plain += unasked.feed(event)
        sent = "".join(chunk.text for chunk in transcript.chunks())
        assert sent + transcript.previews[0] == committed + guess.text
    assert [event for _, event in transcript.entries] == plain

    for chunk in chunker.feed(Done(None))[:-1]:
        transcript.add(0, chunk)
    transcript.cancel()
    result = transcript.results[0]
    assert result.tokens_by_model == {model: writers.count(model) for model in writers}
    assert [entry.model for entry in result.logprobs] == writers
    assert (result.text, transcript.previews) == (committed, [""])
