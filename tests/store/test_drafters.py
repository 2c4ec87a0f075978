"""Which drafter is found, recommended and pulled."""

import pytest

from support.ggufs import copy_with
from support.recorded import convert_with_head
from tenuto.core.events import ignore
from tenuto.store import drafters


@pytest.mark.parametrize(
    ("name", "expected"),
    [("llama-2-13b", "smollm2:135m"), ("hybrid", None), ("qwen3-next-80b", "smollm2:135m")],
)
def test_a_recommendation_is_much_smaller_than_what_a_token_reads(shape, name, expected):
    choice = drafters.recommended(shape(name))
    assert (choice and choice.name) == expected


def test_the_drafter_for_any_model_is_pulled_once_and_then_found(store, shape, tiny, monkeypatch):
    monkeypatch.setattr(store, "resolve", lambda ref, _: store.pull(tiny(), name=ref))
    entry = store.pull(shape("llama-2-13b").paths[0], name="large")
    store.pull(tiny(), name="a-copy")
    assert drafters.present(shape("llama-2-13b"), store) == []
    found = drafters.pull_drafter(entry, store, ignore)
    assert (found.name, found.kind, found.path) == ("smollm2:135m", "other", tiny())


def test_a_head_in_the_models_repository_comes_first(store, hub, tmp_path):
    whole = convert_with_head(tmp_path, "qwen35")[0]
    model = copy_with(whole, tmp_path / "m-F32.gguf", lambda name: "blk.4." not in name)
    head = copy_with(whole, tmp_path / "mtp-m-F32.gguf", lambda n: "blk.4." in n or "blk" not in n)
    hub.publish("org/m", {path.name: path.read_bytes() for path in (model, head)})
    found = drafters.pull_drafter(store.pull("org/m"), store, ignore)
    assert (found.kind, found.path.read_bytes()) == ("head", head.read_bytes())
