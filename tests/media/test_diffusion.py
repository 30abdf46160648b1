"""Images and video from tiny random diffusers pipelines. No trained one is tested."""

import base64
import io
import signal
import subprocess

import av
import numpy as np
import openai
import pytest
import torch
from aiohttp import web
from openai.types import ImagesResponse, Video, VideoDeleteResponse
from PIL import Image
from support import checkpoints, media
from support.sdk_replies import check
from support.servers import Server, eventually, refusal

IMAGES, VIDEOS = "/v1/images/generations", "/v1/videos"
QUICK = {"num_inference_steps": 2, "seed": 5}
ENDLESS = {"prompt": "fox", "size": "96x96", "num_inference_steps": 200}

# The SDK marks OpenAI's own video service as ending, and diffusers warns of its own calls.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def still(tmp_path_factory):
    return media.save_diffusion(tmp_path_factory.mktemp("still"))


@pytest.fixture(scope="module")
def painter(still, tmp_path_factory):
    with Server(still, tmp_path_factory.mktemp("painter"), "--max-output-pixels", 10_000) as running:
        yield running


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    return media.save_diffusion(tmp_path_factory.mktemp("moving"), moving=True)


@pytest.fixture(scope="module")
def studio(moving, tmp_path_factory):
    with Server(
        moving, tmp_path_factory.mktemp("studio"), "--api-key", "other", "--max-num-queued-reqs", 2, key="k"
    ) as running:
        yield running


def opened(entry):
    return Image.open(io.BytesIO(base64.b64decode(entry.b64_json)))


def test_each_image_is_what_diffusers_makes_from_its_seed(painter, still):
    import diffusers

    options = {"negative_prompt": "dog", "guidance_scale": 3.0, "num_inference_steps": 2}
    reply = painter.sdk().images.generate(prompt="fox", n=2, size="24x16", extra_body=options | {"seed": 5})
    (pipeline := diffusers.DiffusionPipeline.from_pretrained(still)).set_progress_bar_config(disable=True)
    for seed, entry in enumerate(reply.data, 5):
        [expected] = pipeline("fox", 16, 24, generator=torch.Generator().manual_seed(seed), **options).images
        np.testing.assert_allclose(np.int16(opened(entry)), np.int16(expected), atol=1)
    assert opened(reply.data[0]) != opened(reply.data[1])
    assert painter.metric("tokenmill:images_generated_total") == 2
    assert painter.metric("tokenmill:seconds_per_image_sum") > 0

    small = painter.sdk().images.generate(prompt="fox", output_format="webp", extra_body=QUICK)
    assert (small.size, opened(small.data[0]).format) == ("16x16", "WEBP")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"size": "128x128"}, "--max-output-pixels"),
        ({"size": "big"}, "size: should be"),
        ({"size": "17x16"}, "divisible by 8"),
        ({"negative_prompt": "dog", "guidance_scale": 1}, "negative_prompt: has no effect"),
        ({"n": 11}, "n: should be"),
        ({"prompt": ""}, "prompt: is empty"),
        ({"prompt": "fox " * 40}, "reads at most 32"),
        ({"response_format": "url"}, "response_format: is not supported"),
        ({"num_inference_steps": 201}, "from 1 to 200"),
    ],
)
def test_an_image_that_cannot_be_made_as_asked_is_refused(fields, words, painter):
    reply = painter.request(IMAGES, {"prompt": "fox"} | QUICK | fields)
    assert reply.status == 400
    assert words in reply.json["error"]["message"]


def test_a_hang_up_stops_the_pipeline_between_steps(painter):
    connection = painter.open(IMAGES, ENDLESS | {"n": 10})
    eventually(lambda: painter.load() == (1, 0))
    batches = painter.metric("tokenmill:batch_size_count")
    connection.close()
    assert painter.request(IMAGES, {"prompt": "fox"} | QUICK).status == 200
    assert painter.metric("tokenmill:batch_size_count") == batches + 1


