"""Decodes any ordinary audio file to one channel, and encodes speech as it is made."""

from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from tokenmill.media.clips import RATE
from tokenmill.media.containers import check_seconds, check_whole, damaged, opened, stated_seconds

# OpenAI's clients assume it for raw samples.
SPEECH_RATE = 24000

_KINDS = "WAV, MP3, M4A, FLAC, Ogg or WebM audio"
_CODECS = {
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
    "pcm": ("s16le", "pcm_s16le"),
}
# A WAV file that was streamed states a size beyond this, or none.
_UNKNOWN_SIZE = 0x7F000000


def decode(data: bytes, field: str, most_seconds: float) -> NDArray[np.int16]:
    """At `RATE`."""
    samples, resampler, form = bytearray(), None, None

    def add(frame: av.AudioFrame | None) -> None:
        pieces: list[av.AudioFrame] = resampler.resample(frame) if resampler else []
        for piece in pieces:
            samples.extend(memoryview(piece.planes[0])[: 2 * piece.samples])
        # The stated duration may be wrong.
        check_seconds(len(samples) / 2 / RATE, most_seconds, field)

    with opened(data, field, _KINDS, most_seconds) as container:
        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise damaged(field, "has no audio that can be read")
        for frame in container.decode(audio=0):
            # Files that were joined end to end can change their form.
            if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                add(None)
                resampler = av.AudioResampler("s16", "mono", RATE)
            add(frame)
        add(None)
        check_whole(_stated_seconds(container, data), len(samples) / 2 / RATE, field)
    if not samples:
        raise damaged(field, "has no samples")
    return np.frombuffer(samples, np.int16)


def _stated_seconds(container: InputContainer, data: bytes) -> float:
    stream, size = container.streams.audio[0], int.from_bytes(data[4:8], "little")
    if container.format.name == "wav" and len(data) < size < _UNKNOWN_SIZE and stream.bit_rate:
        return 8 * size / stream.bit_rate
    return stated_seconds(container, stream)


class _Sink:
    """It cannot seek, so each format is written in its form for streams."""

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, data: bytes) -> int:
        self.data += data
        return len(data)


class Encoder:
    def __init__(self, form: str, rate: int) -> None:
        """`rate` is that of the samples that it will be given."""
        kind, codec = _CODECS[form]
        self._sink, self._rate, self._position = _Sink(), rate, 0
        options = {"flush_packets": "1", "fflags": "+bitexact"} | ({"page_duration": "100000"} if kind == "ogg" else {})
        self._container = av.open(self._sink, "w", kind, container_options=options)
        stream = self._container.add_stream(codec, SPEECH_RATE, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        if form in ("mp3", "opus", "aac"):
            stream.bit_rate = 64000

    def add(self, samples: bytes, is_last: bool) -> bytes:
        """Returns what can be sent so far."""
        frame = av.AudioFrame.from_ndarray(np.frombuffer(samples, np.int16)[None], "s16", "mono")
        frame.sample_rate, frame.time_base, frame.pts = self._rate, Fraction(1, self._rate), self._position
        self._position += frame.samples
        self._container.mux(self._stream.encode(frame))
        if is_last:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        data, self._sink.data = self._sink.data, bytearray()
        return bytes(data)
