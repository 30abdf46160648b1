"""Speaks a text, and sends each sentence as soon as it is made."""

import time
from functools import partial

from tokenmill.checkpoint import Checkpoint
from tokenmill.errors import InvalidRequestError
from tokenmill.media.audio import AudioEncoder, at_speed
from tokenmill.pipelines.messages import Phonemize, Synthesize
from tokenmill.protocol.audio import SPEECH_TYPES, read_speech
from tokenmill.server.base import LIGHT_BYTES
from tokenmill.server.work.service import WorkRequest

# A voice leaves almost none between sentences.
_PAUSE_SECONDS = 0.2


class Speaker:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        self._name = checkpoint.path.stem
        self._rate = config.section("audio").count("sample_rate")
        speakers = config.section("speaker_id_map")
        self._speakers = {name: speakers.count(name, least=0) for name in speakers.values}

    async def __call__(self, work: WorkRequest) -> None:
        parsed = await work.read(lambda body: read_speech(body, self._name, self._speakers))
        exchange = work.exchange
        exchange.report_ignored(parsed.ignored + work.ignored)
        [sentences] = await work.run([Phonemize(parsed.text)], "preprocess")
        if not sentences:
            raise InvalidRequestError("has nothing that this voice can say", "input")
        encoder = AudioEncoder(parsed.form, self._rate)
        size = 0
        pause = bytes(2 * round(_PAUSE_SECONDS * self._rate))

        def finish(samples: bytes, is_last: bool) -> tuple[int, bytes]:
            samples = at_speed(samples if is_last else samples + pause, self._rate, parsed.speed)
            return len(samples), encoder.add(samples, is_last)

        for number, phonemes in enumerate(sentences, 1):
            [samples] = await work.run([Synthesize(phonemes, parsed.speaker)])
            made, data = await work.compute(
                "postprocess", LIGHT_BYTES, partial(finish, samples, number == len(sentences))
            )
            size += made
            if number == 1:
                waited = time.monotonic() - exchange.record.arrived
                work.service.engine.metrics.first_audio.observe(waited)
                exchange.record.details["first_audio_ms"] = round(1000 * waited, 1)
                exchange.response.headers["Server-Timing"] = work.stages.header()
                await exchange.begin(SPEECH_TYPES[parsed.form])
            await exchange.write(data)
        work.count(1, audio_seconds=size / 2 / self._rate)
