import os
import subprocess
import sys
import threading
import wave

import numpy as np
import pytest

from tenuto.core.errors import ModelFileError, ModelNotFoundError, SettingsError
from tenuto.core.events import ignore
from tenuto.voice import output
from tenuto.voice.synthesizer import Synthesizer, load_voice, resolve_voice


@pytest.mark.real
def test_an_answer_becomes_sound(smollm2, kept_home, tmp_path):
    arguments = [smollm2, "Tell me about the sea.", "--seed=1", "--max-tokens=30"]
    said, written = (
        subprocess.run(
            [sys.executable, "-m", "tenuto", *command, *arguments],
            env=os.environ | {"TENUTO_HOME": str(kept_home)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            check=True,
        ).stdout
        for command in (["speak", "--output", tmp_path / "sea.wav"], ["run"])
    )
    assert said.strip() == written.strip()
    with wave.open(str(tmp_path / "sea.wav")) as wav:
        samples = np.frombuffer(wav.readframes(wav.getnframes()), np.int16)
        words_per_second = len(said.split()) * wav.getframerate() / len(samples)
    assert 1.5 < words_per_second < 4.5 and samples.std() > 1000


def test_the_buffer_plays_in_order_then_silence_and_holds_back_its_writer():
    buffer, block, played = output.Buffer(ahead_bytes=4, is_playing=lambda: True), bytearray(4), b""
    writer = threading.Thread(target=buffer.add, args=(b"abcdefghij",))
    writer.start()
    while writer.is_alive() or any(block):
        buffer.fill(block)
        played += block
    assert played.strip(b"\0") == b"abcdefghij" and played.endswith(b"\0\0\0\0")


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    with pytest.raises(ModelNotFoundError, match="such as en_US"):
        resolve_voice("../alice", ignore)
    (tmp_path / "v.onnx").write_text("<html>")
    (tmp_path / "v.onnx.json").write_text("{}")
    with pytest.raises(ModelFileError, match="not a whole Piper voice"):
        Synthesizer(resolve_voice(str(tmp_path / "v.onnx"), ignore), 1)

    monkeypatch.setitem(sys.modules, "sounddevice", None)
    with pytest.raises(SettingsError, match="--output"), output.loudspeaker(22050):
        pass
    monkeypatch.setitem(sys.modules, "piper", None)
    with pytest.raises(SettingsError, match=r"\.\[voice\]"):
        load_voice()
