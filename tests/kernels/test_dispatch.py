"""Which kernel sets a processor gets. Only `make test-emulated` runs this."""

import pytest

from kernels.driver import qemu, usable_sets


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("cortex-a53", ["portable"]),
        ("cortex-a76", ["neon", "portable"]),
        ("max,sve=off", ["i8mm", "neon", "portable"]),
        ("qemu64", ["portable"]),
        ("IvyBridge", ["portable"]),
        ("Haswell,-fma", ["portable"]),
        ("Haswell,-f16c", ["portable"]),
        ("Haswell,-xsave", ["portable"]),  # the system would not keep the wide registers
        ("Haswell", ["avx2", "portable"]),
        ("EPYC-Rome", ["avx2", "portable"]),
    ],
)
def test_a_processor_gets_the_sets_that_it_can_run(cpu, expected):
    assert [name for name in usable_sets(qemu(cpu)) if not name.startswith("simde")] == expected
