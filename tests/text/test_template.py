from concurrent.futures import ThreadPoolExecutor
from datetime import date
from types import SimpleNamespace

import pytest

from tenuto.core.errors import TemplateError
from tenuto.store import ModelEntry
from tenuto.text import sandbox
from tenuto.text.choice import choose_template
from tenuto.text.template import Template, built_in, read_template

OWN = {"tokenizer.chat_template": "{{ 'own' }}"}


def choose(requested, metadata, markers=(), **stored):
    notices, entry = [], ModelEntry("m", None, "m", **stored)
    vocabulary = SimpleNamespace(markers=dict.fromkeys(markers, 0))
    return choose_template(entry, metadata, vocabulary, notices.append, requested), notices


def test_the_models_own_template_is_the_default():
    template, notices = choose(None, OWN)
    assert (template.render({}), notices) == ("own", [])


def test_the_user_may_give_source_a_file_or_a_name(tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_text("{{ 'mine' }}", encoding="utf-16")
    for requested in ("{{ 'mine' }}", path, str(path)):
        assert choose(requested, OWN)[0].render({}) == "mine"
    assert "<|im_start|>" in choose("chatml", OWN)[0].source


@pytest.mark.parametrize(
    ("name", "architecture", "markers", "expected"),
    [
        ("LLaMA v2", "llama", ["<s>"], "llama2"),
        ("mistralai_mistral-7b-instruct", "llama", [], "mistral"),
        ("openhermes-mistral", "llama", ["<|im_start|>", "<|im_end|>"], "chatml"),
        ("", "llama", ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], "llama3"),
        ("", "gpt-oss", ["<|start|>", "<|end|>"], "plain"),
        ("gpt2", "gpt2", [], "plain"),
    ],
)
def test_an_old_file_gets_a_built_in_with_a_notice(name, architecture, markers, expected):
    metadata = {"general.name": name, "general.architecture": architecture}
    template, (notice,) = choose(None, metadata, markers)
    assert template == read_template(expected)
    assert f"built-in {expected}" in notice.text


def test_ollamas_template_comes_before_the_files_unless_that_can_do_more():
    go = "<{{ .Prompt }}>"
    assert choose(None, OWN, ollama_template=go)[0].source == go
    assert choose(None, OWN, ollama_template=go, template="{{ 1 }}")[0].source == "{{ 1 }}"
    thinking = {"tokenizer.chat_template": "{{ '<think>' }}"}
    template, (notice,) = choose(None, thinking, ollama_template=go)
    assert template.render({}) == "<think>" and "Go template has no thinking" in notice.text


@pytest.mark.parametrize(
    ("renderer", "width", "expected"),
    [
        ("qwen3.5", 0, "qwen3.5"),
        ("gemma4", 2560, "gemma4"),
        ("gemma4", 5376, "gemma4-large"),
        ("gemma4-small", 5376, "gemma4"),
    ],
)
def test_a_renderer_names_its_template(renderer, width, expected):
    metadata = OWN | {"gemma4.embedding_length": width}
    assert choose(None, metadata, renderer=renderer) == (built_in(expected), [])


def test_an_unknown_renderer_is_never_guessed_at():
    assert choose(None, OWN, renderer="novel")[0].render({}) == "own"
    template, _ = choose(None, {}, ["<|im_start|>", "<|im_end|>"], renderer="novel")
    with pytest.raises(TemplateError, match=r"renderer 'novel', which Tenuto lacks.*--template"):
        template.render({})


@pytest.mark.parametrize(
    ("requested", "problem"),
    [("chatlm", "one of: .*chatml"), ("", "no template"), ("a\n{% if %}", "line 2")],
)
def test_a_bad_request_is_refused_at_once(requested, problem):
    with pytest.raises(TemplateError, match=problem):
        choose(requested, OWN)


def test_a_broken_template_in_a_model_fails_only_when_used():
    template, _ = choose(None, {"tokenizer.chat_template": "{% if %}"})
    with pytest.raises(TemplateError, match="not valid Jinja"):
        template.render({})


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ ['é'] | tojson(ensure_ascii=true, indent=1) }}", '[\n "\\u00e9"\n]'),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("{% generation %}a{% endgeneration %}", "a"),
    ],
)
def test_the_dialect_is_that_of_transformers(source, text):
    assert Template(source).render({}) == text


def test_a_template_can_ask_for_the_date():
    before = date.today()
    text = Template("{{ strftime_now('%Y-%m-%d') }}").render({})
    assert before <= date.fromisoformat(text) <= date.today()


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.__init__() }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ raise_exception('no\n\x1b[2Jway') }}", r"\(no \[2Jway\)"),
        ("{% for a in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "far more text"),
        ("{{ 'a' * 10 ** 15 }}", "memory"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "memory"),
    ],
)
def test_a_hostile_template_is_an_error(source, problem):
    with pytest.raises(TemplateError, match=problem):
        Template(source).render({"messages": []})


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
    ],
)
def test_an_endless_template_is_stopped_on_any_thread_and_the_next_one_works(source, monkeypatch):
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(sandbox, "CPU_SECONDS", 0.1)
        with pytest.raises(TemplateError, match="takes too long"):
            pool.submit(Template(source).render, {}).result()
    assert Template("{{ 1 + 1 }}").render({}) == "2"


def test_each_thread_gets_its_own_text():
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(Template("{{ n }}").render, [{"n": n} for n in range(100)])
    assert list(texts) == [str(n) for n in range(100)]


def test_an_interrupted_render_does_not_answer_the_next(monkeypatch):
    def interrupted(process, request):
        print(request, file=process.stdin, flush=True)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sandbox, "_exchange", interrupted)
        Template("first").render({})
    assert Template("second").render({}) == "second"
