"""What the bridge assumes of ggml, and what happens when it cannot attach."""

import os
import subprocess
import sys
from pathlib import Path

import llama_cpp
import pytest

import tenuto
from tenuto import _native
from tenuto.backend import kernels


def test_our_declarations_match_the_installed_headers():
    checks = "".join(
        f'static_assert({expression} == {value}, "{expression}");\n'
        for expression, value in _native.abi_facts().items()
    )
    assert "offsetof(ggml_tensor, extra)" in checks
    headers = Path(llama_cpp.__file__).parents[1] / "include"
    command = [os.environ.get("CXX", "c++"), "-fsyntax-only", f"-I{headers}", "-xc++", "-"]
    source = f'#include <cstddef>\n#include "ggml-cpu.h"\n{checks}'
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


def test_a_missing_symbol_is_an_error_and_not_a_crash():
    with pytest.raises(RuntimeError, match="ggml does not export"):
        _native.attach(lambda name: 0)


def test_without_our_kernels_the_model_runs_on_stock_and_says_so(tiny, monkeypatch):
    monkeypatch.setattr(kernels, "attach", lambda: "their self-test failed")
    seen = []
    with tenuto.load(tiny(), progress=seen.append) as model:
        assert (model.kernels, model.exact) == ("stock", False)
        assert len(model.complete("a", max_tokens=3, ignore_eos=True).result().tokens) == 3
    assert any("self-test failed" in getattr(event, "text", "") for event in seen)


def test_exact_kernels_fail_rather_than_fall_back(tiny, monkeypatch):
    monkeypatch.setattr(kernels, "attach", lambda: "their self-test failed")
    with pytest.raises(
        tenuto.UnsupportedModelError, match=r"self-test failed.*Leave --kernels out"
    ):
        tenuto.load(tiny(), kernels="exact")


@pytest.mark.parametrize("began_on", ["stock", "exact"])
def test_a_saved_generation_keeps_its_kernels_where_it_can(tiny, monkeypatch, tmp_path, began_on):
    with tenuto.load(tiny(), kernels=began_on) as model:
        reply = model.complete("a", max_tokens=200, ignore_eos=True)
        reply.pause()
        reply.save(path := tmp_path / "saved")
        reply.cancel()
    assert tenuto.restore(path).result().exact == (began_on == "exact")
    monkeypatch.setattr(kernels, "attach", lambda: "their self-test failed")
    assert len(tenuto.restore(path).result().tokens) == 200


def test_partners_fall_back_with_the_main_model(tiny):
    with tenuto.load(tiny(), draft=tiny("llama", "Q8_0"), kernels="stock") as model:
        assert [m.planned.placement.kernels for m in model._host.partner_models] == ["stock"]


def test_an_unknown_instruction_set_names_the_known_ones(tiny, monkeypatch):
    monkeypatch.setenv("TENUTO_ISA", "mmx")
    with pytest.raises(tenuto.SettingsError, match="portable"):
        tenuto.load(tiny())


BLAS = """
import ctypes
from tenuto import _native
from tenuto.backend import kernels, library

answers = {3: 3, 9: 1}  # of get_type and supports_op: an accelerator that takes everything
functions = {i: ctypes.CFUNCTYPE(ctypes.c_int)(lambda n=n: n) for i, n in answers.items()}
addresses = [ctypes.cast(functions.get(i), ctypes.c_void_p) for i in range(20)]
device = (ctypes.c_void_p * 20)(*addresses)
library.function("ggml_backend_device_register", None, ctypes.c_void_p)(device)
supports = library.function("ggml_backend_dev_supports_op", ctypes.c_bool, *[ctypes.c_void_p] * 2)
assert kernels.attach() is None
with _native.Accelerator(kernels.instruction_set()):
    print(supports(device, None))
print(supports(device, None))
"""


def test_blas_takes_no_product_of_ours_and_still_those_of_stock_models():
    done = subprocess.run([sys.executable, "-c", BLAS], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "True"], done.stderr
