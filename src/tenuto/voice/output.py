"""Where sound goes. Each is a context manager that gives an `Output`."""

import threading
import wave
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tenuto.core.errors import SettingsError
from tenuto.core.files import StrPath, atomic_write, check_replaceable

AHEAD_SECONDS = 20  # of sound in the buffer, beyond which nothing more is prepared


@dataclass(frozen=True)
class Output:
    """Call it with 16-bit samples."""

    add: Callable[[bytes], None]
    stop: Callable[[], int] = lambda: 0  # drops what has not been played, and counts its bytes
    wait: Callable[[], None] = lambda: None  # until all has been played

    def __call__(self, samples: bytes) -> None:
        self.add(samples)


@contextmanager
def wav_file(path: StrPath, sample_rate: int) -> Iterator[Output]:
    check_replaceable(path, "a WAV file", lambda start: start[:4] + start[8:12] == b"RIFFWAVE")
    with atomic_write(path) as file, wave.open(file, "wb") as wav:
        wav.setnchannels(1)
        wav.setsampwidth(2)
        wav.setframerate(sample_rate)
        yield Output(wav.writeframes)


@contextmanager
def loudspeaker(sample_rate: int) -> Iterator[Output]:
    """The block ends when all has been played. An exception stops the sound at once."""
    buffer = Buffer(2 * sample_rate * AHEAD_SECONDS, is_playing=lambda: stream.active)
    try:
        import sounddevice

        stream = sounddevice.RawOutputStream(
            sample_rate, channels=1, dtype="int16", latency="high", callback=buffer.fill
        )
    except Exception as error:  # without PortAudio there is no module to name its errors
        raise SettingsError(
            f"Cannot play sound: {error}. Check that PortAudio (libportaudio2) is installed and "
            "there is an output device, or write a file with --output FILE.wav."
        ) from error
    try:
        stream.start()
        output = Output(buffer.add, buffer.clear, lambda: buffer.wait_until(0))
        yield output
        output.wait()
        stream.stop()
    finally:
        stream.close()


class Buffer:
    """Samples on their way to the sound card's thread, which gets silence when there are none."""

    def __init__(self, ahead_bytes: int, is_playing: Callable[[], bool]) -> None:
        self._ahead_bytes, self._is_playing = ahead_bytes, is_playing
        self._samples = bytearray()
        self._changed = threading.Condition()

    def add(self, samples: bytes) -> None:
        with self._changed:
            self._samples += samples
        self.wait_until(self._ahead_bytes)

    def wait_until(self, size_bytes: int) -> None:
        with self._changed:
            while len(self._samples) > size_bytes:
                if not self._changed.wait(1) and not self._is_playing():
                    raise SettingsError("The sound device stopped. Check it, or use --output.")

    def clear(self) -> int:
        with self._changed:
            size_bytes = len(self._samples)
            self._samples.clear()
            self._changed.notify_all()
        return size_bytes

    def fill(self, block: Any, *_: object) -> None:
        with self._changed:
            block[:] = bytes(self._samples[: len(block)]).ljust(len(block), b"\0")
            del self._samples[: len(block)]
            self._changed.notify()
