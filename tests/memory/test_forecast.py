from dataclasses import replace

import pytest

from support.machines import GB, laptop, workstation
from tenuto.core.events import ignore
from tenuto.core.options import Limits, LoadOptions
from tenuto.formats.header import read_header
from tenuto.hardware.memory import Memory
from tenuto.hardware.numa import Node
from tenuto.hosting.performance.advice import _retyped, advise
from tenuto.hosting.prepared import prepare
from tenuto.memory import planner
from tenuto.store import Store


def plan(header, machine, parallel=1, **options):
    return planner.plan(header, machine, LoadOptions(**options), parallel)


def with_memory(machine, gigabytes):
    return replace(machine, memory=Memory(int(gigabytes * GB), 0))


def has(advice, *phrases):
    return all(any(phrase in text for text in advice) for phrase in phrases)


@pytest.mark.parametrize("architecture", ["llama", "qwen3next"])
def test_a_load_decides_as_the_plan_said(tiny, architecture):
    header = read_header(tiny(architecture))
    options = LoadOptions(memory_limit="1GB", device="cpu", threads=2, prompt_cache="off")
    load = prepare(Store().resolve(tiny(architecture)), options, Limits(parallel=8), ignore)
    loaded, planned = load.plan().main, planner.plan(header, laptop(), options, 8).main
    assert planned.capacity == loaded.capacity
    assert planned.placement.mapped == loaded.placement.mapped


def test_a_13b_model_on_16_gb(shape):
    result = plan(shape("llama-2-13b"), laptop())
    assert result.fits and result.context == 4096
    assert 7.4 * GB + 3.3 * GB < result.forecast.memory_bytes < 11.2 * GB
    assert (
        3 < result.forecast.tokens_per_second < 25 / 7.27
    )  # all but the embeddings, once for each token
    assert has(advise(result), "A smaller model would be faster", "A smaller context would be")


def test_an_80b_mixture_on_two_xeons_and_a_gpu(shape):
    result = plan(shape("qwen3-next-80b"), workstation())
    split = result.main.split
    assert result.fits and set(split.layers) == {"GPU0"} and split.cpu_experts > 30
    assert split.shares[None].kv_bytes == 0 and result.forecast.usage["GPU0"].total_bytes < 12 * GB
    assert (
        result.forecast.numa.policy != "off"
        and result.forecast.threads == result.forecast.numa.cores <= 28
    )
    assert 15 < result.forecast.tokens_per_second < 60
    phrases = "4-bit GGUF", "shared weights and KV on the GPU", "physical cores only"
    assert has(advise(result), *phrases, "NUMA policy", "no swap file")
    assert has(advise(result.changed(device="cpu")), "Without --device")


def test_an_unquantized_model_is_told_to_take_four_bits(shape):
    whole = _retyped(shape("llama-2-13b"), 1, outputs=(1,))
    result = plan(whole, laptop())
    assert not result.fits and result.forecast.tokens_per_second < 0.2
    assert has(advise(result), "Use a 4-bit GGUF, such as Q4_K_M: about 7.4 GB in place of 26 GB")


def test_only_the_chosen_experts_count(shape):
    work = plan(shape("qwen3-next-80b"), with_memory(laptop(), 64)).forecast.speed.work
    experts_bytes = 48 * 512 * 3 * 2048 * 512 * 18 // 32
    shared_bytes = shape("qwen3-next-80b").size_bytes - experts_bytes - 151936 * 2048 * 18 // 32
    assert work.active_bytes == pytest.approx(shared_bytes + experts_bytes * 10 / 512, rel=0.001)


def test_what_memory_cannot_hold_comes_from_the_disk(shape):
    result = plan(shape("qwen3-next-80b"), with_memory(laptop(), 24))
    assert not result.fits and result.main.placement.keeps_shared
    assert result.forecast.speed.missing_bytes() == pytest.approx(
        (45 - 24) * GB * 10 / 512, rel=0.05
    )
    faster = result.changed(machine=replace(result.machine, disk_bandwidth=6 * GB))
    assert faster.forecast.tokens_per_second > 1.3 * result.forecast.tokens_per_second
    assert has(advise(result), "read from the file", "A smaller model would fit", "no swap file")


def test_a_limit_that_would_make_it_fit_does(shape):
    result = plan(shape("llama-2-13b"), with_memory(laptop(), 9))
    limit = advise(result)[0].partition("--memory-limit ")[2].split()[0]
    assert not result.fits and result.changed(memory_limit=limit).fits


def test_a_context_that_a_load_would_refuse(shape):
    result = plan(shape("llama-2-13b"), laptop(), context=16384)
    assert not result.fits and result.forecast.memory_bytes > 20 * GB
    assert has(advise(result), "A context of 16384 tokens needs", "--context 4096")


def test_a_limit_above_the_memory_does_not_make_it_fit(shape):
    result = plan(shape("llama-2-13b"), with_memory(laptop(), 8), memory_limit="100GB")
    assert not result.fits and has(advise(result), "Lower --memory-limit")


def test_conversations_share_the_weights(shape):
    one, four = (
        plan(shape("phi-3.5-mini"), with_memory(laptop(), 64), n, context=8192, prompt_cache="off")
        for n in (1, 4)
    )
    assert (
        four.forecast.usage[None].kv_bytes
        == 4 * one.forecast.usage[None].kv_bytes
        == 4 * 8192 * 393216
    )
    assert 2 < four.forecast.speed.tokens_per_second(64, 4) / one.forecast.tokens_per_second < 4


def test_one_node_is_chosen_where_it_fits_and_is_faster(shape, tiny):
    machine = replace(workstation(), devices=())
    small, large = (plan(h, machine) for h in (read_header(tiny()), shape("llama-2-13b")))
    assert (small.forecast.numa.policy, small.forecast.threads) == ("isolate", 14)
    assert (large.forecast.numa.policy, large.forecast.threads) == ("interleave", 28)
    assert small.changed(threads=28).forecast.numa.policy == "interleave"
    crowded = replace(machine, nodes=(Node(0, 14, 30 * GB), Node(1, 14, 30 * GB)))
    assert (
        plan(shape("qwen3-next-80b"), crowded, numa="isolate").forecast.numa.policy == "interleave"
    )


def test_threads_beyond_the_cores_or_the_quota_gain_nothing(shape):
    usual = plan(shape("phi-3.5-mini"), replace(laptop(), quota=2))
    many = usual.changed(threads=16)
    assert (
        usual.forecast.threads == 2
        and many.forecast.prompt_tokens_per_second == usual.forecast.prompt_tokens_per_second
    )
    assert has(advise(many), "Leave --threads out")


def test_a_small_model_needs_no_advice(tiny):
    assert advise(plan(read_header(tiny()), laptop())) == []
