"""Images on Qwen and Gemma: pixels, tokens and logits against transformers, however the engine is run."""

import contextlib
import functools

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import media, vision
from support.programs import TOLERANCE
from support.vision import SMALL, TALL, TURNS, WIDE, SeeingLLM

from tokenmill import InvalidRequestError, SamplingParams
from tokenmill.checkpoint import open_checkpoint
from tokenmill.checkpoint.towers import FolderTower
from tokenmill.frontend.request_state import RequestState
from tokenmill.media import images
from tokenmill.models.vision import read_processor
from tokenmill.params import Conversation
from tokenmill.pipelines.adapters.vision import VisionAdapter
from tokenmill.pipelines.messages import ImageTile
from tokenmill.scheduler.delta import Tile
from tokenmill.scheduler.speculation import SpeculationBudget
from tokenmill.server.multimodal import encoder_config
from tokenmill.settings.media import MediaSettings

BACKENDS = {"cpu": {}, "torch": {"backend": "torch", "device": "cpu", "dtype": "float32"}}
# One of each way in which images reach the layers.
UNLIKE = ["gemma3", "gemma4", "qwen3_5", "qwen3_vl"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        config = {"vision_config": {"use_clipped_linears": True}} if family == "gemma4" else {}
        return vision.save(tmp_path_factory.mktemp(family), family, **config)

    return save


def question(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4_unified", "qwen3_vl"])
def test_pixels_are_those_of_transformers(saved, family):
    model = vision.prepare(saved(family))
    ours = model.vision_support.vision.processor
    adapter = VisionAdapter(encoder_config(model))
    theirs = vision.image_processor(family)

    @settings(max_examples=12)
    @given(st.integers(4, 700), st.integers(4, 700))
    @example(700, 4)
    @example(4, 700)
    @example(80, 112)
    def check(width, height):
        image = media.noise(0, width, height)
        expected = vision.their_pixels(family, theirs([image], return_tensors="pt"))
        layout = ours.layout(width, height, is_coarse=False)
        [pixels] = images.tiles(image, layout.sizes, layout.tile_size, ours.pixels.resample)
        actual = adapter.preprocess(ImageTile(pixels, *layout.tile_size))
        if family.startswith("gemma4"):
            is_real = expected["image_position_ids"][..., 0] >= 0
            assert torch.equal(actual[1][0], expected["image_position_ids"][is_real])
            expected["pixel_values"] = expected["pixel_values"][is_real][None]
        elif family != "gemma3":
            assert torch.equal(actual[1], expected["image_grid_thw"])
        torch.testing.assert_close(actual[0], expected["pixel_values"], rtol=0, atol=1e-6)

    check()


@pytest.mark.parametrize(("family", "max_tokens"), [("gemma4", 280), ("gemma4", 1120), ("qwen3_vl", 4096)])
def test_real_sizes_are_those_of_transformers(saved, family, max_tokens):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    processor = read_processor(FolderTower(open_checkpoint(saved(family))))
    processor = processor.with_settings(MediaSettings(max_image_tokens=max_tokens))
    usual = [(1920, 1080), (4032, 3024), (1024, 1024), (1400, 1000), (2800, 1000), (8000, 41)]
    for width, height in usual + np.random.default_rng(0).integers(40, 6000, (3000, 2)).tolist():
        if family == "gemma4":
            expected = get_aspect_ratio_preserving_size(height, width, 16, 9 * max_tokens, 3)
        else:
            expected = smart_resize(height, width, 32, 4 * 32**2, max_tokens * 32**2)
        assert processor.layout(width, height, is_coarse=False).tile_size == expected[::-1]


@pytest.mark.parametrize(
    ("family", "max_tokens", "coarse_tokens"), [("gemma4", 560, 70), ("qwen3_vl", 900, 256), ("qwen3_vl", 3, 3)]
)
def test_no_image_has_more_tokens_than_its_limit(saved, family, max_tokens, coarse_tokens):
    processor = read_processor(FolderTower(open_checkpoint(saved(family))))
    processor = processor.with_settings(MediaSettings(max_image_tokens=max_tokens))
    for size in [(1, 1), (1, 200), (200, 1), (60_000, 301), (8000, 8000)]:
        assert 0 < processor.layout(*size, is_coarse=False).tile_tokens <= max_tokens == processor.max_tile_tokens
        assert 0 < processor.layout(*size, is_coarse=True).tile_tokens <= coarse_tokens


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_tokens_and_logits_are_those_of_transformers(saved, family):
    folder = saved(family)
    inputs = vision.their_inputs(folder, TURNS)
    expected = functools.cache(lambda reply: vision.their_logprobs(folder, inputs, reply))
    for backend in BACKENDS.values():
        [result] = SeeingLLM(folder, max_num_batched_tokens=80, **backend).ask(TURNS)
        assert result.prompt_token_ids == vision.engine_token_ids(folder, inputs)
        [choice] = result.choices
        errors = vision.worst_errors(choice, expected(tuple(choice.token_ids)))
        assert errors.max() <= TOLERANCE, errors


@pytest.fixture(scope="module", params=UNLIKE)
def folder(request, saved):
    return saved(request.param)


@pytest.fixture(scope="module")
def plain(folder):
    """Each prompt in one chunk, with no cache."""
    return SeeingLLM(folder, enable_prefix_caching=False)


def test_chunks_batches_and_hits_inside_an_image_change_no_bit(folder, plain):
    llm = SeeingLLM(folder, max_num_batched_tokens=71)
    conversations = [TURNS[:2], TURNS, question(WIDE, "a"), question(WIDE, "b"), question("no image")]
    for _ in range(2):
        for result, messages in zip(llm.ask(*conversations), conversations, strict=True):
            assert result.choices == plain.ask(messages)[0].choices

    # Somewhere among these, the last shared block ends inside the image.
    is_inside = []
    for words in ("x", "x" * 9):
        llm.ask(question(words, TALL, "?"), question(words, TALL, "one two three " * 3))
        messages = question(words, TALL, "hello world " * 3)
        [result] = llm.ask(messages)
        assert result.choices == plain.ask(messages)[0].choices
        [tile] = plain._process([Conversation(vision.as_sent(messages))], vision.GREEDY)[0].engine_request.tiles
        is_inside.append(tile.start < result.usage.cached_tokens < tile.start + tile.count)
    assert any(is_inside)


def test_another_image_of_the_same_tokens_shares_nothing(folder, plain):
    """Under M-RoPE, even the same bytes in another grid are another prompt."""
    llm = SeeingLLM(folder)
    first, turned = Image.new("RGB", (256, 128), "red"), Image.new("RGB", (128, 256), "red")
    twin = first.copy()
    twin.paste("blue", (250, 120, 256, 128))
    words = "The quick brown fox jumps over the lazy dog."
    llm.ask(question(first, words))
    assert llm.ask(question(first, words))[0].usage.cached_tokens >= 32
    for other in [twin] if vision.family_of(folder) == "gemma3" else [twin, turned]:
        [result] = llm.ask(question(other, words))
        assert result.usage.cached_tokens == 0
        assert result.choices == plain.ask(question(other, words))[0].choices


def test_preemption_changes_no_bit(folder, plain):
    params = SamplingParams(max_tokens=150, ignore_eos=True, logprobs=2, temperature=0)
    conversations = [question(image, word) for word in "ab" for image in (WIDE, TALL, SMALL)]
    expected = plain.ask(*conversations, params=params)
    # Several fit at first, but not to their ends.
    settings = {"max_model_len": 256, "max_num_batched_tokens": 80}
    plan = vision.prepare(folder, **settings).plan
    cache = plan.limits.cache
    num_blocks = cache.max_blocks(256, 80) + cache.max_blocks(1, 1)
    llm = SeeingLLM(folder, kv_cache_memory_bytes=plan.kv // plan.limits.blocks * num_blocks, **settings)
    results = llm.ask(*conversations, params=params)
    assert sum(result.timeline.preemptions for result in results) > 0
    assert [result.choices for result in results] == [result.choices for result in expected]


def test_speculation_changes_no_bit(folder, plain, monkeypatch):
    monkeypatch.setattr(SpeculationBudget, "price", lambda self, seconds: -1e-9)
    monkeypatch.setattr(SpeculationBudget, "seconds_left", 1e9)
    # With so few tokens to choose from, an n-gram is often right.
    params = SamplingParams(max_tokens=60, logprobs=2, seed=3, logit_bias=dict.fromkeys([10, 11], 30))
    [result] = SeeingLLM(folder, speculate="ngram").ask(TURNS, params=params)
    assert 0 < result.timeline.accepted_tokens < result.timeline.draft_tokens
    assert result.choices == plain.ask(TURNS, params=params)[0].choices


@pytest.mark.parametrize(
    ("family", "layout", "tolerance"),
    [
        ("gemma4", {"pipeline_parallel_size": 2}, 0),
        ("qwen3_vl", {"pipeline_parallel_size": 2}, 0),
        ("gemma4", {"tensor_parallel_size": 2, "dtype": "float32"}, TOLERANCE),
    ],
)
def test_ranks_see_the_same(saved, family, layout, tolerance):
    """Later stages need the images again, for DeepStack and for per-layer embeddings."""
    params = SamplingParams(max_tokens=3, ignore_eos=True, logprobs=0, temperature=0)
    [expected] = SeeingLLM(saved(family)).ask(TURNS, params=params)[0].choices
    with contextlib.closing(SeeingLLM(saved(family), max_num_batched_tokens=90, **layout)) as llm:
        [actual] = llm.ask(TURNS, params=params)[0].choices
    assert actual.token_ids == expected.token_ids
    logprobs = [[each.logprob for each in choice.logprobs] for choice in (actual, expected)]
    np.testing.assert_allclose(*logprobs, rtol=0, atol=tolerance)


def test_ranks_take_more_embeddings_than_a_links_usual_limit(saved):
    """Here 257 MiB, about what an image of 4,096 tokens has on Qwen3-VL-8B."""
    with contextlib.closing(SeeingLLM(saved("qwen3_vl"), pipeline_parallel_size=2)) as llm:
        [prompt] = llm._process([Conversation(vision.as_sent(question(SMALL)))], vision.GREEDY)
        # Beyond the prompt's end, so that only its message is large.
        prompt.engine_request.tiles.append(Tile(1000, b"", bytes(257 << 20), 1))
        state = RequestState([prompt], 0)
        list(llm._run([state]))
    assert state.usage.completion_tokens == vision.GREEDY.max_tokens


def test_text_cannot_spell_an_image(folder, plain):
    markers = plain._model.vision_support.vision.processor.markers
    marker_ids = set(map(plain._model.tokenizer.added_id, markers))
    spelled, innocent = plain.ask(question("".join(markers), SMALL, "".join(markers)), question("x", SMALL, "x"))
    found = [[token for token in each.prompt_token_ids if token in marker_ids] for each in (spelled, innocent)]
    assert found[0] == found[1] != []


def test_an_image_from_a_tool_or_the_assistant_is_seen(folder, plain):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    start = [{"role": "user", "content": "go"}, {"role": "assistant", "content": "", "tool_calls": [call]}]

    def from_tool(image):
        return [*start, {"role": "tool", "tool_call_id": "1", "content": ["Here:", image]}]

    def from_assistant(image):
        return [start[0], {"role": "assistant", "content": [image]}, start[0]]

    for conversation in (from_tool, from_assistant):
        first, second = plain.ask(conversation(SMALL), conversation(media.noise(4, *SMALL.size)))
        assert first.prompt_token_ids == second.prompt_token_ids
        assert first.choices[0].logprobs != second.choices[0].logprobs


def test_a_template_for_text_alone_shows_images_and_text_is_unchanged(saved, tmp_path):
    path = tmp_path / "text.jinja"
    path.write_text("{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}")
    llm = SeeingLLM(saved("qwen3_vl"), chat_template=path)
    [result] = llm.ask([{"role": "system", "content": "s"}, *question("a", SMALL, "b")])
    spelled = "system: suser: a<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>b"
    assert result.prompt_token_ids == llm.tokenize(spelled)[1:]


def test_what_these_families_cannot_see_is_refused_by_its_field(saved):
    llm = SeeingLLM(saved("qwen3_5"))
    parts = {
        r"content\[0\].video_url: video is not supported": {"type": "video_url", "video_url": {"url": "data:,"}},
        r"content\[0\]: audio in chat is not supported": {"type": "input_audio", "input_audio": {}},
        r"content\[0\].image_url: is 402 x 2 pixels": vision.image_part(media.noise(0, 402, 2)),
    }
    for message, part in parts.items():
        with pytest.raises(InvalidRequestError, match=message):
            llm.chat(question(part))
