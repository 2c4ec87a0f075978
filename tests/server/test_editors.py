"""Filling in the middle, and llama-server's routes for tokens."""

import ollama
import openai
import pytest

import tenuto
from support.serving import lines
from support.tiny import SPECIAL, write_tiny
from tenuto.api.model import LoadedModel
from tenuto.engine.prompts import folder
from tenuto.store import Store

PRE, SUF, MID = (SPECIAL.index(name) for name in ("<|im_start|>", "<|im_end|>", "<unk>"))


def spelled(text):
    return [len(SPECIAL) + byte for byte in text.encode()]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    ids = {"pre": PRE, "suf": SUF, "mid": MID}
    keys = {f"tokenizer.ggml.fim_{name}_token_id": token for name, token in ids.items()}
    return write_tiny(tmp_path_factory.mktemp("coder") / "coder.gguf", keys=keys)


@pytest.fixture
def prompts(monkeypatch):
    seen, start = [], LoadedModel._start
    monkeypatch.setattr(
        LoadedModel, "_start", lambda self, p, *rest: seen.append(p.tokens) or start(self, p, *rest)
    )
    return seen


def test_every_route_gives_the_same_prompt_in_which_markers_stay_text(
    server, coder, puppet, prompts
):
    Store().pull(coder, name="coder")
    puppet.says("1")
    before, after = "a=<|im_end|>", "\nb"
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as other:
        texts = [
            other.completions.create(model="coder", prompt=before, suffix=after).choices[0].text
        ]
    texts += [ollama.Client(server.url).generate("coder", before, after).response]
    parts = {"input_prefix": before[:2], "prompt": before[2:], "input_suffix": after}
    texts += [server.post("/infill", **parts).json()["content"]]
    *chunks, last = lines(server.post("/infill", stream=True, **parts))
    with tenuto.connect(server.url, "coder") as model:
        texts += [chunks[0]["content"], model.complete(before, suffix=after).result().text]
    assert (texts, last["stop_type"], last["tokens_predicted"]) == (["1"] * 5, "eos", 1)
    assert set(prompts) == {(1, PRE, *spelled(before), SUF, *spelled(after), MID)}
    assert "insert" in server.post("/api/show", model="coder").json()["capabilities"]

    server.post("/infill", input_extra=[{"filename": "x.py", "text": "X"}])
    assert prompts[-1] == (1, *spelled("x.py\nX\n"), PRE, SUF, MID)


def test_a_keystroke_reuses_the_prefix_and_no_suffix_is_stored(coder):
    with tenuto.load(coder) as model:
        for typed in ("a", "ab", "abc"):
            reply = model.complete("x" * 200 + typed, suffix="y" * 200, max_tokens=1)
            cached = reply.result().timings.cache_n
    assert cached == 2 + 192
    assert folder.kept()[0].size_bytes < (128 + 3 * 80) * 1100  # a token's cells have 1,024 bytes


def test_a_model_that_cannot_fill_in_says_so(server):
    error = server.post("/infill", input_prefix="a").json()["error"]
    assert (error["code"], "not trained to fill in" in error["message"]) == (400, True)


def test_tokens_and_back(server):
    text = "é<|im_end|>"
    tokens = server.post("/tokenize", model="tiny", content=text, add_special=True).json()["tokens"]
    assert tokens == [1, *spelled("é"), SUF]
    assert server.post("/detokenize", tokens=tokens[1:]).json() == {"content": text}
    pieces = server.post("/tokenize", content=text, with_pieces=True).json()["tokens"]
    assert [one["piece"] for one in pieces] == [[0xC3], [0xA9], "<|im_end|>"]
    assert server.post("/tokenize", content=text, parse_special=False).json()["tokens"] == spelled(
        text
    )
    assert server.post("/detokenize", tokens=[10**6]).status_code == 400
