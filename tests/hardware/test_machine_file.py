import pytest

from support.machines import GB, example, laptop, workstation
from tenuto.core.errors import SettingsError, StorageError
from tenuto.hardware.machine import TUNED
from tenuto.hardware.machine_file import describe_machine, read_machine

LEAST = 'cores = 6\nmemory = "32 GB"\nbandwidth = "40 GB/s"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "machine.toml").write_bytes(text.encode(encoding))
        return read_machine(tmp_path / "machine.toml")

    return read


def test_the_workstation():
    machine = workstation()
    assert [(node.cores, node.available_bytes) for node in machine.nodes] == [(14, 132.5 * GB)] * 2
    assert machine.rates.bandwidth == 50 * GB
    assert machine.rates.arithmetic["Q8_0"] == TUNED["Q8_0"] * 30e9
    assert machine.device_bandwidths == {machine.devices[0].name: 290 * GB}


def test_what_is_described_reads_back(read):
    again = read(describe_machine(workstation()))
    assert describe_machine(again) == describe_machine(workstation())
    assert (again.nodes, again.devices[0].free_bytes) == (workstation().nodes, 12 * GB)
    assert again.rates.arithmetic == pytest.approx(workstation().rates.arithmetic)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(read, encoding):
    text = example("laptop-16gb").read_text().replace("\n", "\r\n")
    text = text.replace("disk_bandwidth", "Disk-Bandwidth").replace("avx2", "AVX2")
    assert read(text.replace("25 GB/s", "25gb/S"), encoding) == laptop()


def test_three_keys_are_enough(read):
    machine = read(LEAST + 'nodes = 4\nquota = 2.5\n[gpu]\nmemory = "8GB"')
    assert (machine.cores, machine.threads, len(machine.nodes)) == (6, 2, 4)
    assert machine.devices[0].free_bytes == 8 * GB
    assert "Q4_0" in read(LEAST + 'vector = "neon"').rates.arithmetic
    assert "Q4_0" not in read(LEAST + 'vector = "none"').rates.arithmetic


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs cores = 8"),
        ("cores: 4", "is not TOML"),
        (LEAST + "version = 2\nfuture = 1", "version 2 needs a newer Tenuto"),
        (LEAST + "bandwith = 1", "no key 'bandwith'. Did you mean bandwidth"),
        (LEAST + "colour = 1", "no key 'colour'"),
        (LEAST + "CORES = 1", "cores is given twice"),
        (LEAST.replace('"32 GB"', "32"), "memory must be a size with its unit"),
        (LEAST.replace("6", "true"), "cores must be a whole number"),
        (LEAST + "nodes = 7", "nodes must be a whole number from 1 to 6"),
        (LEAST + 'available = "33 GB"', "at most the memory"),
        (LEAST + "quota = nan", "quota must be a number"),
        (LEAST + "gpu = 12", "a gpu must be a table"),
        (LEAST + '[[gpu]]\nname = "x"', "a gpu needs memory"),
        (LEAST + "[arithmetic]\nq4_0 = 0", "Q4_0 must be a number"),
    ],
)
def test_a_mistake_is_named_with_its_file(read, text, message):
    with pytest.raises(SettingsError, match=rf"machine\.toml.*{message}"):
        read(text)


def test_a_missing_file(tmp_path):
    with pytest.raises(StorageError, match="Check the path"):
        read_machine(tmp_path / "none.toml")
