"""Text to sound, with Piper. A voice is an ONNX file, and beside it that name plus `.json`."""

import json
import re
from pathlib import Path

from tenuto.api.display import Display
from tenuto.core.errors import ModelFileError, ModelNotFoundError, SettingsError
from tenuto.core.events import Report
from tenuto.core.files import expand, home, read_text, writing
from tenuto.hardware.cpu import default_threads
from tenuto.store.references import HubName

_REPO = "rhasspy/piper-voices"
_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)")
# Markdown's marks would be read aloud, and Piper takes what is in double brackets for phonemes.
_UNSPOKEN = re.compile(r"[*#`\[\]]+|[\x00-\x1f]")


def _require_piper() -> None:
    try:
        import piper  # noqa: F401
    except ImportError as error:
        raise SettingsError(
            'Speech needs the extra "voice". In Tenuto\'s folder, run: pip install ".[voice]"'
        ) from error


class Synthesizer:
    def __init__(self, voice: Path, threads: int) -> None:
        _require_piper()
        import onnxruntime
        from piper import PiperConfig, PiperVoice

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Idle workers would spin through the start of the model's turn.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        text = read_text(f"{voice}.json")
        try:
            config = PiperConfig.from_dict(json.loads(text))
            session = onnxruntime.InferenceSession(voice, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise ModelFileError(f"{voice} is not a whole Piper voice. Get it again.") from error
        self._voice = PiperVoice(session, config)
        self.sample_rate = config.sample_rate
        self("Ready.")  # the first call sets much up, and no listener should wait for that

    def __call__(self, text: str) -> bytes:
        """16-bit mono samples."""
        chunks = self._voice.synthesize(_UNSPOKEN.sub(" ", text))
        return b"".join(chunk.audio_int16_bytes for chunk in chunks)


def load_voice(name: str = "en_US-ljspeech-medium", threads: int | None = None) -> Synthesizer:
    """Loads a Piper voice by name, downloading it if need be, or from an ONNX file."""
    _require_piper()  # before a download
    with Display() as display:
        return Synthesizer(resolve_voice(name, display), threads or default_threads())


def resolve_voice(name: str, report: Report) -> Path:
    """The ONNX file of a voice, given as a path or by its name. It is downloaded if need be."""
    if expand(name).is_file():
        return expand(name)
    if not (match := _NAME.fullmatch(name)):
        raise ModelNotFoundError(
            f"{name} is neither a file nor a voice's name, such as en_US-ljspeech-medium. "
            f"The voices are listed at huggingface.co/{_REPO}."
        )
    locale, language, speaker, quality = match.groups()
    folder, files = home() / "voices" / name, [f"{name}.onnx.json", f"{name}.onnx"]
    if not all((folder / file).exists() for file in files):
        from filelock import FileLock

        from tenuto.store.hub import Repository

        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock"))
            with lock, Repository(HubName(_REPO), name, report) as hub:
                remote = f"{language}/{locale}/{speaker}/{quality}"
                hub.download_files(remote, files, folder)
    return folder / files[-1]
