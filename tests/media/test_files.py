"""Ordinary and damaged images, audio, video and forms."""

import contextlib
import io
import struct
import wave
import zlib
from concurrent.futures import CancelledError

import av
import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import media

from tokenmill.errors import InvalidRequestError
from tokenmill.json_config import Config
from tokenmill.media import audio, images, sources, video
from tokenmill.media.clips import RATE, clips
from tokenmill.models.vision.smolvlm import SmolVlmProcessor
from tokenmill.protocol import form
from tokenmill.protocol.audio import SPEECH_TYPES, Segment, transcript

RED, WHITE = (200, 0, 0), (255, 255, 255)
TONE = 8000 * np.sin(np.arange(3 * RATE) * 2 * np.pi * 440 / RATE)
SOUNDS = {
    "wav": {},
    "wav, 8 kHz": {"to_rate": 8000},
    "wav, floats in stereo": {"codec": "pcm_f32le", "to_rate": 96000, "layout": "stereo"},
    "mp3": {"kind": "mp3", "codec": "mp3", "to_rate": 44100, "layout": "stereo"},
    "m4a": {"kind": "ipod", "codec": "aac", "to_rate": 48000},
    "aiff": {"kind": "aiff", "codec": "pcm_s16be"},
    "flac": {"kind": "flac", "codec": "flac"},
    "webm": {"kind": "webm", "codec": "libopus", "to_rate": 48000},
}


def seen(data, most=10**6):
    return images.decode(data, "image", most)


def pitch(samples, rate=RATE):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def greys(count):
    return [Image.new("RGB", (32, 16), (level * 4,) * 3) for level in range(count)]


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "options", "expected"),
    [
        ("RGB", RED, "JPEG", {"progressive": True}, RED),
        ("RGB", RED, "WEBP", {}, RED),
        ("RGB", RED, "GIF", {}, RED),
        ("CMYK", (55, 255, 255, 0), "JPEG", {}, RED),
        ("RGBA", (*RED, 0), "PNG", {}, WHITE),
        ("RGBA", (0, 0, 0, 128), "WEBP", {}, (127, 127, 127)),
        ("LA", (0, 0), "PNG", {}, WHITE),
        ("P", 0, "PNG", {"transparency": 0}, WHITE),
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", {}, (90, 90, 90)),
        ("1", 1, "PNG", {}, WHITE),
    ],
)
def test_an_image_is_what_a_person_would_see(mode, colour, kind, options, expected):
    image = seen(media.image_file(Image.new(mode, (9, 7), colour), kind, **options))
    assert (image.mode, image.size) == ("RGB", (9, 7))
    np.testing.assert_allclose(image.getpixel((4, 3)), expected, atol=4)


def test_a_photo_is_turned_upright():
    (photo := Image.new("RGB", (32, 16), WHITE)).paste(RED, (0, 0, 16, 16))
    (exif := Image.Exif())[0x0112] = 6
    image = seen(media.image_file(photo, "JPEG", exif=exif))
    assert image.size == (16, 32)
    np.testing.assert_allclose([image.getpixel((8, 4)), image.getpixel((8, 28))], [RED, WHITE], atol=6)


