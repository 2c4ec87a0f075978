"""After a cancel nothing more comes that would be spoken: here, through a server, or over HTTP."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import tenuto
from support.serving import HELLO, eventually, leave_paused, lines, said

ID = "an-id-of-my-own-choice"
OWN = f"/api/generations/{ID}"
FIRST = "One is here. "
STORY = f"{FIRST}Two is here. Three is too. End."


@pytest.fixture(params=["local", "remote"])
def model(request, serve, puppet):
    puppet.says(STORY)
    local = request.param == "local"
    with tenuto.load("tiny") if local else tenuto.connect(serve().url, "tiny") as model:
        yield model
        puppet.free()


@pytest.mark.parametrize("pause", [False, True])
def test_a_cancel_inside_a_loop_over_phrases_ends_it(model, pause):
    reply, heard = model.chat("Hi"), []
    for phrase in reply.phrases(pause=pause):
        heard.append(phrase)
        reply.cancel()
    assert heard == [FIRST]
    assert list(reply.phrases()) == list(reply) == []
    assert reply.result().text.startswith(f"{FIRST}T")


@pytest.mark.parametrize("pause", [False, True])
def test_a_cancel_inside_an_async_loop_over_phrases_ends_it(model, pause):
    async def listen(reply):
        async for phrase in reply.phrases_async(pause=pause):
            heard.append(phrase)
            reply.cancel()

    heard = []
    asyncio.run(listen(model.chat("Hi")))
    assert heard == [FIRST]


def test_a_cancel_ends_a_loop_over_text_that_the_model_has_outrun(model):
    async def listen(reply):
        async for text in reply:
            heard.append(text)
            reply.cancel()

    heard, first, second = [], model.chat("Hi"), model.chat("Hi")
    assert first.result().text == second.result().text == STORY
    for text in first:
        heard.append(text)
        first.cancel()
    asyncio.run(listen(second))
    assert heard == ["O", "O"]


def test_a_cancel_from_another_thread_ends_a_loop_that_waits(model, puppet):
    puppet.allow(20)
    reply = model.chat("Hi")
    phrases = reply.phrases()
    assert next(phrases) == FIRST
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, phrases)
        puppet.wait_until_held()
        reply.cancel()
        puppet.free()
    assert rest.result() == []


def test_closing_the_model_ends_a_loop_over_phrases(serve, puppet):
    puppet.says(STORY)
    puppet.allow(0)  # so that the model cannot end before it is asked for a phrase
    with tenuto.load("tiny") as model, ThreadPoolExecutor() as pool:
        phrases = model.chat("Hi").phrases(pause=True)
        puppet.wait_until_held()
        first = pool.submit(next, phrases)
        eventually(lambda: not model._host.engine._commands.empty())
        puppet.free()
        assert first.result() == FIRST
    assert list(phrases) == []


def test_a_whole_answer_can_be_read_after_its_block(model):
    with model.chat("Hi") as reply:
        reply.result()
    assert "".join(reply.phrases()) == STORY


@pytest.mark.parametrize("chunking", ["phrase", "sentence"])
def test_no_chunk_follows_the_delete_of_a_paused_answer(server, puppet, chunking):
    puppet.says(STORY)
    ask = {"model": "tiny", "messages": HELLO, "generation_id": ID, "chunking": chunking}
    assert leave_paused(server, ask) == FIRST
    assert server.http.delete(OWN).json()["text"] == FIRST
    chunks = list(lines(server.http.get(f"{OWN}/stream")))
    assert (said(chunks), chunks[-1]["done_reason"]) == (FIRST, "cancelled")


def test_no_chunk_follows_the_delete_of_a_running_answer(server, puppet):
    puppet.says(STORY)
    puppet.allow(20)
    ask = {"model": "tiny", "messages": HELLO, "generation_id": ID, "chunking": "sentence"}
    with server.http.stream("POST", "/api/chat", json=ask) as reply, ThreadPoolExecutor() as pool:
        eventually(lambda: server.http.get(OWN).json()["text"])
        puppet.wait_until_held()
        pool.submit(server.http.delete, OWN)
        engine = server.service.residents.all[0].model.engine
        eventually(lambda: not engine._commands.empty())
        puppet.free()
        assert said(lines(reply)) == FIRST
