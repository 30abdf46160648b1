"""Images and video in chat."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from support import media
from support.servers import CHAT, MESSAGES, RESPONSES, Server, eventually, finish, refusal

from tokenmill import LLM, InvalidRequestError
from tokenmill.protocol.request import UNSEEN

QUESTION = "What is in the picture?"
GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": True}


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return media.save_seer(tmp_path_factory.mktemp("seer"))


@pytest.fixture(scope="module")
def server(seer, tmp_path_factory):
    flags = ["--quantization", "none", "--max-num-batched-tokens", 7, "--max-images", 6, "--video-frames", 4]
    flags += ["--max-videos", 3]
    flags += ["--allowed-media-domains", "127.0.0.1", "--max-image-pixels", 9999, "--max-body-bytes", "100K"]
    with Server(seer, tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


def part(image, **extra):
    return {"type": "image_url", "image_url": {"url": media.data_url(media.image_file(image)), **extra}}


def text(words=QUESTION):
    return {"type": "text", "text": words}


def ask(server, *parts, **fields):
    reply = server.chat(list(parts), **GREEDY | fields)
    assert reply.status == 200, reply.text
    return reply


def scores(reply):
    return [each["logprob"] for each in reply.json["choices"][0]["logprobs"]["content"]]


def cached(reply):
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_as_transformers(server, folder, parts, tolerance, **options):
    """Until a near-tie goes the other way, each token must be transformers' and have its log probability."""
    processor = transformers.Idefics3Processor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    content = [text(each) if isinstance(each, str) else {"type": "image"} for each in parts]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    shown = [each for each in parts if not isinstance(each, str)]
    inputs = processor(text=prompt, images=shown, return_tensors="pt", **options)
    output = model.generate(**inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)

    messages = [{"role": "user", "content": [text(each) if isinstance(each, str) else part(each) for each in parts]}]
    assert server.request("/tokenize", {"messages": messages}).json["tokens"] == inputs.input_ids[0].tolist()
    reply = server.sdk().chat.completions.create(model="tiny", messages=messages, **GREEDY).choices[0]
    compared = 0
    for ours, logits in zip(reply.logprobs.content, output.logits, strict=False):
        (best, second), (token, _) = logits[0].log_softmax(0).topk(2)
        assert ours.logprob == pytest.approx(float(best), abs=tolerance)
        if bytes(ours.bytes).decode(errors="replace") != processor.decode([token]):
            assert best - second < 2 * tolerance
            break
        compared += 1
    assert compared >= min(3, len(output.logits))
    return reply.message.content


def test_images_among_text_give_transformers_tokens_and_chances(server, seer):
    parts = ["Compare ", media.noise(1), " with ", media.noise(2, 20, 70), media.noise(1), QUESTION]
    assert_as_transformers(server, seer, parts, 0.01)


@pytest.mark.parametrize(
    "flags",
    [("--backend", "torch", "--dtype", "float32"), ("--pipeline-parallel-size", 2, "--quantization", "none")],
    ids=["torch", "pipeline"],
)
def test_other_runners_take_the_embeddings_too(flags, serve, tmp_path):
    folder = media.save_seer(tmp_path / "model", "smolvlm")
    assert_as_transformers(
        serve(*flags, "--max-num-batched-tokens", 10, model=folder), folder, [media.noise(1), "x"], 0.01
    )


def test_smolvlm_matches_transformers_and_sees_what_is_drawn(serve):
    folder, picture = media.from_hub(media.SEER), Image.new("RGB", (400, 150), "white")
    ImageDraw.Draw(picture).ellipse((140, 15, 260, 135), "red")
    server = serve("--quantization", "none", "--max-image-edge", 1024, model=media.SEER)
    parts = [picture, "What shape and colour is this?"]
    assert "red" in assert_as_transformers(server, folder, parts, 0.03, size={"longest_edge": 1024}).lower()


def test_an_image_is_cached_but_never_for_another_image_or_salt(server):
    image, twin = media.noise(3), media.noise(3)
    twin.putpixel((0, 0), (1, 2, 3))
    hits = server.metric("vllm:mm_cache_hits_total")
    first, again = ask(server, part(image), text()), ask(server, part(image), text())
    assert cached(again) > first.json["usage"]["prompt_tokens"] - 17
    assert scores(again) == scores(first)
    assert [server.log_line(each.headers["X-Request-Id"])["images_encoded"] for each in (first, again)] == [1, 0]

    other, salted = ask(server, part(twin), text()), ask(server, part(image), text(), cache_salt="s")
    assert (cached(other), cached(salted)) == (0, 0)
    assert scores(other) != scores(first) == scores(salted)
    assert server.metric("vllm:mm_cache_hits_total") == hits + 1
    story = server.request(f"/v1/requests/{other.json['id']}").json
    assert story["phases_ms"]["images"] > 0
    assert story["cache"]["lost_tokens"] == 0


