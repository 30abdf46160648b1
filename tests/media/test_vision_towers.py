"""Where a vision tower comes from, and what happens when there is none to be had."""

import functools
import importlib.util
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import checkpoints, ggufs, media, mmprojs, vision
from support.hub import hub_in_process
from support.programs import TOLERANCE
from support.servers import CHAT, MESSAGES, RESPONSES
from support.vision import TURNS, SeeingLLM, prepare

from tokenmill import CheckpointError, SettingsError
from tokenmill.frontend import library
from tokenmill.json_config import Config
from tokenmill.models.vision import PROCESSORS
from tokenmill.pipelines.adapters.towers import TOWERS
from tokenmill.pipelines.adapters.vision import VisionAdapter
from tokenmill.pipelines.messages import ImageTile, PipelineConfig
from tokenmill.protocol.handoff import HEADER
from tokenmill.sizing.gpu import Gpu
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms.torch_loading import TorchModels

TILE = ImageTile(media.noise(0, 96, 96).tobytes(), 96, 96)
Q8_0 = ggufs.TYPES.Q8_0


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        config = {"vision_config": {"use_clipped_linears": True}} if family == "gemma4" else {}
        return vision.save(tmp_path_factory.mktemp(family), family, **config)

    return save


@pytest.fixture(scope="module")
def qwen(saved):
    return saved("qwen3_vl")


@pytest.fixture(scope="module")
def _written(qwen, tmp_path_factory):
    return mmprojs.write_model(qwen, tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf")


@pytest.fixture
def model(_written, tmp_path):
    """A GGUF file, alone in its folder."""
    (tmp_path / "models").mkdir()
    return shutil.copy(_written, tmp_path / "models" / _written.name)


def adapter(folder, mmproj=""):
    config = ModelConfig(name="tiny", commit=None, path=str(folder), precision="none")
    return VisionAdapter(PipelineConfig("generate", model=config, threads=1, device="cpu", mmproj=str(mmproj)))


def embeddings(folder, mmproj=""):
    return np.frombuffer(adapter(folder, mmproj).run([TILE], lambda share: None)[0], np.float32)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def named(name):
    return lambda metadata, tensors: metadata.update({"general.name": name})


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_vl"])
def test_an_mmproj_file_gives_the_embeddings_of_the_safetensors(saved, family, tmp_path):
    folder = saved(family)
    expected = embeddings(folder)
    assert relative_error(embeddings(folder, mmprojs.write(folder, tmp_path / "f32")), expected) < 1e-5
    # Q8_0 rounds each matrix by about 0.5%.
    assert 0 < relative_error(embeddings(folder, mmprojs.write(folder, tmp_path / "q8", Q8_0)), expected) < 0.05


def test_gemma_3s_first_mmproj_files_have_the_mlps_names_swapped(saved, tmp_path):
    def swap(metadata, tensors):
        for up in [name for name in tensors if ".ffn_up." in name]:
            down = up.replace("_up", "_down")
            tensors[up], tensors[down] = tensors[down], tensors[up]

    folder = saved("gemma3")
    assert (
        relative_error(embeddings(folder, mmprojs.write(folder, tmp_path / "a", edit=swap)), embeddings(folder)) < 1e-5
    )


def test_a_gguf_model_sees_as_transformers_does_with_the_mmproj_beside_it(qwen, model):
    mmprojs.write(qwen, model.with_name("mmproj-F32.gguf"))
    [result] = SeeingLLM(model).ask(TURNS)
    inputs = vision.their_inputs(qwen, TURNS, size=vision.MMPROJ_QWEN_SIZE)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    [choice] = result.choices
    assert vision.worst_errors(choice, vision.their_logprobs(qwen, inputs, choice.token_ids)).max() <= TOLERANCE


def test_kv_on_disk_is_not_shared_between_mmproj_files(qwen, model, tmp_path):
    exact, rounded = mmprojs.write(qwen, tmp_path / "exact"), mmprojs.write(qwen, tmp_path / "rounded", Q8_0)
    num_cached_tokens = []
    for mmproj in (exact, rounded, exact):
        llm = SeeingLLM(model, mmproj=str(mmproj), kv_disk_path=tmp_path / "kv")
        [result] = llm.ask([{"role": "user", "content": [vision.WIDE, "x"]}])
        num_cached_tokens.append(result.usage.cached_tokens)
        llm.close()
    assert num_cached_tokens[:2] == [0, 0]
    assert num_cached_tokens[2] >= 64


def test_the_fitting_mmproj_is_chosen_among_those_of_other_models(saved, qwen, model):
    assert "no mmproj file beside the model. Download" in prepare(model).vision_support.refusal
    mmprojs.write(saved("gemma3"), model.with_name("mmproj-gemma.gguf"))
    assert "mmproj-gemma.gguf is a tower of gemma3" in prepare(model).vision_support.refusal

    mmprojs.write(qwen, model.with_name("mmproj-Q8_0.gguf"), Q8_0)
    mmprojs.write(qwen, model.with_name("mmproj-F32.gguf"))
    best = mmprojs.write(qwen, model.with_name("tiny.mmproj-f16.gguf"), ggufs.TYPES.F16)
    assert f"Vision tower: {best}" in prepare(model).describe()
    assert prepare(model, mmproj="mmproj-F32.gguf").vision_support.vision.tower.path.name == "mmproj-F32.gguf"

    mmprojs.write(qwen, model.with_name("mmproj-next.gguf"), edit=named("The next release"))
    mmprojs.write_model(qwen, model, "Another")
    assert "Name it with --mmproj" in prepare(model).vision_support.refusal
    mmprojs.write_model(qwen, model, "The next release")
    assert prepare(model).vision_support.vision.tower.path.name == "mmproj-next.gguf"


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"clip.vision.projector_type": "pixtral"}, {}, "projector_type is pixtral; supported: gemma3"),
        ({"clip.vision.projection_dim": 96}, {}, "is for a hidden size of 96, but the model's is 64"),
        ({"clip.use_silu": True}, {}, "clip.use_silu is true"),
        ({}, {"v.class_embd": np.ones(32, np.float32)}, "tensor v.class_embd has no place"),
        ({}, {"v.blk.7.ln1.weight": np.ones(32, np.float32)}, "tensor v.blk.7.ln1.weight has no place"),
        ({}, {"mm.0.bias": np.ones(3, np.float32)}, r"tensor mm.0.bias is \(3,\)"),
    ],
)
def test_a_wrong_mmproj_is_refused_by_name(qwen, model, tmp_path, metadata, tensors, message):
    path = mmprojs.write(qwen, tmp_path / "own", edit=lambda *own: (own[0].update(metadata), own[1].update(tensors)))
    with pytest.raises(CheckpointError, match=f"{path}.*{message}"):
        SeeingLLM(model, mmproj=str(path))


