"""Images on every API, through its own client."""

import base64
import io

import anthropic
import numpy as np
import ollama
import openai
import pytest
from llama_index.core.llms import ChatMessage, ImageBlock, TextBlock
from PIL import Image

import tenuto
from support.servers import FileServer
from support.sighted import picture, saved
from tenuto.cli import main
from tenuto.integrations.llamaindex import Tenuto
from tenuto.server.config import MAX_BODY_BYTES
from tenuto.store import Store

PNG = saved(picture())
TEXT = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{TEXT}"
GREEDY = {"temperature": 0, "max_tokens": 12}


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


@pytest.fixture
def expected(sighted):
    """It depends on the picture."""
    Store().pull(sighted(), name="eyes")
    with tenuto.load("eyes") as model:
        text, other = (
            model.chat(user("What?", images=[image]), **GREEDY).result().text
            for image in (PNG, picture(seed=1))
        )
    assert text != other
    return text


def test_ollamas_client(server, expected):
    client, options = ollama.Client(server.url), {"temperature": 0, "num_predict": 12}
    reply = client.chat("eyes", user("What?", images=[PNG]), options=options)
    assert reply.message.content == expected
    assert client.generate("eyes", "What?", images=[PNG], options=options).response == expected
    assert "vision" in client.show("eyes").capabilities
    assert "vision" not in client.show("tiny").capabilities
    with pytest.raises(ollama.ResponseError, match=r"cannot see.*400"):
        client.chat("tiny", user("What?", images=[PNG]))


def test_openais_client(server, expected):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    parts = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "What?"}]
    reply = client.chat.completions.create(model="eyes", messages=user(parts), **GREEDY)
    assert reply.choices[0].message.content == expected
    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}]
    ask = {"model": "eyes", "temperature": 0, "max_output_tokens": 12}
    first = client.responses.create(input=user(parts), **ask)
    assert first.output_text == expected
    second = client.responses.create(input="Why?", previous_response_id=first.id, **ask)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 16


def test_anthropics_client(server, expected):
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": TEXT}}
    ask = {"model": "eyes", "messages": user([image, {"type": "text", "text": "What?"}])}
    reply = client.messages.create(**ask, max_tokens=12, extra_body={"temperature": 0})
    assert reply.content[0].text == expected
    read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert client.messages.count_tokens(**ask).input_tokens == read

    def with_result(content):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        messages = [*user("Hi"), {"role": "assistant", "content": [call]}, *user([result])]
        return client.messages.count_tokens(model="eyes", messages=messages).input_tokens

    tiles = client.messages.count_tokens(model="eyes", messages=user([image])).input_tokens
    empty = client.messages.count_tokens(model="eyes", messages=user("?")).input_tokens
    assert with_result([image]) - with_result("?") == tiles - empty


def test_connect_the_command_line_and_llamaindex(server, expected, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    (path := tmp_path / "a photo.png").write_bytes(PNG)
    with tenuto.connect(server.url, "eyes") as model:
        assert model.chat(user("What?", images=[path]), **GREEDY).result().text == expected
    words = ["run", "eyes", "--image", str(path), "What?", "--temperature=0", "--max-tokens=12"]
    for place in (["--local"], ["--host", server.url]):
        with pytest.raises(SystemExit, match="0"):
            main(words + place)
        assert capsys.readouterr().out.strip() == expected.strip()
    llm = Tenuto(model_path="eyes", temperature=0, max_new_tokens=12, context_window=0)
    message = ChatMessage(blocks=[ImageBlock(path=path), TextBlock(text="What?")])
    assert llm.chat([message]).message.content == expected
    llm.close()


def test_the_server_fetches_no_url_and_opens_no_path(server, expected, tmp_path):
    (path := tmp_path / "secret.png").write_bytes(PNG)
    with FileServer() as site:
        for place in (str(path), path.as_uri(), site.add({"a.png": PNG})):
            parts = [
                {"type": "image_url", "image_url": {"url": place}},
                {"type": "input_image", "image_url": place},
                {"type": "image", "source": {"type": "url", "url": place}},
                {"type": "image", "path": place},
            ]
            asks = [("/api/generate", {"prompt": "a", "images": [place]})]
            asks += [("/api/chat", {"messages": user("a", images=[place])})]
            asks += [("/v1/chat/completions", {"messages": user([part])}) for part in parts]
            asks += [("/v1/responses", {"input": user([part])}) for part in parts]
            asks += [("/v1/messages", {"messages": user([part])}) for part in parts[2:]]
            for route, body in asks:
                reply = server.post(route, model="eyes", max_tokens=1, **body)
                assert (reply.status_code, "base64" in reply.text) == (400, True), reply.text
        assert site.requests == []


def test_a_phones_photos_may_exceed_the_limit_of_other_json(server, expected):
    noise = np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), np.uint8)
    large = base64.b64encode(saved(Image.fromarray(noise), compress_level=0)).decode()
    assert len(large) > MAX_BODY_BYTES
    ask = {"model": "eyes", "options": {"num_predict": 1}}
    assert server.post("/api/chat", **ask, messages=user("What?", images=[large])).is_success
    for text, images in ((" " * len(large), [large]), ("What?", [large] * 9)):
        assert (
            server.post("/api/chat", **ask, messages=user(text, images=images)).status_code == 413
        )
