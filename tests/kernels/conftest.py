import pytest

from tenuto import _native
from tenuto.backend import kernels


@pytest.fixture(params=_native.instruction_sets())
def accelerator(request):
    """Entered, for each instruction set that this processor runs."""
    assert kernels.attach() is None
    accelerator = _native.Accelerator(request.param)
    with accelerator:
        yield accelerator
    assert not accelerator.declined