def test_the_size_is_refused_from_the_header_alone():
    data = media.image_file(media.noise(0))
    header = b"IHDR" + struct.pack(">II", 90_000, 90_000) + data[24:29]
    with pytest.raises(InvalidRequestError, match=r"90,000 x 90,000 pixels.*--max-image-pixels"):
        seen(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_a_damaged_or_rare_image_is_refused(kind):
    data = media.image_file(media.noise(0), kind)
    for bad in (b"", data if kind == "TIFF" else data[: len(data) // 2]):
        with pytest.raises(InvalidRequestError, match="image: is damaged, or is not a PNG"):
            seen(bad)


@settings(max_examples=40)
@given(st.integers(1, 400), st.integers(1, 400), st.sampled_from([32, 70, 96]), st.booleans())
def test_tiles_are_those_of_transformers(width, height, longest, splits):
    image = media.noise(0, width, height)
    config = Config({"vision_config": {"image_size": 32}}, "")
    ours = SmolVlmProcessor.read(config, Config({"size": {"longest_edge": longest}}, ""))
    layout = ours.layout(width, height, is_coarse=not splits)
    theirs = transformers.Idefics3ImageProcessorPil(size={"longest_edge": longest}, max_image_size={"longest_edge": 32})
    plain = {"do_rescale": False, "do_normalize": False, "do_image_splitting": splits}
    expected = theirs([[image]], **plain).pixel_values[0].transpose(0, 2, 3, 1).astype(np.uint8)
    assert b"".join(images.tiles(image, layout.sizes, layout.tile_size, ours.pixels.resample)) == expected.tobytes()


@pytest.mark.parametrize("name", SOUNDS)
def test_any_ordinary_audio_becomes_one_channel_at_one_rate_and_half_a_file_is_refused(name):
    samples = audio.decode(data := media.audio_file(TONE, RATE, **SOUNDS[name]), "file", 4)
    assert len(samples) == pytest.approx(len(TONE), abs=RATE / 10)
    assert pitch(samples) == pytest.approx(440, abs=2)
    with pytest.raises(InvalidRequestError, match="--max-media-seconds"):
        audio.decode(data, "file", 2)
    with pytest.raises(InvalidRequestError, match=r"file: is (cut short|damaged)"):
        audio.decode(data[: len(data) // 2], "file", 4)


def test_an_mp3_may_be_joined_or_padded_but_an_ogg_may_not_lack_its_middle():
    mp3 = media.audio_file(TONE, RATE, "mp3", "mp3", 44100)
    for data, seconds in ((mp3 + mp3, 6), (mp3 + bytes(4), 3), (mp3 + b"LYRICSBEGIN" + b"la " * 99 + b"LYRICS200", 3)):
        assert len(audio.decode(data, "file", 9)) / RATE == pytest.approx(seconds, abs=0.2)
    ogg = media.audio_file(np.tile(TONE, 3), RATE, "ogg", "libopus", 48000)
    assert len(audio.decode(ogg, "file", 10)) / RATE == pytest.approx(9, abs=0.1)
    with pytest.raises(InvalidRequestError, match="is cut short"):
        audio.decode(ogg[: len(ogg) // 3] + ogg[-len(ogg) // 3 :], "file", 10)


@pytest.mark.parametrize("kind", ["webm", "matroska"])
def test_a_capture_that_starts_late_is_whole(kind):
    data = media.audio_file(TONE, RATE, kind, "libopus", 48000, output_ts_offset="10")
    assert len(audio.decode(data, "file", 20)) / RATE == pytest.approx(3, abs=0.1)


def test_an_ogg_stream_that_was_joined_midway_is_whole():
    pages = media.audio_file(np.tile(TONE, 3), RATE, "ogg", "libopus", 48000).split(b"OggS")
    assert len(audio.decode(b"OggS".join(pages[:3] + pages[-5:]), "file", 20)) > 3 * RATE


@pytest.mark.parametrize("count", [6, 10])
def test_sound_on_any_one_of_many_channels_is_heard(count):
    (channels := np.zeros((len(TONE), count), np.int16))[:, 3] = TONE
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((count, 2, RATE, 0, "NONE", ""))
        out.writeframes(channels.tobytes())
    assert pitch(audio.decode(file.getvalue(), "file", 9)) == pytest.approx(440, abs=2)


@pytest.mark.parametrize("speed", [0.25, 0.8, 2, 4])
def test_speed_changes_the_length_in_proportion_and_keeps_the_pitch(speed):
    samples = np.frombuffer(audio.at_speed(TONE.astype(np.int16).tobytes(), RATE, speed), np.int16)
    assert (len(TONE) / len(samples), pitch(samples)) == (pytest.approx(speed, rel=0.04), pytest.approx(440, abs=3))


@pytest.mark.parametrize("kind", SPEECH_TYPES)
def test_speech_is_encoded_as_it_comes_in_each_format(kind):
    encoder, second = audio.AudioEncoder(kind, RATE), TONE[:RATE].astype(np.int16).tobytes()
    pieces = [encoder.add(second, is_last) for is_last in (False, False, True)]
    assert min(map(len, pieces)) > len(max(pieces, key=len)) / 3
    data, is_raw = b"".join(pieces), kind == "pcm"
    samples, rate = (np.frombuffer(data, np.int16), 24000) if is_raw else (audio.decode(data, "file", 9), RATE)
    assert (len(samples) / rate, pitch(samples, rate)) == (pytest.approx(3, abs=0.15), pytest.approx(440, abs=2))


def test_a_playlist_cannot_make_the_server_read_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.wav").write_bytes(media.audio_file(TONE, RATE))
    for text in ("ffconcat version 1.0\nfile own.wav\n", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nown.wav\n"):
        with pytest.raises(InvalidRequestError, match="is damaged, or is not WAV"):
            audio.decode(text.encode(), "file", 9)


def test_a_file_of_the_other_kind_says_what_it_lacks():
    with pytest.raises(InvalidRequestError, match="has no audio"):
        audio.decode(media.video_file(greys(3)), "file", 9)
    with pytest.raises(InvalidRequestError, match="has no video"):
        list(video.sample(media.audio_file(TONE, RATE), "video", 4, 9, 999))


def test_long_audio_is_cut_in_its_pauses_and_silence_is_left_out():
    samples = np.tile(TONE, 40).astype(np.int16)
    samples[25 * RATE : round(25.3 * RATE)] = samples[52 * RATE : 90 * RATE] = 0
    found = clips(samples)
    assert [round(at / RATE) for clip in found for at in (clip.start, clip.stop)][:5] == [0, 25, 25, 55, 85]
    assert max(map(len, found)) <= 30 * RATE
    assert sum(np.count_nonzero(samples[clip]) for clip in found) == np.count_nonzero(samples)


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "h264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")])
def test_frames_are_taken_evenly_from_a_video_within_its_limits(kind, codec):
    data = media.video_file(greys(60), kind, codec, g="20", b="1M")
    levels = [frame.getpixel((9, 9))[0] / 4 for frame in video.sample(data, "video", 4, 7, 512)]
    np.testing.assert_allclose(levels, [7, 22, 37, 52], atol=1.1)
    assert len(list(video.sample(media.video_file(greys(2), kind, codec), "video", 4, 7, 512))) == 2
    for limits, message in (((5, 512), "--max-media-seconds"), ((7, 511), "--max-image-pixels")):
        with pytest.raises(InvalidRequestError, match=message):
            list(video.sample(data, "video", 4, *limits))


def levels_of(data, count=4, **options):
    return [frame.getpixel((9, 9))[0] / 4 for frame in video.sample(data, "video", count, 9999, 512, **options)]


def test_frames_far_from_a_key_frame_are_reached_or_the_video_is_refused(monkeypatch):
    data = media.video_file([image for image in greys(60) for _ in range(25)], g="9999", sc_threshold="0", qp="1")
    np.testing.assert_allclose(levels_of(data), [7, 22, 37, 52], atol=1.1)
    with pytest.raises(CancelledError):
        levels_of(data, is_abandoned=lambda: True)
    monkeypatch.setattr(video, "_MAX_DECODED_FRAMES", 1000)
    with pytest.raises(InvalidRequestError, match="too few key frames"):
        levels_of(data)


def test_frames_are_spaced_by_time_and_a_cut_file_with_sound_is_refused():
    with av.open(file := io.BytesIO(), "w", "webm") as container:
        pictures, sound = container.add_stream("libvpx-vp9", 10, {"b": "1M"}), container.add_stream("libopus", 48000)
        pictures.width, pictures.height = 32, 16
        for number, frame in enumerate(map(av.VideoFrame.from_image, greys(60))):
            frame.pts = max(number, 50 + 15 * (number - 50))
            container.mux(pictures.encode(frame))
        noise = av.AudioFrame.from_ndarray(np.tile(TONE, 6).astype(np.int16)[None], "s16", "mono")
        noise.sample_rate, noise.pts = RATE, 0
        container.mux([*pictures.encode(None), *sound.encode(noise), *sound.encode(None)])
    np.testing.assert_allclose(levels_of(data := file.getvalue()), [23, 51, 54, 57], atol=1.1)
    with pytest.raises(InvalidRequestError, match="is cut short"):
        levels_of(data[: len(data) // 4])


def test_a_very_thin_image_is_refused():
    with pytest.raises(InvalidRequestError, match="a side may have at most 65,535"):
        seen(media.image_file(Image.new("1", (70_000, 1))))


SAMPLES = [
    (media.image_file(media.noise(0, 8, 8)), seen),
    (media.image_file(media.noise(0, 8, 8), "JPEG"), seen),
    (media.audio_file(TONE[:200], RATE), lambda data: audio.decode(data, "f", 9)),
    (media.audio_file(TONE[:3000], RATE, "ipod", "aac"), lambda data: audio.decode(data, "f", 9)),
    (media.video_file(greys(3)), lambda data: list(video.sample(data, "f", 2, 9, 9999))),
]


@settings(max_examples=150)
@given(st.integers(0, 4), st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=6))
def test_a_corrupted_file_is_read_or_refused_and_never_anything_else(which, changes):
    data, read = bytearray(SAMPLES[which][0]), SAMPLES[which][1]
    for where, value in changes:
        data[int(where * len(data))] = value
    with contextlib.suppress(InvalidRequestError):
        assert read(bytes(data)) is not None


@pytest.mark.parametrize("text", ["data:image/png;base64,+/8=", "DATA:;BASE64,-_8", "data:a/b;x=y;base64,%2B/\n8%3D"])
def test_data_urls_are_read_as_clients_write_them(text):
    assert sources.inline(text, "url") == b"\xfb\xff"


@pytest.mark.parametrize("text", ["data:image/png,abcd", "data:image/png;base64,a", "data:image/png;base64,é***"])
def test_a_broken_data_url_is_refused(text):
    with pytest.raises(InvalidRequestError, match="valid base64"):
        sources.inline(text, "url")


@given(st.binary().filter(lambda data: b"\r\n--cut" not in b"\r\n" + data))
def test_a_form_gives_its_file_back_whole(content):
    data, headers = media.form(model="é", file=content, empty="", **{"list[]": "a"})
    assert form.fields(data, headers["Content-Type"]) == {"model": "é", "file": content, "list": ["a"]}
    with pytest.raises(InvalidRequestError, match="multipart form"):
        form.fields(data[:-9], headers["Content-Type"])


def cut_form(*parts, end=b"--cut--"):
    return b"".join(b"--cut\r\n%b\r\n\r\n%b\r\n" % part for part in parts) + end, "multipart/form-data; boundary=cut"


def named(name):
    return b'Content-Disposition: form-data; name="%b"' % name


@pytest.mark.parametrize(
    ("given_form", "message"),
    [
        ((b"", "multipart/form-data"), "with a boundary"),
        (cut_form(end=b"nothing"), "its boundary is not in it"),
        (cut_form((named(b"a"), b"1"), end=b""), "a part does not end"),
        (cut_form((named(b"a") + b"\r\nX: y" * 2000, b"1")), "a part does not end"),
        (cut_form((b"Content-Type: text/plain", b"1")), "a part has no name"),
        (cut_form(*[(named(b"a[]"), b"1")] * 65), "more than 64 parts"),
        (cut_form(*[(named(b"a"), b"1")] * 2), "is given twice"),
        (cut_form((named(b"a"), b"1" * 65_537)), "more than 65,536 bytes"),
        (cut_form((named(b"a"), b"\xff")), "not valid UTF-8"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_broken_form_is_refused_with_its_cause_and_logs_nothing(given_form, message, caplog):
    with pytest.raises(InvalidRequestError, match=message):
        form.fields(*given_form)
    assert not caplog.records


def test_a_forms_preamble_is_skipped():
    data, content_type = cut_form((named(b"a"), b"1"))
    assert form.fields(b"A preamble.\r\n" + data, content_type) == {"a": "1"}


def test_a_form_that_is_passed_on_cannot_hide_a_second_model():
    content = b"sound\r\n--cutX\r\n%b\r\n\r\nforbidden" % named(b"model")
    given_form = cut_form((named(b"model"), b"alias"), (named(b"file") + b"\r\nContent-Type: audio/wav", content))
    data, content_type = form.with_field(*given_form, "model", "allowed")
    assert "cut" not in content_type
    assert b"Content-Type: audio/wav" in data
    assert form.fields(data, content_type) == {"model": "allowed", "file": content}


def test_subtitles_have_each_formats_own_clock_and_no_text_can_end_a_cue():
    segments = [Segment(0, 1.5, " a <b>"), Segment(3599.9996, 3661.25, " c\n\n--> d")]
    srt, vtt = (transcript(kind, segments, "en", 9)[0].decode() for kind in ("srt", "vtt"))
    assert srt == "1\n00:00:00,000 --> 00:00:01,500\na <b>\n\n2\n01:00:00,000 --> 01:01:01,250\nc -> d\n\n"
    assert vtt == "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;b>\n\n01:00:00.000 --> 01:01:01.250\nc -> d\n\n"
