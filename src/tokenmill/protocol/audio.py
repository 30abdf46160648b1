"""OpenAI's transcriptions and speech: their requests, and a transcript in each format."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol.body import Body
from tokenmill.protocol.fields.media import SPEECH, TRANSCRIPTIONS

MAX_SPEECH_LENGTH = 4096
SPEECH_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
# Clients must name a voice, and many can name only these.
_OPENAI_VOICES = [
    "alloy",
    "ash",
    "ballad",
    "cedar",
    "coral",
    "echo",
    "fable",
    "marin",
    "nova",
    "onyx",
    "sage",
    "shimmer",
    "verse",
]


@dataclass(frozen=True)
class TranscriptionRequest:
    file: bytes
    language: str | None
    prompt: str
    temperature: float
    form: str


class SegmentDetails(NamedTuple):
    """All but the tokens are those of the clip, as in Whisper's own output."""

    tokens: list[int]
    seek: int
    """Where the clip starts, in frames of 10 ms."""
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Segment(NamedTuple):
    start: float
    end: float
    text: str
    details: SegmentDetails | None = None
    """Only verbose_json has them."""


@dataclass(frozen=True)
class SpeechRequest:
    text: str
    speaker: int | None
    speed: float
    form: str
    ignored: list[str]


def read_transcription(body: Body, languages: Collection[str]) -> TranscriptionRequest:
    body.screen(TRANSCRIPTIONS)
    # Whisper knows no regions.
    language = body.optional("language", str)
    if language:
        language = language.lower().split("-")[0]
        if language not in languages:
            raise InvalidRequestError(f"should be one of {', '.join(sorted(languages))}", "language")
    return TranscriptionRequest(
        file=body.required("file", bytes),
        language=language,
        prompt=body.optional("prompt", str) or "",
        # Dividing by a tiny one would overflow.
        temperature=round(body.number("temperature", 0, 1) or 0.0, 3),
        form=body.choice("response_format", ("json", "text", "srt", "vtt", "verbose_json")) or "json",
    )


def transcript(form: str, segments: list[Segment], language: str, seconds: float) -> tuple[bytes, str]:
    """The body and its type."""
    text = "".join(segment.text for segment in segments).strip()
    if form in ("json", "verbose_json"):
        reply: dict[str, object] = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
        if form == "verbose_json":
            listed = [_verbose(index, segment) for index, segment in enumerate(segments)]
            reply |= {"task": "transcribe", "language": language, "duration": seconds, "segments": listed}
        return msgspec.json.encode(reply), "application/json"
    if form == "text":
        return f"{text}\n".encode(), "text/plain; charset=utf-8"
    cues = [_cue(segment, number, form) for number, segment in enumerate(segments, 1)]
    if form == "srt":
        return "".join(cues).encode(), "text/plain; charset=utf-8"
    return "".join(["WEBVTT\n\n", *cues]).encode(), "text/vtt; charset=utf-8"


def _verbose(index: int, segment: Segment) -> dict[str, object]:
    details = segment.details._asdict() if segment.details else {}
    return {"id": index, "start": segment.start, "end": segment.end, "text": segment.text, **details}


def _cue(segment: Segment, number: int, form: str) -> str:
    def clock(seconds: float) -> str:
        ms = round(1000 * seconds)
        point = "," if form == "srt" else "."
        return f"{ms // 3600000:02}:{ms // 60000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}"

    # A blank line or an arrow would end the cue.
    text = " ".join(segment.text.split()).replace("-->", "->")
    if form == "vtt":
        text = text.replace("&", "&amp;").replace("<", "&lt;")
    return f"{number}\n" * (form == "srt") + f"{clock(segment.start)} --> {clock(segment.end)}\n{text}\n\n"


def read_speech(body: Body, name: str, speakers: Mapping[str, int]) -> SpeechRequest:
    """`name` is the voice's own."""
    body.screen(SPEECH)
    text = body.required("input", str)
    if not text.strip() or len(text) > MAX_SPEECH_LENGTH:
        raise InvalidRequestError(
            f"should have from 1 to {MAX_SPEECH_LENGTH:,} characters, not {len(text.strip() and text):,}", "input"
        )
    voice: str | None
    if isinstance(body.peek("voice"), dict):
        voice = body.section("voice").required("id", str)
    else:
        voice = body.optional("voice", str)
    if voice not in (None, "default", name, *speakers, *_OPENAI_VOICES):
        known = ", ".join([name, *speakers][:50])
        raise InvalidRequestError(f"should be one of {known}{' and more' * (len(speakers) >= 50)}", "voice")
    return SpeechRequest(
        text=text,
        speaker=speakers.get(voice or ""),
        speed=body.number("speed", 0.25, 4) or 1.0,
        form=body.choice("response_format", tuple(SPEECH_TYPES)) or "mp3",
        ignored=["voice"] * (voice in _OPENAI_VOICES and voice not in speakers),
    )
