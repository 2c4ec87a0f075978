"""No command writes over a file that it did not make."""

import pytest

from tenuto.core.errors import StorageError
from tenuto.core.team import Team
from tenuto.diagnose.calibration.outputs import check_outputs
from tenuto.store.team_file import read_team, write_team
from tenuto.voice.output import wav_file


def write_sound(path):
    with wav_file(path, 8000) as play:
        play(b"\0\0")


@pytest.mark.parametrize(
    ("name", "content", "write"),
    [
        ("notes.txt", b"My notes", write_sound),
        ("notes.wav", b"My notes", write_sound),
        ("pyproject.toml", b"[project]", lambda path: write_team(path, Team(["a", "b"]))),
        ("pyproject.toml", b"[project]", lambda path: check_outputs(str(path), None)),
        ("mine.toml", b'model = "a"', lambda path: check_outputs(str(path), None)),
        ("photo.png", b"\x89PNG", lambda path: check_outputs(f"{path}.toml", str(path))),
    ],
)
def test_another_kind_of_file_is_refused(name, content, write, tmp_path):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(StorageError, match="Choose another name"):
        write(path)
    assert path.read_bytes() == content


def test_an_empty_file_or_one_of_the_same_kind_is_replaced(tmp_path):
    sound, team = tmp_path / "a.wav", tmp_path / "a.toml"
    for path in (sound, team):
        path.touch()
    for model in ("b", "c"):
        write_sound(sound)
        write_team(team, Team(["a", model]))
    assert (sound.stat().st_size, read_team(team).model) == (46, "c")