def test_what_is_not_this_models_mmproj_is_refused(saved, qwen, model, tmp_path):
    cut = tmp_path / "cut"
    cut.write_bytes(mmprojs.write(qwen, cut).read_bytes()[:-1000])
    wrong = {
        cut: "is truncated",
        model: "is qwen3vl, so this is not an mmproj file",
        mmprojs.write(saved("qwen3_5"), tmp_path / "newer"): "has 0 DeepStack layers, but the model takes 2",
        tmp_path / "absent": "which --mmproj names",
    }
    for path, message in wrong.items():
        with pytest.raises(CheckpointError, match=f"{path}.*{message}"):
            prepare(model, mmproj=str(path))
    with pytest.raises(SettingsError, match="--mmproj has no effect on safetensors"):
        prepare(qwen, mmproj=str(cut))


def test_only_the_chosen_mmproj_is_downloaded_and_only_for_images(qwen, model, tmp_path, monkeypatch):
    mmprojs.write(qwen, model.with_name("mmproj-F32.gguf"))
    mmprojs.write(qwen, model.with_name("mmproj-F16.gguf"), ggufs.TYPES.F16)
    with hub_in_process(tmp_path, monkeypatch) as hub:
        hub.publish("org/tiny-GGUF", model.parent)
        prepare("org/tiny-GGUF:F32", language_model_only=True)
        assert hub.downloaded == ["tiny-F32.gguf"]
        library.ModelPull("org/tiny-GGUF:F32", None).finish()
        assert prepare("org/tiny-GGUF:F32").vision_support.vision.tower.path.name == "mmproj-F16.gguf"
        assert hub.downloaded == ["tiny-F32.gguf", "mmproj-F16.gguf"]
        assert prepare("org/tiny-GGUF:F32", mmproj="mmproj-F32.gguf").vision_support.vision.tower.path.exists()
        library.remove("org/tiny-GGUF:mmproj-F32.gguf", packed_only=False)
        assert [each.model for each in library.held_models()] == ["org/tiny-GGUF:F32", "org/tiny-GGUF:mmproj-F16.gguf"]


