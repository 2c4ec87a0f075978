"""A model's file is deleted, replaced, overwritten or cut short: never a wrong answer."""

import os
import shutil
import sys
from dataclasses import replace

import pytest

import tenuto
from support.replies import paused_midway
from support.tiny import write_tiny
from tenuto.backend import probe
from tenuto.engine.saving.file import read_saved, write_saved
from tenuto.formats.header import read_header

REQUEST = {"max_tokens": 10, "ignore_eos": True, "seed": 7, "logprobs": True}
EAGER = {"threshold": 0.005, "plausibility": 0.3}  # random weights are sure of nothing
OPTIONS = {"threads": 1, "parallel": 2}

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="a file in use cannot be changed")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("other") / "other.gguf", seed=1).read_bytes()


@pytest.fixture(autouse=True)
def _one_trial(tiny, monkeypatch):
    """All files here are alike, and each would else take a process."""
    header = read_header(tiny())
    monkeypatch.setattr("tenuto.hosting.trials.probe", lambda _, *how: probe.probe(header, *how))


@pytest.fixture
def paths(tiny, tmp_path):
    return {name: shutil.copyfile(tiny(), tmp_path / f"{name}.gguf") for name in ("small", "large")}


def delete(path, other):
    path.unlink()


def rename_over(path, other):
    path.with_suffix(".new").write_bytes(other)
    path.with_suffix(".new").replace(path)


def overwrite(path, other):
    with path.open("r+b") as file:
        file.write(other)
    os.utime(path, (1, 1))  # however coarse the clock


def truncate(path, other):
    os.truncate(path, 4096)


def overwrite_keeping_the_time(path, other):
    before = path.stat()
    overwrite(path, other)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


HARMS = [delete, rename_over, overwrite, truncate]
UNSTAMPED = [overwrite_keeping_the_time] * (sys.platform == "linux")
REFUSALS = (tenuto.ModelFileError, tenuto.ModelNotFoundError)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("victim", ["small", "large"])
def test_what_is_in_memory_goes_on_and_only_the_same_weights_take_over(
    tiny, paths, other, victim, harm
):
    with tenuto.load(tenuto.Team(paths.values(), **EAGER), **OPTIONS) as model:
        whole = model.chat("Hi", **REQUEST).result()
        running, swapped_out = (paused_midway(model, **REQUEST) for _ in range(2))
        saved = swapped_out.pause("memory")
        harm(paths[victim], other)
        running.resume()
        assert running.result().logprobs == whole.logprobs
    for go_on in (swapped_out.resume, lambda: tenuto.restore(saved, threads=1)):
        with pytest.raises(REFUSALS):
            go_on()
    rename_over(paths[victim], tiny().read_bytes())
    swapped_out.resume()
    assert swapped_out.result().logprobs == whole.logprobs


@pytest.mark.parametrize("harm", [delete, rename_over])
def test_any_drafter_will_do_or_none(paths, other, harm, guesses):
    with tenuto.load(paths["large"], draft=paths["small"], **OPTIONS) as model:
        whole, reply = model.chat("Hi", **REQUEST).result(), paused_midway(model, **REQUEST)
        saved = shutil.copy(reply.pause("memory"), paths["large"].parent)
    harm(paths["small"], other)
    reply.resume()
    with tenuto.load(paths["large"], **OPTIONS) as model:
        assert model.restore(saved).result().logprobs == reply.result().logprobs == whole.logprobs


@pytest.mark.parametrize("harm", HARMS + UNSTAMPED)
def test_a_mapped_file_is_not_read_once_it_has_changed(paths, other, harm):
    with tenuto.load(paths["large"], kernels="stock", **OPTIONS) as model:
        whole, reply = model.chat("Hi", **REQUEST).result(), paused_midway(model, **REQUEST)
        harm(paths["large"], other)
        reply.resume()
        if harm in (delete, rename_over):
            assert reply.result().tokens == whole.tokens and not model._host.is_dead
            return
        with pytest.raises(tenuto.EngineError, match=r"large\.gguf was overwritten"):
            reply.result()
        assert model._host.is_dead


@pytest.mark.parametrize("harm", HARMS + UNSTAMPED)
def test_a_team_that_is_loaded_in_turn_notices(paths, other, harm):
    team = tenuto.Team(paths.values(), **EAGER)
    with tenuto.load(team, memory_limit="11MB", **OPTIONS) as model:
        assert model._host.plan.in_turn
        harm(paths["large"], other)
        with pytest.raises(tenuto.ModelFileError, match="has changed or is gone"):
            model.chat("Hi", **REQUEST).result()


@pytest.mark.parametrize("harm", [overwrite, truncate])
def test_an_answer_is_saved_though_its_file_was_overwritten(tiny, paths, other, tmp_path, harm):
    with tenuto.load(paths["large"], **OPTIONS) as model:
        whole, reply = model.chat("Hi", **REQUEST).result(), paused_midway(model, **REQUEST)
        harm(paths["large"], other)
        reply.save(tmp_path / "saved")
    assert tenuto.restore(tmp_path / "saved", tiny(), threads=1).result().logprobs == whole.logprobs


def test_nothing_is_saved_under_the_name_of_weights_that_did_not_make_it(paths, other, tmp_path):
    with tenuto.load(paths["large"], memory_limit="7.9MB", context=256, **OPTIONS) as model:
        reply = paused_midway(model, **REQUEST)  # a model that is paged is hashed only on demand
        overwrite(paths["large"], other)
        with pytest.raises(tenuto.StorageError, match="overwritten after it was loaded"):
            reply.save(tmp_path / "saved")


def test_what_other_arithmetic_began_is_never_called_exact(tiny, tmp_path):
    with tenuto.load(tiny(), **OPTIONS) as model:
        paused_midway(model, **REQUEST).save(path := tmp_path / "saved")
        assert model.restore(path).result().exact
        saved = read_saved(path)
        write_saved(path, replace(saved.origin, build="stock"), saved.sequence, None)
        model.restore(path).save(path)
        assert not model.restore(path).result().exact
