"""The file of `--format`, as people paste and type it."""

import pytest

from tenuto.cli.inputs import read_format
from tenuto.core.errors import SettingsError


def test_a_code_fence_is_ignored(tmp_path):
    (path := tmp_path / "schema.json").write_bytes(b'```json\r\n{"type": "object"}\r\n```\r\n')
    assert read_format(str(path)) == {"type": "object"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: .* ends too soon"),
        ('```\n{"type": "object",\n}\n```', "line [23]: .* a comma comes before"),
        ('{\n// mine\n"type": "object"}', "line 2: .* no comments"),
        ("{'type': 'object'}", "only straight"),
        ('{\n"maximum": Infinity}', "line 2: .* Infinity is no number"),
        ('{"uniqueItems": True}', "true, false and null"),
        ('{\xa0"type": "object"}', "plain spaces"),
    ],
)
def test_a_mistake_has_its_line_and_cause(text, cause, tmp_path):
    (path := tmp_path / "schema.json").write_text(text, "utf-8")
    with pytest.raises(SettingsError, match=cause):
        read_format(str(path))
