"""`tenuto plan` and `tenuto doctor`, as a user calls them."""

import json

import pytest

from support.checkpoints import write_bert
from support.machines import example, write_shape
from tenuto.cli import main
from tenuto.core.events import ignore
from tenuto.hardware.activity import Activity
from tenuto.store.convert import convert


@pytest.fixture
def tenuto(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert ending.value.code == status, output.err
        return output.err if status else output.out

    return run


def test_a_plan_for_a_described_machine(tenuto, tmp_path, home):
    model = write_shape("llama-2-13b", tmp_path / "13b.gguf")
    arguments = ["plan", model, "--machine", example("laptop-16gb"), "--context", 1024]
    facts = json.loads(tenuto(*arguments, "--parallel", 2, "--json"))
    assert facts["fits"] and facts["cells"] == 2048 and "2 conversations" in facts["memory_assumes"]
    assert facts["memory_bytes"] == sum(facts["memory"]["RAM"].values())
    assert facts["memory_bytes"] - facts["empty_memory_bytes"] == pytest.approx(
        1.2 * 2048 * 819200, rel=0.005
    )  # a fifth more is for copies of idle conversations
    assert facts["parallel_tokens_per_second"] > facts["tokens_per_second"] > 3
    text = " ".join(tenuto(*arguments).split())
    assert "Fits yes, with a full context of 1,024 tokens" in text and facts["advice"][0] in text
    assert not home.exists()  # nothing was measured


def test_an_embedding_model_has_no_speed_of_generation(tenuto, tmp_path):
    write_bert(tmp_path / "bert")
    convert(tmp_path / "bert", tmp_path / "bert.gguf", "F16", ignore)
    arguments = ["plan", tmp_path / "bert.gguf", "--machine", example("laptop-16gb")]
    facts = json.loads(tenuto(*arguments, "--json"))
    assert facts["tokens_per_second"] is None and facts["prompt_tokens_per_second"] > 0
    assert "Generation" not in tenuto(*arguments)


def test_this_machine_can_be_described_and_planned_for(tenuto, tiny, tmp_path):
    (tmp_path / "here.toml").write_text(tenuto("plan", "--describe"))
    facts = json.loads(tenuto("plan", tiny(), "--machine", tmp_path / "here.toml", "--json"))
    assert facts["fits"] and facts["tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a model"),
        (["./none.gguf"], "There is no file"),
        (["x", "--parallel", 0], "parallel must be"),
        (["x", "--machine", "none.toml"], "Cannot read none.toml"),
    ],
)
def test_mistakes(tenuto, arguments, message):
    assert message in tenuto("plan", *arguments, status=1)


def test_the_doctor_gives_evidence_and_a_fix(tenuto, monkeypatch):
    """On a quiet machine with no quota, where no other finding can be the costliest."""
    monkeypatch.setattr("tenuto.diagnose.doctor.examination.glance", Activity)
    monkeypatch.setattr("tenuto.hardware.cpu.read_quota", lambda *_: None)
    text = tenuto("doctor", "--kernels", "stock")
    assert "kernels are not in use (about 2.0 times as slow)" in text
    assert "   --kernels is stock.\n   Fix: Leave --kernels out." in text
    findings = json.loads(tenuto("doctor", "--threads", 512, "--json"))["findings"]
    assert findings[0]["cause"] == "threads" and "512 threads share" in findings[0]["evidence"]
