import pytest

from support.machines import GB, laptop
from tenuto.core.errors import MemoryLimitError
from tenuto.core.options import LoadOptions
from tenuto.formats.header import Header, TensorInfo
from tenuto.memory.planner import plan
from tenuto.memory.profile import estimate
from tenuto.memory.sizes import weights_fit
from tenuto.memory.state_size import StateSize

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
    ("own", "budget_gb", "context"), [(2048, 16, 2048), (32768, 16, 8192), (32768, 2, 4864)]
)
def test_the_default_context_is_the_least_of_own_8192_and_what_fits(own, budget_gb, context):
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
