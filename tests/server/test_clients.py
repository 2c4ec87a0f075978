"""LangChain's and LlamaIndex's own classes, unchanged, against a real server."""

import asyncio
from typing import Literal

import pytest
from langchain_core.messages import ChatMessage, HumanMessage, ToolMessage
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI
from llama_index.core import PromptTemplate, llms
from llama_index.core.tools import FunctionTool
from llama_index.llms.ollama import Ollama
from llama_index.llms.openai_like import OpenAILike
from pydantic import BaseModel

from tenuto.api.model import LoadedModel
from tenuto.core.messages import parse_messages
from tenuto.core.options import LoadOptions
from tenuto.store import Store

TEXT = "Grüezi, world."
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'


class Sky(BaseModel):
    colour: Literal["blue", "grey"]
    clear: bool


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Sun in {city}"


@pytest.fixture
def server(serve):
    """A byte is a token here, so tools' schemas need room."""
    return serve(options=LoadOptions(context=1024))


@pytest.fixture
def heard(monkeypatch):
    """The roles of each conversation that reaches the model."""
    roles, chat = [], LoadedModel.chat

    def listening(model, messages, **options):
        messages = parse_messages(messages)
        roles.append([message.role for message in messages])
        return chat(model, messages, **options)

    monkeypatch.setattr(LoadedModel, "chat", listening)
    return roles


@pytest.fixture(params=["ollama", "openai"])
def langchain(request, server):
    if request.param == "ollama":
        return ChatOllama(model="tiny", base_url=server.url, seed=1, validate_model_on_init=True)
    return ChatOpenAI(
        model="tiny", base_url=f"{server.url}/v1", api_key="none", seed=1, stream_usage=True
    )


@pytest.fixture(params=["ollama", "openai"])
def llamaindex(request, server):
    if request.param == "ollama":
        return Ollama(model="tiny", base_url=server.url, temperature=0)
    return OpenAILike(
        model="tiny",
        api_base=f"{server.url}/v1",
        api_key="none",
        temperature=0,
        is_chat_model=True,
        is_function_calling_model=True,
        should_use_structured_outputs=True,
    )


def test_langchain_invokes_and_streams(langchain, puppet):
    puppet.says(TEXT)
    whole, chunks = langchain.invoke("Hi"), list(langchain.stream("Hi"))
    summed = sum(chunks[1:], chunks[0])
    assert whole.content == summed.content == asyncio.run(langchain.ainvoke("Hi")).content == TEXT
    assert len(chunks) > 10
    for message in (whole, summed):
        assert message.usage_metadata["output_tokens"] == len(TEXT.encode())


def test_langchain_sends_a_custom_role(langchain, puppet, heard):
    puppet.says(TEXT)
    messages = [ChatMessage(role="control", content="thinking"), HumanMessage("Hi")]
    assert langchain.invoke(messages).content == TEXT
    assert heard == [["control", "user"]]


def test_langchain_gets_structured_output_from_random_weights(langchain):
    assert isinstance(langchain.with_structured_output(Sky).invoke("The sky?"), Sky)


def test_langchain_calls_a_tool_and_returns_its_result(langchain, puppet, heard):
    puppet.says(CALL)
    model = langchain.bind_tools([weather])
    whole, chunks = model.invoke("Hi"), list(model.stream("Hi"))
    for message in (whole, sum(chunks[1:], chunks[0])):
        (call,) = message.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Zürich"})
    puppet.says("Sunny.")
    turns = [HumanMessage("Hi"), whole, ToolMessage("sun", tool_call_id=whole.tool_calls[0]["id"])]
    assert langchain.invoke(turns).content == "Sunny."
    assert heard[-1] == ["user", "assistant", "tool"]


def test_llamaindex_chats_completes_and_streams(llamaindex, puppet):
    puppet.says(TEXT)
    messages = [llms.ChatMessage(role="user", content="Hi")]
    assert llamaindex.chat(messages).message.content == TEXT
    assert "".join(part.delta for part in llamaindex.stream_chat(messages)) == TEXT
    assert asyncio.run(llamaindex.acomplete("Hi")).text == TEXT


def test_llamaindex_gets_structured_output_from_random_weights(llamaindex):
    assert isinstance(llamaindex.structured_predict(Sky, PromptTemplate("The sky?")), Sky)


def test_llamaindex_calls_a_tool(llamaindex, puppet):
    puppet.says(CALL)
    tool = FunctionTool.from_defaults(weather, description="Weather")
    assert str(llamaindex.predict_and_call([tool], "Hi")) == "Sun in Zürich"


@pytest.mark.real
def test_a_real_model_without_tools_in_its_template_calls_one_and_then_answers(serve, smollm2):
    Store().pull(smollm2, name="real")
    llm = ChatOpenAI(model="real", base_url=f"{serve().url}/v1", api_key="none", temperature=0)
    begun = [HumanMessage("What is the weather in Paris?")]
    call = llm.bind_tools([weather], tool_choice="weather").invoke(begun)
    result = ToolMessage("It is 18 degrees.", tool_call_id=call.tool_calls[0]["id"])
    answer = llm.bind_tools([weather]).invoke([*begun, call, result], max_tokens=40)
    assert not answer.tool_calls and "18" in answer.content
