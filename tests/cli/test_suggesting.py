import io
import sys
from dataclasses import replace

import pytest

from support.machines import GB, laptop, workstation
from support.servers import FileServer, Registry
from tenuto.cli import main
from tenuto.diagnose.suggestions import suggestions
from tenuto.hardware.memory import Memory
from tenuto.store import Store


def with_free(machine, free_bytes):
    return replace(machine, memory=Memory(free_bytes, used_bytes=0))


def test_they_follow_the_memory_and_the_speed():
    small, usual, large = map(suggestions, [with_free(laptop(), 2 * GB), laptop(), workstation()])
    assert {found[0].name for found in (small, usual, large)} == {"smollm2:360m"}
    assert small[-1].size_bytes < 1.5 * GB < usual[-1].size_bytes < 16 * GB < large[-1].size_bytes
    assert all(one.tokens_per_second >= 4 for one in usual) and len(large) == 4
    assert usual[0].size_bytes == pytest.approx(269e6, rel=0.01)  # as the real one's weights are


@pytest.mark.parametrize("words", [["run"], ["run", "absent:7b", "Hi"], ["pull", "absent"]])
def test_no_model_or_an_unknown_one_leads_to_some(words, tiny, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    Store().pull(tiny(), name="mine")
    with FileServer() as storage, Registry(storage) as registry, pytest.raises(SystemExit) as ended:
        monkeypatch.setenv("TENUTO_REGISTRY", registry.url)
        main(words)
    said = capsys.readouterr().err
    assert ended.value.code and "Already here: mine" in said and "  tenuto run smollm2:360m" in said


def test_a_missing_file_needs_no_other_model(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    with pytest.raises(SystemExit):
        main(["run", "./absent.gguf", "Hi"])
    assert "smollm2" not in capsys.readouterr().err
