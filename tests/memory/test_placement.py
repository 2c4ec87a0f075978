import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenuto.core.errors import MemoryLimitError, SettingsError
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header, TensorInfo
from tenuto.hardware.device import Device
from tenuto.memory.placement import Placement, place
from tenuto.memory.pool import Resources, plan_pool
from tenuto.memory.profile import Profile
from tenuto.memory.state_size import StateSize

MB, GB = 10**6, 10**9
CELL, CONTEXT = 100_000, 8192  # 0.8 GB


def model(layer, tied=False):
    sizes = {"token_embd": 200 * MB} | ({} if tied else {"output": 200 * MB})
    sizes |= {f"blk.{i}.{name}": size for i in range(10) for name, size in layer(i).items()}
    tensors = tuple(TensorInfo(f"{name}.weight", (1,), 2, size) for name, size in sizes.items())
    return Header({"general.architecture": "x", "x.block_count": 10}, tensors, ())


DENSE = model(lambda _: {"attn_q": 200 * MB, "ffn_up": 800 * MB})
SPARSE = model(lambda _: {"attn_q": 200 * MB, "ffn_up_exps": 4 * GB})


def gpu(usable_gb, name="A", kind="gpu"):
    return Device(name, "a card", kind, 100 * GB, int(usable_gb * GB) + 2**30)


def split(header, *devices, **options):
    return place(header, devices, LoadOptions(**options), CELL, CONTEXT)


@pytest.mark.parametrize(
    ("header", "usable_gb", "layers", "cpu_experts"),
    [
        (DENSE, 12, 10, 0),
        (DENSE, 5, 4, 0),
        (SPARSE, 44, 10, 0),
        (SPARSE, 12, 10, 8),
        (SPARSE, 4, 10, 10),
        (SPARSE, 2, 6, 10),
    ],
)
def test_experts_leave_the_gpu_before_layers_do(header, usable_gb, layers, cpu_experts):
    got = split(header, gpu(usable_gb))
    assert got.layers == (None,) * (10 - layers) + ("A",) * layers
    assert (got.cpu_experts, got.output, got.overfull) == (cpu_experts, "A", None)


def test_each_tensor_has_its_place_and_the_description_says_so():
    got = split(SPARSE, gpu(12))
    names = ["token_embd", "blk.7.attn_q", "blk.7.ffn_up_exps", "blk.8.ffn_up_exps", "output"]
    assert [got.device_of(f"{name}.weight") for name in names] == [None, "A", None, "A", "A"]
    assert got.description == (
        "10 layers and the output on A (a card, 11 GB); the experts of 8 layers on the CPU (32 GB)"
    )


def test_a_worker_gets_whole_layers():
    got = split(SPARSE, gpu(12, kind="rpc"))
    assert (got.layers.count("A"), got.cpu_experts) == (2, 0)


def test_tied_embeddings_are_held_twice():
    shares = split(model(lambda _: {"attn_q": GB}, tied=True), gpu(20)).shares
    assert (shares[None].weights_bytes, shares["A"].weights_bytes) == (200 * MB, 10_200 * MB)


def test_only_layers_that_attend_have_cells():
    hybrid = model(lambda i: {"ssm_out" if i < 8 else "attn_q": GB})
    shares = place(hybrid, [gpu(20)], LoadOptions(gpu_layers=4), CELL, CONTEXT, 80 * MB).shares
    assert (shares[None].kv_bytes, shares["A"].kv_bytes) == (70 * MB, CELL * CONTEXT + 10 * MB)


def test_options_override():
    assert not split(DENSE, gpu(20), device="cpu").devices
    assert not split(DENSE, gpu(20), gpu_layers=0).devices
    assert split(DENSE, gpu(20), gpu_layers=4).layers.count("A") == 3
    assert split(DENSE, gpu(5), gpu_layers=99).overfull.name == "A"
    assert split(SPARSE, gpu(50), cpu_moe=True).cpu_experts == 10
    assert split(SPARSE, gpu(12), cpu_moe=False).layers.count("A") == 2
    assert split(DENSE, gpu(20), gpu(20, "B"), tensor_split="3,1").layers.count("A") == 9
    with pytest.raises(SettingsError, match=r"one number for each device.*are: A"):
        split(DENSE, gpu(20), tensor_split="3,1")


def test_devices_fill_in_proportion():
    assert split(DENSE, gpu(24), gpu(8, "B")).layers == ("A",) * 8 + ("B",) * 2


@given(st.sampled_from([DENSE, SPARSE]), st.lists(st.floats(0, 30), max_size=4))
def test_nothing_is_lost_or_overfull(header, sizes):
    got = split(header, *(gpu(size, f"G{i}") for i, size in enumerate(sizes)))
    order = [name or "" for name in (*got.layers, got.output)]
    assert order == sorted(order) and not got.overfull
    assert sum(share.kv_bytes for share in got.shares.values()) == CELL * CONTEXT
    for name, share in got.shares.items():
        held = [t.size_bytes for t in header.tensors if got.device_of(t.name) == name]
        assert share.weights_bytes == sum(held)


def pool(got, context=None, slot_bytes=0, budget_gb=1):
    profile = Profile(DENSE, StateSize(CELL, 0, slot_bytes), got, Placement("avx2"), exact=False)
    planned = plan_pool(profile, context, Resources(budget_gb * GB, threads=1, parallel=64))
    return planned.capacity, planned.reserved_bytes


def test_the_pool_takes_one_context_and_half_of_the_device_that_is_left():
    capacity, memory_bytes = pool(split(DENSE, gpu(15)))
    assert (capacity.context, capacity.slots, memory_bytes) == (CONTEXT, 64, 200 * MB)
    assert (capacity.cells - CONTEXT) * CELL == pytest.approx(2 * GB, rel=0.03)


def test_a_full_device_shortens_a_default_context_and_refuses_a_chosen_one():
    forced = split(DENSE, gpu(10.6), gpu_layers=99)
    assert pool(forced)[0].context == 3840
    with pytest.raises(MemoryLimitError, match=r"A would need 11 GB.*smaller --context"):
        pool(forced, context=CONTEXT)


@pytest.mark.parametrize(
    "option",
    [
        *({"rpc": bad} for bad in ("http://a:1", "a:0", "a:65536", "a:1,a:1", "a,", [1], 5)),
        *({"tensor_split": bad} for bad in ("0,0", "1,-1", "a", "nan", [], 3)),
        *({"cpu_moe": -1}, {"gpu_layers": -1}, {"device": "gpu"}, {"numa": "on"}),
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(SettingsError, match=f"^{next(iter(option))} must be"):
        LoadOptions(**option)


def test_lists_may_be_text():
    options = LoadOptions(rpc="a, b:7", tensor_split="3, 1")
    assert (options.rpc, options.tensor_split) == (("a:50052", "b:7"), (3, 1))