def test_a_cached_model_serves_text_while_the_hub_is_away(qwen, model, tmp_path, monkeypatch):
    mmprojs.write(qwen, model.with_name("mmproj-F32.gguf"))
    with hub_in_process(tmp_path, monkeypatch) as hub:
        hub.publish("org/tiny-GGUF", model.parent)
        hub.publish("org/tiny", qwen)
        prepare("org/tiny-GGUF:F32", language_model_only=True)
        settings = prepare("org/tiny").vision_support.vision.tower.path / "preprocessor_config.json"
        settings.resolve().unlink()
        settings.unlink()
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert "its mmproj file is not downloaded" in prepare("org/tiny-GGUF:F32").vision_support.refusal
        assert "has no preprocessor_config.json" in prepare("org/tiny").vision_support.refusal


def test_a_tower_is_read_from_a_quantized_checkpoint(qwen, tmp_path):
    """Its own matrices may be quantized too."""
    folder = checkpoints.copy(qwen, tmp_path)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("_proj.weight", "blocks.0.attn.qkv.weight"))]:
            scale = tensors[name].float().abs().max() / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = scale
            tensors[name.replace("weight", "input_scale")] = torch.ones(())
        tensors["model.visual.blocks.0.attn.k_scale"] = torch.ones(())

    checkpoints.edit_tensors(folder, quantize)
    checkpoints.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    assert 0 < relative_error(embeddings(folder), embeddings(qwen)) < 0.1
    assert SeeingLLM(folder).ask(TURNS)[0].choices[0].token_ids


def test_a_towers_missing_or_unknown_tensor_is_refused_by_name(qwen, tmp_path):
    folder = checkpoints.copy(qwen, tmp_path)
    name = "model.visual.merger.norm.bias"
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update({f"{name}2": tensors.pop(name)}))
    with pytest.raises(CheckpointError, match=f"{name}2 has no place in the vision tower"):
        adapter(folder)
    checkpoints.edit_tensors(folder, lambda tensors: tensors.pop(f"{name}2"))
    with pytest.raises(CheckpointError, match=r"visual\.merger\.norm\.bias is missing.*--language-model-only"):
        adapter(folder)


def test_the_tower_is_in_the_memory_plan_unless_text_alone_is_served(saved, qwen, tmp_path, monkeypatch):
    memory = {"max_memory_bytes": "2GiB"}
    whole, text = prepare(qwen, **memory), prepare(qwen, language_model_only=True, **memory)
    assert whole.plan.overhead - text.plan.overhead == whole.vision_support.num_bytes > 1 << 30
    with pytest.raises(SettingsError, match=r"For text alone, --language-model-only saves 1\.3 GiB"):
        prepare(qwen, max_memory_bytes="1GiB")

    stripped = checkpoints.copy(qwen, tmp_path)
    checkpoints.edit_tensors(
        stripped, lambda tensors: [tensors.pop(each) for each in list(tensors) if "visual" in each]
    )
    assert "the checkpoint has no vision tower" in prepare(stripped).vision_support.refusal
    assert prepare(stripped, **memory).plan.overhead == text.plan.overhead
    assert (
        "Raise --max-num-batched-tokens to at least 36"
        in prepare(saved("gemma3"), max_num_batched_tokens=35).vision_support.refusal
    )

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "torch" else find_spec(name, *rest)
    )
    assert 'Images: refused, as they need the media extra: pip install ".[media]"' in prepare(qwen).describe()
    assert prepare(qwen, **memory).plan.overhead == text.plan.overhead


