"""NaN fails the generation that computes it, and leaves no trace."""

import numpy as np
import pytest

import tenuto
from support.pairs import Tiers, pace, resembling
from support.replies import together
from support.scripted import SIZE, Rig, ScriptedModel, events, reciting, result, solo
from support.tiny import SPECIAL, write_tiny
from tenuto.core.model import Capacity
from tenuto.core.sequence import Sequence, Shape
from tenuto.core.settings import Settings
from tenuto.core.team import Cascade
from tenuto.decoding.cascade import CascadeDecoder
from tenuto.decoding.plain import PlainDecoder
from tenuto.decoding.speculative import SpeculativeDecoder

POISON = 200  # a token
BROKEN = [*[7] * 40, POISON, *[7] * 40]
SOUND = {"max_tokens": 12, "seed": 1, "logprobs": True, "logit_bias": {POISON: -np.inf}}


class Contagious(ScriptedModel):
    """As with llama.cpp's attention, one bad cell spoils all logits until the pool is wiped."""

    tainted = False

    def forward(self, spans):
        self.tainted |= any(POISON in span.tokens for span in spans)
        return [rows * np.nan if self.tainted else rows for rows in super().forward(spans)]

    def adopt(self, slot, data):
        self.tainted |= b"200" in data
        return super().adopt(slot, data)

    def shrink(self):
        super().shrink()
        self.tainted = False


def failure(job):
    return str(events(job)[-1].error)


def poisoned_by(token, script):
    return lambda seen: np.full(SIZE, np.nan) if token in seen else script(seen)


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize("fate", ["ends", "is cancelled", "is paused", "is swapped_out"])
def test_nan_in_a_prompts_middle_spares_the_neighbours(rewinds, fate):
    capacity = Capacity(512, 2048, 4, step_tokens=16, checkpoint_bytes=0 if rewinds else 99)
    rig, prompts = Rig(Contagious(capacity, rewinds=rewinds)), [[7] * 30, [8], [9] * 50]
    before = [rig.submit(prompt, **SOUND) for prompt in prompts[:2]]
    rig.steps(4)
    broken, after = rig.submit(BROKEN), rig.submit(prompts[2], **SOUND)
    while not rig.model.tainted:
        rig.steps(1)
    if fate == "is cancelled":
        rig.engine.cancel(broken)
    elif fate != "ends":
        rig.pause(broken)
        if fate == "is swapped_out":
            rig.engine.swap_out(broken)
        rig.steps(3)
        rig.resume(broken)
    rig.finish()
    assert fate == "is cancelled" or "computed NaN" in failure(broken)
    assert [result(job).tokens for job in (*before, after)] == [solo(p, **SOUND) for p in prompts]
    assert rig.run(BROKEN[:40], **SOUND).tokens == solo(BROKEN[:40], **SOUND)


def test_nan_that_does_not_come_again_costs_only_time():
    rig = Rig(Contagious())
    job = rig.submit(b"abc", **SOUND)
    rig.steps(5)
    rig.model.tainted = True
    rig.finish()
    assert result(job).tokens == solo(b"abc", **SOUND)


def test_a_failed_generation_leaves_no_cells_to_reuse_or_save():
    rig = Rig(Contagious())
    job = rig.submit(BROKEN)
    rig.finish()
    assert (rig.model.cells_used, rig.engine.snapshot(job)[1]) == (0, None)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("settings", "grammar"),
    [
        ({"top_logprobs": 2}, None),
        ({"logprobs": True}, 'start: "a"'),
        ({"logprobs": True, "ignore_eos": True}, None),
        ({"logit_bias": {256: -np.inf}}, None),
    ],
)
def test_one_bad_logit_fails_even_if_its_token_is_ruled_out(bad, settings, grammar):
    rig = Rig(ScriptedModel(script=lambda _: [0.0] * (SIZE - 1) + [bad]))
    job = rig.restore(Sequence((1,), Settings(**settings), 0, 4, shape=Shape(grammar)))
    rig.finish()
    assert "NaN or infinity" in failure(job) and not job.sequence.segments


def test_nan_after_a_wrong_guess_fails_nothing(guesses):
    rig = Tiers()
    large = rig.add(ScriptedModel(script=poisoned_by(POISON, resembling(0))), pace=pace(1))
    drafter = rig.add(ScriptedModel(script=reciting([POISON] * 99)), pace=pace(0.01))
    answer = rig.run([1], decoder=SpeculativeDecoder(large, drafter))
    assert answer.tokens == rig.run([1]).tokens and answer.timings.draft_n


def test_a_cascade_names_its_broken_model_but_only_fails_where_the_answer_goes(guesses):
    rig, rule = Tiers(), Cascade("small", threshold=0.01)
    script = poisoned_by(POISON, reciting([POISON] * 99))
    small = rig.add(ScriptedModel(script=script), name="small", pace=pace(0.01), assists=True)
    decoder = CascadeDecoder(rig.large, PlainDecoder(small), rule)
    assert rig.run([1], decoder=decoder).tokens == rig.run([1]).tokens
    job = rig.submit([POISON], decoder=decoder)
    rig.finish()
    assert failure(job).startswith("small computed NaN")


@pytest.mark.parametrize(
    ("architecture", "kernels", "bad"),
    [("llama", "exact", np.inf), ("llama", "stock", np.nan), ("qwen3next", "exact", np.nan)],
)
def test_a_file_with_one_bad_embedding(tmp_path, architecture, kernels, bad):
    def edit(weights):
        weights["output.weight"] = weights["token_embd.weight"].copy()
        weights["token_embd.weight"][POISON] = bad

    path = write_tiny(tmp_path / "m.gguf", architecture, kind="F32", edit=edit)
    request, prompts = SOUND | {"temperature": 0, "max_tokens": 4}, [[7] * 30, [9] * 150]
    with tenuto.load(path, kernels=kernels, threads=1, parallel=4) as model:
        expected = [model.complete(p, cache_salt="", **request).result().tokens for p in prompts]
        first, broken, last = together(model, [prompts[0], BROKEN, prompts[1]], **request)
        with pytest.raises(tenuto.EngineError, match="computed NaN"):
            broken.result()
        assert [first.result().tokens, last.result().tokens] == expected
        assert (
            model.complete(prompts[1], cache_salt="new", **request).result().tokens == expected[1]
        )


def test_an_embedder_refuses_one_text_and_goes_on(tmp_path):
    def edit(weights):
        weights["token_embd.weight"][len(SPECIAL) + ord("#")] = np.nan

    path = write_tiny(tmp_path / "m.gguf", kind="F32", keys={"llama.pooling_type": 3}, edit=edit)
    with tenuto.load_embedder(path, threads=1) as model:
        before = model.embed("b" * 100).vectors
        with pytest.raises(tenuto.ModelFileError, match="computes NaN"):
            model.embed("a" * 120 + "#" + "a" * 20)
        assert np.array_equal(model.embed("b" * 100).vectors, before)
