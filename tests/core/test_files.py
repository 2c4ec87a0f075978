import errno
import os

import pytest

from tenuto.core import files
from tenuto.core.errors import StorageError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_as_editors_save_it(home, encoding):
    (home.parent / "a.txt").write_bytes("é\r\nb\rc\n".encode(encoding))
    assert files.read_text("~/a.txt") == "é\nb\nc\n"


@pytest.mark.parametrize("data", ["é".encode("latin-1"), b"GGUF\3\0\0\0"])
def test_what_is_not_text_is_refused(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(StorageError, match="Save it as UTF-8"):
        files.read_text(tmp_path / "a.txt")


def test_a_full_disk_leaves_the_old_file(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    with pytest.raises(StorageError, match="disk is full"), files.atomic_write(path) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_only_old_drafts_of_ours_are_swept(tmp_path):
    kept = {"live.0123abcd.tenuto.tmp", "theirs.tmp", "story.tenuto.tmp"}
    for name in (*kept, "dead.0123abcd.tenuto.tmp"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, None if "live" in name else (0, 0))
    with files.atomic_write(tmp_path / "a"):
        pass
    assert {path.name for path in tmp_path.iterdir()} == {"a", *kept}


def test_writing_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with files.atomic_write(link) as file:
        file.write(b"new")
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)
    assert link.is_symlink()


@pytest.mark.parametrize("name", [".", "absent/a"])
def test_a_place_that_cannot_be_written_is_refused(tmp_path, name):
    with pytest.raises(StorageError, match="Cannot write"), files.atomic_write(tmp_path / name):
        pass


def test_the_home_is_the_users_unless_one_is_chosen(home, monkeypatch):
    assert files.home() == home
    monkeypatch.setenv("TENUTO_HOME", "")
    assert files.home() != home
    assert files.home().name == "tenuto"
