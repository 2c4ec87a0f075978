"""The same cases run on this processor, under emulation, and under sanitizers."""

from functools import cache

import pytest

from kernels import builds
from kernels.driver import Driver, qemu
from tenuto import _native
from tenuto.backend import kernels

# Each set on the oldest processor that should run it, or through SIMDe where QEMU has none.
EMULATED = [
    ("portable", "cortex-a53"),
    ("neon", "neoverse-n1"),
    ("i8mm", "max,sve=off"),
    ("portable", "qemu64"),
    ("avx2", "Haswell"),
    ("avxvnni", "simde"),
    ("avx512", "simde"),
    ("avx512vnni", "simde"),
]


def pytest_addoption(parser):
    parser.addoption("--emulated", action="store_true", help="see `make test-emulated`")
    parser.addoption("--sanitized", action="store_true", help="see `make test-sanitized`")


def pytest_sessionstart(session):
    if session.config.option.emulated:
        builds.emulated()


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "test_dispatch.py" and not config.option.emulated) or None


def pytest_generate_tests(metafunc):
    if "accelerator" not in metafunc.fixturenames:
        return
    options = metafunc.config.option
    places = ["ggml", "driver"] if options.sanitized else ["ggml"]
    usable = [(name, place) for name in _native.instruction_sets() for place in places]
    targets = EMULATED if options.emulated else usable
    only_products = hasattr(metafunc.module, "Matrix") and not hasattr(metafunc.module, "Case")
    if only_products:  # which the portable set leaves to ggml
        targets = [(name, at) for name, at in targets if name != "portable" or at == "ggml"]
    metafunc.parametrize("accelerator", targets, indirect=True, ids="-".join)


@pytest.fixture
def accelerator(request, monkeypatch):
    """Entered, for each instruction set."""
    name, place = request.param
    if place != "ggml":
        driver = _driver(name, place)
        driver.take_over(request.module, monkeypatch)
        yield driver
        return
    assert kernels.attach() is None
    with (accelerator := _native.Accelerator(name)):
        yield accelerator
    assert not accelerator.declined


@cache
def _driver(name, place):
    if place == "simde":
        return Driver([builds.emulated()["x86_64"]], f"simde_{name}")
    return Driver([builds.sanitized()] if place == "driver" else qemu(place), name)
