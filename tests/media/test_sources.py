"""Which files of a Hub repository are fetched for each kind of model."""

import json

import pytest
from support import checkpoints, media
from support.hub import hub_in_process

from tokenmill.checkpoint.source import Source
from tokenmill.checkpoint.tasks import task_of
from tokenmill.errors import CheckpointError
from tokenmill.frontend.library import ModelPull, held_models, remove


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_in_process(tmp_path, monkeypatch) as running:
        yield running


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content if content is not None else {"file": name}))
    return folder


def test_one_voice_is_fetched_pinned_listed_and_removed_alone(hub, tmp_path):
    names = [f"en/{voice}/en_US-{voice}-low.onnx{end}" for voice in ("a", "b") for end in ("", ".json")]
    hub.publish("org/voices", write(tmp_path / "voices", dict.fromkeys(names)))
    with pytest.raises(CheckpointError, match=r"holds voices: en_US-a-low, en_US-b-low\. Name one"):
        Source("org/voices", None)
    with pytest.raises(CheckpointError, match="Did you mean en_US-b-low"):
        Source("org/voices:en_US-b-lo", None)
    for voice in "ab":
        ModelPull(f"org/voices:en_US-{voice}-low", None).finish()
        assert sorted(hub.downloaded) == names[: 2 + 2 * (voice == "b")]
    assert remove("org/voices:en_US-a-low", False) > 0
    assert [(each.model, bool(each.pinned)) for each in held_models()] == [("org/voices:en_US-b-low", True)]
    assert task_of(Source("org/voices:en_US-b-low", None).checkpoint) == "speak"


def test_a_diffusion_model_is_fetched_without_its_other_copies(hub, tmp_path):
    index = {"_class_name": "AnyPipeline", "unet": ["diffusers", "UNet3DConditionModel"], "checker": [None, None]}
    wanted = ["unet/config.json", "unet/diffusion_pytorch_model.safetensors"]
    spare = ["whole.safetensors", "checker/model.safetensors", "unet/diffusion_pytorch_model.bin"]
    spare += [f"unet/diffusion_pytorch_model.{variant}.safetensors" for variant in ("fp16", "non_ema")]
    hub.publish("org/paint", write(tmp_path / "paint", {"model_index.json": index, **dict.fromkeys(wanted + spare)}))
    (source := Source("org/paint", None)).fetch_weights()
    assert sorted(hub.downloaded) == ["model_index.json", *wanted]
    assert task_of(source.checkpoint) == "video"


def test_an_embedder_that_cannot_be_served_is_refused_before_its_weights_download(hub, tmp_path):
    checkpoints.edit_json(media.save_pooled(tmp_path / "model") / "config.json", hidden_act="mish")
    hub.publish("org/embed", tmp_path / "model")
    with pytest.raises(CheckpointError, match="hidden_act"):
        ModelPull("org/embed", None)
    assert "model.safetensors" not in hub.downloaded