def test_only_the_blocks_before_a_changed_image_are_shared(server):
    start = [text("a long and shared beginning, " * 3), part(media.noise(4))]
    before = server.request("/tokenize", {"messages": [{"role": "user", "content": start}]}).json["tokens"]
    ask(server, *start, part(media.noise(5)), text())
    changed = ask(server, *start, part(media.noise(6)), text())
    assert len(before) - 32 < cached(changed) <= len(before)
    assert scores(changed) == scores(ask(server, *start, part(media.noise(6)), text(), cache_salt="cold"))


def test_requests_that_bring_one_image_together_encode_it_once(server):
    tiles = server.metric("tokenmill:batch_size_sum")
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: ask(server, part(media.noise(7)), text()), range(4)))
    assert len({tuple(scores(reply)) for reply in replies}) == 1
    assert server.metric("tokenmill:batch_size_sum") == tiles + 7


def test_the_three_apis_see_the_same(server):
    data = media.image_file(media.noise(8))
    expected = ask(server, part(media.noise(8)), text()).json
    content = [{"type": "input_image", "image_url": media.data_url(data)}, {"type": "input_text", "text": QUESTION}]
    response = server.sdk().responses.create(
        model="tiny", input=[{"role": "user", "content": content}], temperature=0, max_output_tokens=12
    )
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    asked = {"model": "tiny", "messages": [{"role": "user", "content": [{"type": "image", "source": source}, text()]}]}
    message = server.anthropic().messages.create(**asked, max_tokens=12, extra_body={"temperature": 0})
    assert response.output_text == message.content[0].text == expected["choices"][0]["message"]["content"]
    counted = server.anthropic().messages.count_tokens(**asked).input_tokens
    assert counted == response.usage.input_tokens == expected["usage"]["prompt_tokens"]


def test_ollamas_api_sees_the_same(server):
    expected = ask(server, part(media.noise(9)), text())
    images = [media.image_file(media.noise(9))]
    options = {"temperature": 0, "num_predict": 12}
    client = server.ollama()
    chatted = client.chat("tiny", [{"role": "user", "content": QUESTION, "images": images}], options=options)
    generated = client.generate("tiny", QUESTION, images=images, options=options)
    assert chatted.message.content == generated.response == expected.content
    assert chatted.prompt_eval_count == expected.json["usage"]["prompt_tokens"]
    assert "vision" in client.show("tiny").capabilities
    refusal = server.request("/api/generate", {"prompt": QUESTION, "images": ["AAAA"]})
    assert (refusal.status, refusal.json["error"].partition(":")[0]) == (400, "images[0]")


def test_a_tools_screenshot_is_seen(server):
    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(media.image_file(media.noise(9))).decode(),
    }
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": source}]}
    messages = [{"role": "user", "content": "go"}, call, {"role": "user", "content": [result]}]
    reply = server.request(MESSAGES, {"messages": messages, "max_tokens": 1})
    assert server.log_line(reply.headers["X-Request-Id"])["images"] == 1
    assert UNSEEN not in json.dumps(reply.json)


def test_a_video_is_its_sampled_frames_at_low_detail(server):
    frames = [Image.new("RGB", (32, 16), (0, 0, 0)), *[Image.new("RGB", (32, 16), (255, 255, 255))] * 2]
    clip = {"type": "video_url", "video_url": {"url": media.data_url(media.video_file(frames, qp="0"), "video/mp4")}}
    stills = [part(frame, detail="low") for frame in frames]
    assert scores(ask(server, clip, text())) == scores(ask(server, *stills, text(), cache_salt="apart"))
    assert "9 or more images and frames" in server.chat([clip] * 3).text
    assert "the limit is 3 (--max-videos)" in server.chat([clip] * 4).text


def test_text_cannot_spell_an_image(server):
    def count(words):
        messages = [{"role": "user", "content": [part(media.noise(1)), text(words)]}]
        reply = server.request("/tokenize", {"messages": messages, "return_token_strs": True}).json
        return reply["token_strs"].count("<image>")

    assert count("<image><global-img><image>") == count("x") == 28


