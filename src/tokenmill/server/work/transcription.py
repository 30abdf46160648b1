"""Transcribes a file: its clips join those of other requests in batches."""

import zlib
from collections.abc import Iterator

import msgspec

from tokenmill.checkpoint import Checkpoint
from tokenmill.media import audio
from tokenmill.media.clips import RATE, clips
from tokenmill.pipelines.messages import AudioClip, Transcription
from tokenmill.protocol.audio import Segment, SegmentDetails, read_transcription, transcript
from tokenmill.server.base import LIGHT_BYTES
from tokenmill.server.work.service import WorkRequest

_FRAMES_PER_SECOND = 100


def _within(clip: range, seconds: float) -> float:
    return round(min(clip.start / RATE + seconds, clip.stop / RATE), 3)


def _segments(clip: range, heard: Transcription, temperature: float) -> Iterator[Segment]:
    clip_text = "".join(text for _, _, text in heard.segments).strip().encode()
    for index, (start, end, text) in enumerate(heard.segments):
        details = None
        if heard.scores:
            details = SegmentDetails(
                tokens=heard.scores.segment_tokens[index],
                seek=clip.start * _FRAMES_PER_SECOND // RATE,
                temperature=temperature,
                avg_logprob=heard.scores.avg_logprob,
                compression_ratio=len(clip_text) / len(zlib.compress(clip_text)),
                no_speech_prob=heard.scores.no_speech_prob,
            )
        if text.strip():
            yield Segment(start=_within(clip, start), end=_within(clip, end), text=text, details=details)


class Transcriber:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.document("generation_config.json")
        names = config.section("lang_to_id").values if config.flag("is_multilingual") else ["en"]
        self._languages = {name.strip("<|>") for name in names}

    async def __call__(self, work: WorkRequest) -> None:
        parsed = await work.read(lambda body: read_transcription(body, self._languages), is_form=True)

        def cut() -> tuple[float, dict[range, AudioClip]]:
            samples = audio.decode(parsed.file, "file", work.settings.max_media_seconds)
            options = parsed.language, parsed.prompt, parsed.temperature, parsed.form == "verbose_json"
            return len(samples) / RATE, {
                span: AudioClip(samples[span.start : span.stop].tobytes(), *options) for span in clips(samples)
            }

        seconds, clips_by_span = await work.compute("preprocess", LIGHT_BYTES + work.size, cut)
        work.hold(work.size + sum(len(clip.samples) for clip in clips_by_span.values()))
        items = list(clips_by_span.values())
        # The first clip settles the language for all.
        transcriptions = msgspec.convert(await work.run(items if parsed.language else items[:1]), list[Transcription])
        for clip in items[len(transcriptions) :]:
            clip.language = transcriptions[0].language
        transcriptions += msgspec.convert(await work.run(items[len(transcriptions) :]), list[Transcription])
        with work.stages.timing("postprocess"):
            segments = [
                segment
                for span, each in zip(clips_by_span, transcriptions, strict=True)
                for segment in _segments(span, each, parsed.temperature)
            ]
            language = transcriptions[0].language if transcriptions else parsed.language
            reply = transcript(parsed.form, segments, language or "", seconds)
        # Health tests send silence, which would flatter the real-time factor.
        work.count(1, audio_seconds=seconds if clips_by_span else 0)
        await work.send(*reply)
