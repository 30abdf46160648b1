"""Speech from a real Piper voice, transcribed by the real whisper-tiny."""

import contextlib
import difflib
import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openai.types.audio import Transcription, TranscriptionVerbose
from support import media
from support.sdk_replies import check
from support.servers import Server, eventually

SPEECH, TRANSCRIPTIONS = "/v1/audio/speech", "/v1/audio/transcriptions"
SENTENCES = [
    "The weather is very nice this morning.",
    "Please open the window and close the door.",
    "We will meet at the station after lunch.",
]


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    media.from_hub(media.VOICE)
    with Server(media.VOICE, tmp_path_factory.mktemp("voice")) as running:
        yield running


@pytest.fixture(scope="module")
def ear(tmp_path_factory):
    media.from_hub(media.LISTENER)
    flags = "--max-media-seconds", 100, "--max-batch-wait-ms", 500, "--max-num-seqs", 3
    with Server(media.LISTENER, tmp_path_factory.mktemp("ear"), *flags) as running:
        yield running


def say(voice, text, kind="pcm", **options):
    reply = voice.sdk().audio.speech.create(model="tiny", voice="alloy", input=text, response_format=kind, **options)
    return np.frombuffer(reply.content, np.int16) if kind == "pcm" else reply.content


def hear(ear, data, **options):
    return ear.sdk().audio.transcriptions.create(model="tiny", file=("sound", data), **options)


def assert_said(heard, said):
    """The voice is random, and the smallest Whisper misses a word now and then."""
    words = [re.findall(r"\w+", text.lower()) for text in (heard, said)]
    assert difflib.SequenceMatcher(None, *words, autojunk=False).ratio() >= 0.85, heard


def test_speech_is_transcribed_back_and_requests_share_a_batch(voice, ear):
    files = [say(voice, text, kind) for text, kind in zip(SENTENCES, ("mp3", "wav", "opus"), strict=True)]
    batches = ear.metric("tokenmill:batch_size_count")
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda data: hear(ear, data), files))
    assert_said(" ".join(reply.text for reply in replies), " ".join(SENTENCES))
    assert ear.metric("tokenmill:batch_size_count") < batches + 3
    assert 1 <= replies[0].usage.seconds <= 5
    for server in (voice, ear):
        assert server.metric("tokenmill:audio_seconds_total") > 4
        assert server.metric("tokenmill:real_time_factor_count") >= 3


