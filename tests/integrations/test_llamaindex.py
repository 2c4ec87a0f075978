import asyncio
import importlib
import shutil
import sys

import pytest
from llama_index.core import PromptTemplate
from llama_index.core.llms import ChatMessage, ImageBlock

import tenuto
from support.servers import FileServer
from tenuto.integrations.llamaindex import LlamaCPP, load_keywords, settings_of

MESSAGES = [ChatMessage(role="system", content="Be brief."), ChatMessage(content="Hi")]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_INDEX_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def llm(tiny):
    def make(**arguments):
        usual = {"model_path": str(tiny()), "temperature": 0, "max_new_tokens": 12}
        more = {"generate_kwargs": {"ignore_eos": True}, "model_kwargs": {"n_gpu_layers": -1}}
        return LlamaCPP(**usual | more | arguments)

    return make


@pytest.fixture
def model(tiny):
    with tenuto.load(tiny()) as model:
        yield model


def test_all_eight_ways_give_the_models_answer(llm, model):
    llm = llm()
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    chatted = model.chat(turns, **GREEDY).result().text
    completed = model.complete("Hi", **GREEDY).result().text
    assert chatted != completed

    async def with_asyncio():
        assert (await llm.achat(MESSAGES)).message.content == chatted
        assert (await llm.acomplete("Hi")).text == completed
        assert "".join([part.delta async for part in await llm.astream_chat(MESSAGES)]) == chatted
        assert "".join([part.delta async for part in await llm.astream_complete("Hi")]) == completed

    asyncio.run(with_asyncio())
    assert llm.chat(MESSAGES).message.content == chatted
    assert list(llm.stream_chat(MESSAGES))[-1].message.content == chatted
    assert "".join(part.delta for part in llm.stream_complete("Hi")) == completed
    assert llm.complete("Hi", max_tokens=3, tool_choice=None).raw["usage"]["completion_tokens"] == 3
    assert (llm.metadata.context_window, llm.metadata.is_chat_model) == (3900, True)


def test_the_users_own_formats_replace_the_template(llm, model):
    llm = llm(
        messages_to_prompt=lambda messages: f"[{len(messages)}]",
        completion_to_prompt=lambda text: f"({text})",
    )
    texts = {p: model.complete(p, **GREEDY).result().text for p in ("[2]", "(Hi)", "Hi")}
    assert llm.chat(MESSAGES).message.content == texts["[2]"]
    assert llm.complete("Hi").text == llm.predict(PromptTemplate("Hi")) == texts["(Hi)"]
    assert llm.complete("Hi", formatted=True).text == texts["Hi"]


def test_a_url_is_downloaded_unless_llamacpp_did_that(llm, tiny, cache):
    (cache / "models").mkdir()
    shutil.copy(tiny(), cache / "models/old.gguf")
    with FileServer() as site:
        url = site.add({"new.gguf": tiny().read_bytes()})
        llm(model_path=None, model_url=url.replace("new", "old")).close()
        assert not site.requests
        assert llm(model_path=None, model_url=url, context_window=64).context_window == 64


def test_llama_cpps_names_are_translated():
    given = {"n_ctx": 0, "n_threads": 2, "n_gpu_layers": 0, "n_batch": 8, "cache_type": "q8_0"}
    assert load_keywords(given) == {
        "context": None,
        "threads": 2,
        "device": "cpu",
        "cache_type": "q8_0",
    }
    settings = settings_of(
        {"seed": 3}, {"max_tokens": 0, "echo": False, "stream": True, "stop": []}
    )
    assert (settings["seed"], settings["max_tokens"], settings["min_p"]) == (3, -1, 0.05)


def test_what_would_change_the_answer_is_refused(llm):
    for arguments, problem in [
        ({"model_kwargs": {"lora_path": "x"}}, "lora_path"),
        ({"generate_kwargs": {"mirostat_mode": 2}}, "mirostat_mode"),
        ({"model_path": None}, "Name a model"),
    ]:
        with pytest.raises(ValueError, match=problem):
            llm(**arguments)
    with pytest.raises(tenuto.UnsupportedModelError, match="cannot see"):
        llm().chat([ChatMessage(blocks=[ImageBlock(image=b"x", image_mimetype="image/png")])])


def test_without_llamaindex_the_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "tenuto.integrations.llamaindex")
    monkeypatch.setitem(sys.modules, "llama_index.core.base.llms", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[llamaindex\]"'):
        importlib.import_module("tenuto.integrations.llamaindex")
