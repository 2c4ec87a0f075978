"""Text to sound, with Piper."""

import json
import re
from pathlib import Path

from tenuto.api.display import Display
from tenuto.core.errors import ModelFileError, SettingsError
from tenuto.core.files import read_text
from tenuto.hardware.cpu import default_threads
from tenuto.store.voices import resolve_voice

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
    """One of Piper's, which is downloaded if need be, or an ONNX file."""
    _require_piper()  # before a download
    with Display() as display:
        return Synthesizer(resolve_voice(name, display), threads or default_threads())
