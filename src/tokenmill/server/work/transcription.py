"""Transcribes a file: its clips join those of other requests in batches."""

import msgspec

from tokenmill.checkpoint import Checkpoint
from tokenmill.media import audio
from tokenmill.media.clips import RATE, clips
from tokenmill.pipelines.messages import Clip, Heard
from tokenmill.protocol.audio import Segment, read_transcription, transcript
from tokenmill.server.base import LIGHT_BYTES
from tokenmill.server.work.service import Work


def _within(clip: range, seconds: float) -> float:
    return round(min(clip.start / RATE + seconds, clip.stop / RATE), 3)


class Transcriber:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.document("generation_config.json")
        names = config.section("lang_to_id").values if config.flag("is_multilingual") else ["en"]
        self._languages = {name.strip("<|>") for name in names}

    async def __call__(self, work: Work) -> None:
        asked = await work.read(lambda body: read_transcription(body, self._languages), is_form=True)

        def cut() -> tuple[float, dict[range, Clip]]:
            samples = audio.decode(asked.file, "file", work.settings.max_media_seconds)
            manner = asked.language, asked.prompt, asked.temperature
            return len(samples) / RATE, {
                at: Clip(samples[at.start : at.stop].tobytes(), *manner) for at in clips(samples)
            }

        seconds, found = await work.compute("preprocess", LIGHT_BYTES + work.size, cut)
        work.hold(work.size + sum(len(clip.samples) for clip in found.values()))
        items = list(found.values())
        # The first clip settles the language for all.
        heard = msgspec.convert(await work.run(items if asked.language else items[:1]), list[Heard])
        for clip in items[len(heard) :]:
            clip.language = heard[0].language
        heard += msgspec.convert(await work.run(items[len(heard) :]), list[Heard])
        with work.stages.timing("postprocess"):
            segments = [
                Segment(_within(at, start), _within(at, end), text)
                for at, each in zip(found, heard, strict=True)
                for start, end, text in each.segments
                if text.strip()
            ]
            reply = transcript(asked.form, segments, heard[0].language if heard else asked.language or "", seconds)
        # Health tests send silence, which would flatter the real-time factor.
        work.count(1, audio_seconds=seconds if found else 0)
        await work.send(*reply)