def test_replies_fit_the_sdks_types_and_a_matter_of_taste_is_left_out(painter, studio):
    image = painter.request(IMAGES, {"prompt": "fox", "quality": "hd", "style": "vivid"} | QUICK)
    check(ImagesResponse, image.json)
    assert image.headers["X-Tokenmill-Ignored-Fields"] == "quality, style"

    def checked(job):
        # The SDK lists only the sizes that OpenAI's own models make.
        return check(Video, job | {"size": "720x1280"})

    path = f"{VIDEOS}/{checked(studio.request(VIDEOS, {'prompt': 'fox', 'num_frames': 2} | QUICK).json).id}"
    eventually(lambda: checked(studio.request(path).json).status == "completed", 120)
    assert [checked(job).progress for job in studio.request(VIDEOS).json["data"]] == [100]
    check(VideoDeleteResponse, studio.request(path, method="DELETE").json)


def test_a_video_is_a_job_that_only_its_owner_polls_and_downloads(studio):
    videos = studio.sdk().videos
    job = videos.create_and_poll(
        prompt="fox", seconds="1", size="24x16", extra_body=QUICK | {"fps": 4}, poll_interval_ms=20
    )
    assert (job.status, job.progress, job.seconds, job.size) == ("completed", 100, "1", "24x16")
    with av.open(io.BytesIO(videos.download_content(job.id).content)) as file:
        assert [(frame.width, frame.height) for frame in file.decode(video=0)] == [(24, 16)] * 4
    assert [each.id for each in videos.list()] == [job.id]

    stranger = studio.sdk(api_key="other").videos
    assert not list(stranger.list())
    for act in (stranger.retrieve, stranger.delete, stranger.download_content):
        with pytest.raises(openai.NotFoundError):
            act(job.id)
    assert videos.delete(job.id).deleted
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(job.id)


def test_deleting_cancels_a_running_or_waiting_job_and_frees_its_place(studio):
    videos = studio.sdk().videos
    running, waiting = (studio.request(VIDEOS, ENDLESS).json["id"] for _ in range(2))
    assert studio.request(VIDEOS, ENDLESS).json["error"]["code"] == "queue_full"
    eventually(lambda: videos.retrieve(running).progress > 0, 120)
    assert [videos.retrieve(each).status for each in (running, waiting)] == ["in_progress", "queued"]
    assert studio.request(f"{VIDEOS}/{running}/content").status == 409
    for each in (waiting, running):
        videos.delete(each)
    failed = studio.request(VIDEOS, {"prompt": "fox", "size": "17x16"}).json["id"]
    assert "divisible by 8" in videos.poll(failed, poll_interval_ms=20).error.message
    long = studio.request(VIDEOS, {"prompt": "fox", "seconds": 8}).json["id"]
    assert "makes at most 32" in videos.poll(long, poll_interval_ms=20).error.message
    assert (studio.load(), studio.metric("tokenmill:jobs_total", status="failed")) == ((0, 0), 2)
    assert "a side of over" in studio.request(VIDEOS, {"prompt": "fox", "size": "8x16392"}).text
    assert "--max-output-frames" in studio.request(VIDEOS, {"prompt": "fox", "seconds": 100}).text


def test_a_caller_who_fills_the_queue_gives_way_to_another(studio):
    mine, other = studio.sdk().videos, studio.sdk(api_key="other").videos
    first, second = (studio.request(VIDEOS, ENDLESS).json["id"] for _ in range(2))
    job = other.create(prompt="fox", seconds="0.25", extra_body=QUICK)
    assert mine.poll(second, poll_interval_ms=20).error.code == "queue_full"
    for each in (first, second):
        mine.delete(each)
    assert other.poll(job.id, poll_interval_ms=20).status == "completed"
    other.delete(job.id)


