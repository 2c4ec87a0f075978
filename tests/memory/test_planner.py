import pytest

from support.machines import GB, laptop
from tenuto.core.errors import MemoryLimitError
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header, TensorInfo
from tenuto.memory.planner import plan
from tenuto.memory.pool import state_bytes
from tenuto.memory.profile import estimate
from tenuto.memory.sizes import weights_fit
from tenuto.memory.state_size import StateSize
from tenuto.memory.teams import TeamProfile

DENSE = StateSize(cell_bytes=200_000, cell_products=0, slot_bytes=0)


def plan_capacity(header, state, context, budget_bytes, kernels="exact"):
    options = LoadOptions(context=context, memory_limit=budget_bytes, kernels=kernels)
    profile = estimate(header, laptop(), options, state=state)
    return plan(profile, laptop(), options, parallel=64).checked().main.capacity


def header(own_context=32768, tensor="output.weight", **keys):
    metadata = {
        f"x.{key}": value for key, value in ({"context_length": own_context} | keys).items()
    }
    return Header(metadata | {"general.architecture": "x"}, (TensorInfo(tensor, (1,), 0, GB),), ())


@pytest.mark.parametrize(
    ("own", "budget_gb", "context"),
    [(2048, 16, 2048), (32768, 16, 32768), (2**18, 32, 65536), (32768, 2, 4864)],
)
def test_the_default_context_is_the_least_of_own_65536_and_what_fits(own, budget_gb, context):
    capacity = plan_capacity(header(own), DENSE, None, budget_gb * GB)
    assert capacity.context == context <= capacity.cells
    assert capacity.cells * DENSE.cell_bytes <= (budget_gb - 1) * GB


def test_a_context_that_cannot_fit_is_refused_with_the_numbers():
    with pytest.raises(MemoryLimitError, match=r"20000 tokens needs 5.0 GB.*2.0 GB.*4864 or less"):
        plan_capacity(header(), DENSE, 20000, 2 * GB)


def test_a_pool_that_is_resident_from_the_start_holds_one_context():
    assert plan_capacity(header(), DENSE, 1000, 16 * GB, "stock").cells == 1000


def test_large_recurrent_states_get_fewer_slots():
    assert plan_capacity(header(), StateSize(1000, 0, 75_000_000), None, 4 * GB).slots == 8


def test_weights_larger_than_the_budget_still_get_a_context():
    assert not weights_fit(header(), GB // 2)
    assert plan_capacity(header(), DENSE, None, GB // 2).context == 1024


def test_the_pool_does_not_switch_a_short_context_to_long_rope():
    phi = header(
        tensor="rope_factors_long.weight", **{"rope.scaling.original_context_length": 4096}
    )
    assert plan_capacity(phi, DENSE, 2048, 16 * GB).cells == 4096
    assert plan_capacity(phi, DENSE, 8192, 16 * GB).cells > 8192


WINDOWED = StateSize(200_000, 0, 0, window=1024, windowed_share=5 / 6, trims=True)


def test_sliding_windows_take_only_the_cells_that_they_keep():
    options = LoadOptions(context=32768, memory_limit=4 * GB)
    profile = estimate(header(), laptop(), options, state=WINDOWED)
    result = plan(profile, laptop(), options).checked()
    assert result.main.capacity.window_cells == 2048
    assert state_bytes(result.main, result.main.capacity) == pytest.approx(
        200_000 * (32768 / 6 + (2048 + 768) * 5 / 6), rel=1e-3
    )
    assert plan(profile.untrimmed(), laptop(), options).refusal


def test_fewer_conversations_get_windows_if_that_makes_room_for_the_context():
    short, long = (plan_capacity(header(), WINDOWED, context, 4 * GB) for context in (4096, 32768))
    assert (short.slots, long.slots, long.context) == (64, 4, 32768)


def iq_header():
    """1.056 GB, or 1.632 GB when widened."""
    tensor = TensorInfo("blk.0.ffn_up.weight", (256, 16 * 10**6), 16, 66 * 16 * 10**6)
    return Header({"general.architecture": "x", "x.block_count": 1}, (tensor,), ())


@pytest.mark.parametrize(
    ("budget_gb", "kernels", "weights_gb"),
    [(4, "auto", 1.632), (2, "auto", 1.056), (4, "stock", 1.056)],
)
def test_iq_weights_are_widened_only_in_memory_to_spare(budget_gb, kernels, weights_gb):
    options = LoadOptions(context=2048, memory_limit=budget_gb * GB, kernels=kernels)
    result = plan(estimate(iq_header(), laptop(), options, state=DENSE), laptop(), options)
    assert result.checked().main.placement.widens == (weights_gb > 1.1)
    assert result.forecast.usage[None].weights_bytes == pytest.approx(weights_gb * GB)
    assert weights_gb * GB + 2048 * DENSE.cell_bytes <= result.reserved_bytes <= budget_gb * GB


def test_a_team_does_not_take_turns_for_the_sake_of_widening():
    options = LoadOptions(context=2048, memory_limit="3.4GB")
    profile = estimate(iq_header(), laptop(), options, state=DENSE)
    result = plan(profile, laptop(), options, team=TeamProfile([profile]))
    assert profile.placement.widens
    assert not (result.in_turn or result.main.placement.widens or result.notices)