def test_on_a_gpu_the_kv_cache_leaves_room_for_the_tower(qwen, monkeypatch):
    monkeypatch.setattr("tokenmill.worker.platforms.torch._usable_gpu", lambda: Gpu("H100", (9, 0), 80 << 30))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (60 << 30, 80 << 30))
    program = SimpleNamespace(run=lambda step: None, cache=SimpleNamespace(block_bytes=1 << 20))

    def kv_bytes(model):
        """As planned, and as measured by the engine."""
        runner = object.__new__(TorchModels)
        runner._tp_group, runner._config, runner._free_bytes_at_start = None, model.engine_config, 79 << 30
        runner.drafter = None
        return np.array([model.plan.kv, runner._profile_memory(lambda _: [program], 0.9).blocks << 20])

    whole, text = prepare(qwen), prepare(qwen, language_model_only=True)
    expected = (512 << 20) + whole.vision_support.vision.processor.tower_bytes // 2
    np.testing.assert_allclose(kv_bytes(text) - kv_bytes(whole), expected, atol=1 << 20)
    assert whole.plan.weights == text.plan.weights


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gemma4_unified", "qwen3_vl"])
def test_a_towers_size_is_known_from_its_config(family):
    config = transformers.AutoConfig.for_model(family, vision_config={})
    with torch.device("meta"):
        expected = sum(each.numel() for each in TOWERS[family](config).parameters())
    processor = PROCESSORS[family].read(Config(config.to_dict(), ""), Config({"patch_size": 16}, ""))
    assert processor.tower.num_parameters == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gemma3", {"max_image_tokens": 70}, "--max-image-tokens has no effect on this model"),
        ("gemma4", {"max_image_tokens": 100}, "should be 70, 140, 280, 560 or 1120"),
        ("gemma4", {"max_image_tokens": 560}, "Raise --max-num-batched-tokens to at least 560"),
        ("qwen3_vl", {"max_image_edge": 512}, "Use --max-image-tokens"),
        ("qwen3_vl", {"video_frames": 2}, "--video-frames has no effect"),
        ("qwen3_vl", {"language_model_only": True, "max_images": 2}, "--max-images has no effect"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(saved, family, settings, message):
    with pytest.raises(SettingsError, match=message):
        prepare(saved(family), **settings)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3", "do_pan_and_scan", True),
        ("gemma4", "pooling_kernel_size", 2),
        ("gemma4", "max_soft_tokens", 100),
        ("qwen3_vl", "merge_size", 1),
        ("qwen3_vl", "image_std", [1, 0, 1]),
        ("qwen3_vl", "image_mean", [1, 1]),
        ("qwen3_vl", "resample", 9),
    ],
)
def test_an_image_processors_key_is_refused_unless_text_alone_is_served(saved, family, key, value, tmp_path):
    folder = checkpoints.copy(saved(family), tmp_path)
    checkpoints.edit_json(folder / "preprocessor_config.json", **{key: value})
    with pytest.raises(CheckpointError, match=f"preprocessor_config.json: {key} .*--language-model-only"):
        prepare(folder)
    assert prepare(folder, language_model_only=True).vision_support.vision is None


def test_gemma_3_sees_the_same_with_no_token_for_an_images_rows(saved, tmp_path):
    """As in GGUF files whose vocabulary ends before <image_soft_token>."""
    folder = checkpoints.copy(saved("gemma3"), tmp_path)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<image_soft_token>", "<unused>"))
    assert SeeingLLM(folder).ask(TURNS)[0].choices == SeeingLLM(saved("gemma3")).ask(TURNS)[0].choices


def in_each_api(image):
    url = vision.image_part(image)["image_url"]["url"]
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts = {
        CHAT: ("messages", vision.image_part(image)),
        RESPONSES: ("input", {"type": "input_image", "image_url": url}),
        MESSAGES: ("messages", {"type": "image", "source": source}),
    }
    limits = {RESPONSES: "max_output_tokens"}
    return {
        route: {field: [{"role": "user", "content": [part]}], limits.get(route, "max_tokens"): 1}
        for route, (field, part) in parts.items()
    }


def test_a_server_with_no_mmproj_serves_text_and_each_api_says_what_to_download(model, serve):
    server = serve(model=model)
    assert server.chat("hello", max_tokens=1).status == 200
    for route, body in in_each_api(vision.SMALL).items():
        reply = server.request(route, body)
        assert reply.status == 400
        assert "content[0]" in reply.json["error"]["message"]
        assert "Download this model's mmproj file" in reply.json["error"]["message"]


def test_servers_see_in_each_api_and_hand_an_images_kv_over(saved, serve):
    folder = saved("qwen3_5")
    flags = ["--kv-transfer-key", "a key that both roles have", "--quantization", "none", "--threads", 1]
    prefill, decode = (serve("--role", role, *flags, model=folder) for role in ("prefill", "decode"))
    body = {"messages": vision.as_sent(TURNS), "temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": True}
    reply = decode.request(CHAT, body | prefill.request(CHAT, body, {HEADER: "1"}).json).json
    assert decode.request(f"/v1/requests/{reply['id']}").json["transfer"]["outcome"] == "pulled"

    [expected] = SeeingLLM(folder).ask(TURNS)
    assert decode.request("/tokenize", {"messages": body["messages"]}).json["tokens"] == expected.prompt_token_ids
    logprobs = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
    assert logprobs == pytest.approx([each.logprob for each in expected.choices[0].logprobs], abs=1e-3)
    for route, asked in in_each_api(vision.WIDE).items():
        reply = decode.request(route, asked)
        assert reply.status == 200, json.dumps(reply.json)
        assert decode.log_line(reply.headers["X-Request-Id"])["images"] == 1