def test_long_audio_is_heard_whole_with_times_in_every_format(voice, ear):
    samples = np.zeros(70 * 24000, np.int16)
    for start, text in zip((0, 28, 62), SENTENCES, strict=True):
        spoken = say(voice, text)
        samples[start * 24000 :][: len(spoken)] = spoken
    data = media.audio_file(samples, 24000, "ipod", "aac", 44100, "stereo")
    reply = hear(ear, data, response_format="verbose_json")
    assert_said(reply.text, " ".join(SENTENCES))
    assert (reply.language, round(reply.duration)) == ("en", 70)
    times = [time for segment in reply.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert 63 < times[-1] <= reply.duration
    srt = hear(ear, data, response_format="srt", language="en")
    assert srt.startswith("1\n00:00:00,000 --> ")
    assert srt.count(" --> ") == len(reply.segments)


def test_replies_fit_the_sdks_types_and_speech_scores_better_than_noise(voice, ear):
    said = voice.sdk().audio.speech.create(model="tiny", voice="default", input=SENTENCES[0], instructions="Whisper.")
    assert said.response.headers["X-Tokenmill-Ignored-Fields"] == "instructions"
    noise = media.audio_file(np.random.default_rng(0).normal(0, 999, 32000), 16000)

    def transcribed(file, **fields):
        return ear.request(TRANSCRIPTIONS, *media.form(file=file, language="en", **fields)).json

    check(Transcription, transcribed(said.content))
    speech, other = (
        check(TranscriptionVerbose, transcribed(file, response_format="verbose_json")).segments[0]
        for file in (said.content, noise)
    )
    assert -1 < speech.avg_logprob < 0
    assert speech.no_speech_prob < 0.2 < other.no_speech_prob
    assert (speech.seek, len(speech.tokens) > 2, 0.3 < speech.compression_ratio < 2.4) == (0, True, True)


def test_text_vtt_a_prompt_and_silence(voice, ear):
    data = say(voice, " ".join(SENTENCES[:2]), "flac")
    assert_said(hear(ear, data, response_format="text", prompt="A chat about the house."), " ".join(SENTENCES[:2]))
    assert hear(ear, data, response_format="vtt", language="en-GB", temperature=0.1).startswith("WEBVTT\n\n00:00:0")
    assert hear(ear, media.audio_file(np.zeros(16000), 16000)).text == ""


def test_the_first_sentence_is_sent_before_the_rest_is_made_and_a_hang_up_ends_the_work(voice):
    batches = voice.metric("tokenmill:batch_size_count")
    connection = voice.open(SPEECH, {"input": "This is one of many sentences. " * 120, "response_format": "pcm"})
    reply = connection.getresponse()
    assert len(reply.read(24000)) == 24000
    connection.close()
    line = voice.log_line(reply.headers["X-Request-Id"])
    assert (line["error"], line["first_audio_ms"] > 0) == ("client_left", True)
    eventually(lambda: voice.load() == (0, 0))
    assert voice.metric("tokenmill:batch_size_count") < batches + 60


def test_speed_changes_the_length_and_an_endless_sentence_is_spoken_in_pieces(voice):
    assert len(say(voice, SENTENCES[0], speed=0.5)) > 2.3 * len(say(voice, SENTENCES[0], speed=1.5))
    batches = voice.metric("tokenmill:batch_size_count")
    say(voice, "and then some more " * 25, speed=4)
    assert voice.metric("tokenmill:batch_size_count") == batches + 3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": " "}, "input"),
        ({"input": "a" * 4097}, "input"),
        ({"voice": "nobody"}, "voice"),
        ({"speed": 9}, "speed"),
        ({"response_format": "midi"}, "response_format"),
        ({"stream_format": "sse"}, "stream_format"),
    ],
)
def test_bad_speech_names_its_field(fields, param, voice):
    reply = voice.request(SPEECH, {"input": "a"} | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"file": b"RIFF no audio"}, "file: is damaged"),
        ({"file": media.audio_file(np.zeros(808_000), 8000, "flac", "flac")}, "--max-media-seconds"),
        ({"language": "xx"}, "language: should be one of af,"),
        ({"temperature": "warm"}, "temperature: should be a number"),
        ({"stream": "true"}, "stream: is not supported"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities: is not supported"),
        ({"prompt": "<|endoftext|>"}, "prompt: must not spell"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_transcription_is_a_400(fields, words, ear):
    loud = media.audio_file(np.random.default_rng(0).normal(0, 999, 8000), 8000)
    reply = ear.request(TRANSCRIPTIONS, *media.form(**{"file": loud} | fields))
    assert reply.status == 400
    assert words in reply.json["error"]["message"]


def test_json_is_not_a_form(ear):
    assert "multipart/form-data" in ear.request(TRANSCRIPTIONS, {"file": "x"}).json["error"]["message"]


def test_a_gateway_passes_forms_and_audio_on_under_its_own_names(voice, ear, gateway):
    servers = {"voice": voice, "ear": ear}
    deployments = {name: {"endpoints": [each.url]} for name, each in servers.items()}
    front = gateway(deployments=deployments, services={name: {"deployments": name} for name in servers})
    front.lock()
    said = front.sdk().audio.speech.create(model="voice", voice="alloy", input=" ".join(SENTENCES))
    assert said.response.headers["Content-Type"] == "audio/mpeg"
    heard = front.sdk().audio.transcriptions.create(model="ear", file=("a.mp3", said.content), response_format="text")
    assert_said(heard, " ".join(SENTENCES))
    assert [(each["model"], each["outcome"]) for each in front.usage(2)] == [("voice", "ok"), ("ear", "ok")]
    assert front.request(SPEECH, {"model": "voice", "input": ""}).json["error"]["param"] == "input"


def test_bench_measures_real_time_factors_and_the_first_audio(voice, ear, lab):
    for server, preset in ((voice, "speech"), (ear, "transcription")):
        printed = lab.run("bench", server.url, "--workload", preset, "--requests", 2, "--json", "run.json")
        result = json.loads((lab.folder / "run.json").read_text())
        assert result["succeeded"] == 2
        assert 3 < result["e2e_ms"]["mean"] / 1000 / result["units"]["real_time_factor"]["mean"] < 40
        assert ("First audio" in printed) == (preset == "speech") == bool(result["ttft_ms"])


def test_audio_that_breaks_off_never_ends_cleanly_even_through_a_gateway(voice, gateway):
    with contextlib.closing(gateway(voice).open(SPEECH, {"input": "One of many sentences. " * 170})) as connection:
        reply = connection.getresponse()
        assert reply.read(1000)
        voice.engine.kill()
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            reply.read()
    eventually(lambda: voice.request("/health").status == 200)


def test_a_tiny_temperature_is_taken_as_zero(voice, ear):
    reply = ear.request(TRANSCRIPTIONS, *media.form(file=say(voice, SENTENCES[0], "wav"), temperature="1e-40"))
    assert "weather" in reply.json["text"]
