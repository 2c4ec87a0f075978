"""Other builds of our CMakeLists.txt than the installed one. Each stays in a folder of build/."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Programs and headers, and Debian's packages for them.
_BUILDERS = {"cmake": "cmake", "ninja": "ninja-build"}
_EMULATORS = {
    "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu",
    "qemu-aarch64": "qemu-user",
    "qemu-x86_64": "qemu-user",
    "/usr/include/simde": "libsimde-dev",
}


@cache
def emulated():
    """The driver for each architecture. x86's has the sets that we ship, and those of SIMDe."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise pytest.UsageError("These tests need Linux on x86-64, with AVX2.")
    _require(_BUILDERS | _EMULATORS)
    arm = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CMAKE_EXE_LINKER_FLAGS": "-static",
    }
    return {
        "aarch64": _build("arm", ["driver"], arm),
        "x86_64": _build("x86", ["driver"], {"WITH_SIMDE": "ON"}),
    }


@cache
def sanitized():
    """The driver, with _native beside it."""
    _require(_BUILDERS)
    flags = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    settings = {"CMAKE_BUILD_TYPE": "None", "CMAKE_CXX_FLAGS": flags}
    return _build("sanitized", ["driver", "_native"], settings)


def _require(tools):
    missing = {tools[tool] for tool in tools if not (shutil.which(tool) or Path(tool).exists())}
    if missing:
        raise pytest.UsageError(f"Tools are missing: apt install {' '.join(sorted(missing))}")


def _build(name, targets, settings):
    import nanobind  # which only these tests install

    folder = ROOT / "build" / name
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_PROJECT_tenuto_INCLUDE": ROOT / "cmake/kernel-driver.cmake",
        "Python_EXECUTABLE": sys.executable,
        "Python_INCLUDE_DIR": sysconfig.get_path("include"),
        "nanobind_DIR": nanobind.cmake_dir(),
    } | settings
    definitions = (f"-D{key}={value}" for key, value in settings.items())
    subprocess.run(["cmake", "-GNinja", "-S", ROOT, "-B", folder, *definitions], check=True)
    subprocess.run(["ninja", "-C", folder, f"-j{os.cpu_count()}", *targets], check=True)
    return folder / "driver"
