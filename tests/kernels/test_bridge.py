"""What the bridge assumes of ggml, and what happens when it cannot attach."""

import os
import subprocess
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


def test_an_unknown_instruction_set_names_the_known_ones(tiny, monkeypatch):
    monkeypatch.setenv("TENUTO_ISA", "mmx")
    with pytest.raises(tenuto.SettingsError, match="portable"):
        tenuto.load(tiny())
