"""Runs pytest, with the same arguments, on a _native that has AddressSanitizer and UBSan."""

import os
import subprocess
import sys
from importlib.util import module_from_spec, spec_from_file_location

import builds
import pytest

import tenuto

MODULE = "TENUTO_SANITIZED_MODULE"


def restart_with_runtime():
    """The runtime must be a process's first library, and must find C++'s `throw` at once."""
    (module,) = builds.sanitized().parent.glob("_native.*.so")
    linked = subprocess.check_output(["ldd", module], text=True).split()
    runtime = [path for name in ("/libasan", "/libstdc++") for path in linked if name in path]
    environment = {
        MODULE: str(module),
        "LD_PRELOAD": " ".join(runtime),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little as it ends
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    os.execve(sys.executable, sys.orig_argv, os.environ | environment)


if __name__ == "__main__":
    if MODULE not in os.environ:
        restart_with_runtime()
    spec = spec_from_file_location("tenuto._native", os.environ[MODULE])
    tenuto._native = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(tenuto._native)
    # A finding ends the process, and pytest's usual capture would take the report with it.
    sys.exit(pytest.main(["--sanitized", "--capture=sys", *sys.argv[1:]]))