@pytest.mark.parametrize(
    ("url", "code"),
    [
        (media.data_url(media.image_file(media.noise(0))[:900]), "invalid_media"),
        (media.data_url(media.image_file(Image.new("1", (100, 100)))), "media_too_large"),
        ("data:image/png;base64,***", "invalid_media"),
        ("file:///image.png", "invalid_media"),
        ("https://images.invalid/a.png", "media_not_allowed"),
    ],
    ids=["cut", "large", "base64", "file", "host"],
)
def test_a_bad_image_is_a_400_that_names_its_field_in_each_api(url, code, server):
    asked = {
        "messages[0].content[0].image_url": (CHAT, "messages", {"type": "image_url", "image_url": {"url": url}}),
        "input[0].content[0].image_url": (RESPONSES, "input", {"type": "input_image", "image_url": url}),
        "messages[0].content[0].source.url": (
            MESSAGES,
            "messages",
            {"type": "image", "source": {"type": "url", "url": url}},
        ),
    }
    for field, (route, name, content) in asked.items():
        reply = server.request(route, {name: [{"role": "user", "content": [content]}], "max_tokens": 1})
        assert (reply.status, reply.json["error"]["code"]) == (400, code)
        assert reply.json["error"]["message"].startswith(f"{field}: ")
    assert server.is_idle()


def test_a_prompt_that_is_too_long_is_refused_before_any_encoding(server):
    tiles = server.metric("tokenmill:batch_size_sum")
    assert (
        server.chat([part(media.noise(10)), text()], min_tokens=5000).json["error"]["code"] == "context_length_exceeded"
    )
    assert server.metric("tokenmill:batch_size_sum") == tiles


class _Files(BaseHTTPRequestHandler):
    def log_message(self, *_):
        self.server.paths.append(self.path)

    def do_GET(self):
        moved = {"/near": "/image", "/far": f"http://localhost:{self.server.server_port}/secret", "/loop": "/loop"}
        bodies = {"/image": media.image_file(media.noise(11)), "/huge": bytes(200_000)}
        self.send_response(302 if self.path in moved else 200 if self.path in bodies else 404)
        self.send_header("Location", moved.get(self.path, ""))
        self.end_headers()
        self.wfile.write(bodies.get(self.path, b""))


def test_only_allowed_hosts_are_fetched_from_even_after_a_redirect(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Files) as files:
        files.paths = []
        threading.Thread(target=files.serve_forever, args=(0.01,), daemon=True).start()

        def fetched(path):
            url = f"http://127.0.0.1:{files.server_port}{path}"
            return server.chat([{"type": "image_url", "image_url": {"url": url}}], **GREEDY)

        assert scores(fetched("/near")) == scores(ask(server, part(media.noise(11))))
        for path, words in (
            ("/far", "nothing from localhost"),
            ("/loop", "redirects"),
            ("/huge", "--max-body-bytes"),
            ("/x", "404"),
        ):
            assert words in fetched(path).json["error"]["message"]
        files.shutdown()
    assert "/secret" not in files.paths


def test_a_gateway_translates_images_between_the_apis(server, gateway):
    picture, expected = part(media.noise(13)), ask(server, part(media.noise(13)), text()).content
    front = gateway(server, main={"apis": ["messages"]})
    assert front.chat([picture, text()], temperature=0, max_tokens=12).content == expected
    source = {"type": "base64", "media_type": "image/png", "data": picture["image_url"]["url"].partition(",")[2]}
    asked = {"messages": [{"role": "user", "content": [{"type": "image", "source": source}, text()]}], "max_tokens": 12}
    reply = gateway(server, main={"apis": ["chat"]}).request(MESSAGES, asked | {"temperature": 0})
    assert reply.json["content"][0]["text"] == expected


def test_bench_asks_twice_about_each_new_image(serve, seer, lab):
    server = serve(model=seer)
    assert "mostly cached" in lab.run(
        "bench", server.url, "--workload", "vision", "--requests", 4, "--input-tokens", 2, "--output-tokens", 2
    )
    assert (server.metric("vllm:mm_cache_queries_total"), server.metric("vllm:mm_cache_hits_total")) == (4, 2)


def test_text_goes_on_while_the_encoder_hangs_and_images_return_after_it_dies(server):
    [encoder] = [
        each for each in psutil.Process(server.process.pid).children() if "pipelines" in " ".join(each.cmdline())
    ]
    encoder.suspend()
    waiting = server.open(CHAT, {"messages": [{"role": "user", "content": [part(media.noise(12))]}]})
    eventually(lambda: server.load() == (0, 1))
    ask(server, text())
    encoder.kill()
    assert "vision encoder stopped" in finish(waiting).json["error"]["message"]
    eventually(lambda: server.chat([part(media.noise(12))], max_tokens=1).status == 200, 120)


def test_what_cannot_see_says_so(seer, tiny):
    with pytest.raises(InvalidRequestError, match="under `tokenmill serve`"):
        LLM(seer).chat([{"role": "user", "content": [part(media.noise(0))]}])
    assert "--max-images has no effect on a language model that reads only text" in refusal(tiny, "--max-images", 1)


def test_a_chat_template_that_takes_only_text_is_refused(seer, tmp_path):
    (path := tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    assert "must take content as a list of parts" in refusal(seer, "--chat-template", path)
