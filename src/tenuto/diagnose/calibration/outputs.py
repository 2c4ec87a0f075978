"""Writes the results. Paths are checked first, so that a mistake wastes no measurement."""

import tempfile
from itertools import count
from os.path import lexists, realpath
from pathlib import Path

from tenuto.core.errors import SettingsError, StorageError
from tenuto.core.files import StrPath, check_replaceable, expand, writing
from tenuto.diagnose.calibration import plot
from tenuto.diagnose.calibration.findings import Findings
from tenuto.store.references import name_from_file
from tenuto.store.team_file import write_team

_MARK = "of `tenuto calibrate`, which measured:"


def check_outputs(team_file: str | None, picture: str | None) -> None:
    if team_file is None:
        with writing("a team file here (--output names another place)"):
            tempfile.TemporaryFile(dir=Path.cwd()).close()
    else:
        _check("--output", team_file, (".toml",))
        _check_team_file(team_file)
    if picture is not None:
        _check("--plot", picture, plot.SUFFIXES)
        plot.check_plot(picture)


def save_team(findings: Findings, path: str | None) -> str | None:
    """Writes the best team and returns its path. A pair that does not pay needs a given `path`."""
    recommendation = findings.recommendation
    if not (recommendation.best and (recommendation.pays or path)):
        return None
    path = path or _free_name(findings.large, findings.small)
    comment = f'The row "{recommendation.best.condition.name}" {_MARK}'
    _check_team_file(path)
    write_team(path, recommendation.best.condition.team, f"{comment}\n\n{findings.as_text()}")
    return path


def _check_team_file(path: str) -> None:
    check_replaceable(
        path, "a team file that calibrate wrote", lambda start: _MARK.encode() in start
    )


def _check(option: str, path: StrPath, suffixes: tuple[str, ...]) -> None:
    if expand(path).suffix.lower() not in suffixes:
        raise SettingsError(f"{option} must end in {' or '.join(suffixes)}, unlike {path!r:.80}.")
    target = Path(realpath(expand(path)))
    with writing(path):
        if target.exists() and not target.is_file():
            raise StorageError(f"Cannot write {path}: it is not a file. Choose another name.")
        tempfile.TemporaryFile(dir=target.parent).close()


def _free_name(large: str, small: str) -> str:
    """An unused name for a team file in the current folder."""
    stem = "-with-".join(name_from_file(Path(model).name) for model in (large, small))
    names = (f"{stem}-{number}.toml" if number > 1 else f"{stem}.toml" for number in count(1))
    return next(name for name in names if not lexists(name))