def test_a_policy_sees_the_text_of_a_form(studio, gateway, mock):
    judge = mock(lambda body, _: web.json_response({"result": "wolf" not in body["input"]["body"]["prompt"]}))
    settings = {"identity": {"policy": {"url": f"{judge.url}/v1/messages", "send_body": True}}}
    front = gateway(studio, main={"api_key": {"env": "OWN_KEY"}}, settings=settings, env={"OWN_KEY": "k"})
    with pytest.raises(openai.PermissionDeniedError):
        front.sdk().videos.create(model="tiny", prompt="a wolf")
    assert front.request(f"{VIDEOS}?limit=1").headers["X-Tokenmill-Ignored-Fields"] == "limit"


def test_a_gateway_finds_each_callers_own_jobs_and_bench_times_them(studio, painter, gateway, lab):
    deployments = {
        "video": {"endpoints": [studio.url], "api_key": {"env": "OWN_KEY"}},
        "image": {"endpoints": [painter.url]},
    }
    front = gateway(
        deployments=deployments, services={name: {"deployments": name} for name in deployments}, env={"OWN_KEY": "k"}
    )
    stranger, key = front.sdk(api_key=front.new_key("bo")).videos, front.lock()
    videos = front.sdk().videos
    job = videos.create_and_poll(model="video", prompt="fox", seconds="0.25", extra_body=QUICK, poll_interval_ms=20)
    assert videos.download_content(job.id).content[4:8] == b"ftyp"
    assert ([each.id for each in videos.list()], list(stranger.list())) == ([job.id], [])
    with pytest.raises(openai.NotFoundError):
        stranger.delete(job.id)
    assert videos.delete(job.id).deleted

    flags = [
        front.url,
        "--api-key",
        key,
        "--requests",
        1,
        "--input-tokens",
        3,
        "--set",
        "request.num_inference_steps=2",
    ]
    assert "Seconds a video" in lab.run("bench", *flags, "--model", "video", "--workload", "video")
    assert "Seconds an image" in lab.run("bench", *flags, "--model", "image", "--workload", "images")
    assert not list(videos.list())


def test_draining_lets_a_job_finish_and_be_fetched_and_a_head_is_no_fetch(studio):
    videos = studio.sdk().videos
    for earlier in videos.list():
        videos.delete(earlier.id)
    job = studio.request(VIDEOS, {"prompt": "fox", "num_frames": 2, "num_inference_steps": 30}).json["id"]
    studio.process.send_signal(signal.SIGTERM)
    assert videos.poll(job, poll_interval_ms=200).status == "completed"
    head = studio.request(f"{VIDEOS}/{job}/content", method="HEAD")
    with pytest.raises(subprocess.TimeoutExpired):
        studio.process.wait(1)
    file = videos.download_content(job).content
    assert (file[4:8], head.status, head.headers["Content-Length"]) == (b"ftyp", 200, str(len(file)))
    assert studio.process.wait(60) == 0


def test_draining_waits_until_a_failed_jobs_error_is_read_and_a_head_is_no_reading(moving, tmp_path):
    with Server(moving, tmp_path) as server:
        job = server.request(VIDEOS, {"prompt": "fox", "size": "17x16"}).json["id"]
        eventually(lambda: server.sdk().videos.list().data[0].status == "failed")
        server.process.send_signal(signal.SIGTERM)
        assert server.request(f"{VIDEOS}/{job}", method="HEAD").status == 200
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(1)
        assert "divisible by 8" in server.request(f"{VIDEOS}/{job}").json["error"]["message"]
        assert server.process.wait(60) == 0


def test_a_pipeline_with_code_of_its_own_or_only_pickles_is_refused(still, tmp_path):
    folder = checkpoints.copy(still, tmp_path)
    for file in folder.glob("*/*.safetensors"):
        file.rename(file.with_suffix(".bin"))
    assert "pickled ones are never loaded" in refusal(folder)
    checkpoints.edit_json(folder / "model_index.json", unet=["own_code", "Model"])
    assert "own code is never run" in refusal(folder)
