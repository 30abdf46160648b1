"""Tiny random models for work other than text, and files to send them."""

import base64
import io
import json

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, processors

from support import checkpoints
from tokenmill.checkpoint.source import Source
from tokenmill.errors import CheckpointError
from tokenmill.models.vision.smolvlm import SmolVlmProcessor

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SEER, LISTENER = "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices:en_US-ljspeech-medium"

_SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3}
_SEEING_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def from_hub(name):
    """The folder, with what `serve` itself would fetch."""
    try:
        (source := Source(name, None)).fetch_weights()
    except CheckpointError as error:
        pytest.skip(f"{name} is out of reach: {error}")
    return source.folder


def _sharpen(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name.lower() and "weight" in name), std=0.15)
    return model


def _tokenizer(inner, **names):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", pad_token="<|turn|>", **names
    )


def save_pooled(folder, family="bert", labels=0, **config):
    """An encoder or a decoder with no head, or with one for `labels`."""
    sizes = _SIZES | {"vocab_size": checkpoints.VOCABULARY, "max_position_embeddings": 320, "pad_token_id": 2}
    if family == "distilbert":
        sizes |= {"hidden_dim": sizes.pop("intermediate_size")}
    if family in ("llama", "qwen3", "lfm2", "qwen3_5_text"):
        sizes |= {"head_dim": 16, "num_key_value_heads": 1}
    if family == "qwen3_5_text":
        sizes |= {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
        sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    if family == "lfm2":
        sizes |= {"num_hidden_layers": 4, "full_attn_idxs": [1, 2], "block_auto_adjust_ff_dim": False}
    config = transformers.AutoConfig.for_model(family, **sizes | config, **{"num_labels": labels} if labels else {})
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    _sharpen(kind.from_config(config)).save_pretrained(folder)
    inner, second = checkpoints.byte_level(), int(family == "bert")
    inner.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", f"<s> $A </s> $B:{second} </s>:{second}", [("<s>", 0), ("</s>", 1)]
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * second]
    _tokenizer(inner, model_max_length=300, model_input_names=names).save_pretrained(folder)
    return folder


def save_seer(folder, family="idefics3"):
    """Tiles of 32 pixels, up to three by three, and 4 tokens each."""
    inner = checkpoints.byte_level()
    inner.post_processor = processors.ByteLevel()
    inner.add_special_tokens([*SmolVlmProcessor.markers, "<end_of_utterance>"])
    text = _SIZES | {"model_type": "llama", "vocab_size": checkpoints.VOCABULARY, "head_dim": 16, "pad_token_id": 2}
    tower = _SIZES | {"image_size": 32, "patch_size": 8}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, image_token_id=inner.token_to_id("<image>"), pad_token_id=2
    )
    _sharpen(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    images = transformers.Idefics3ImageProcessorPil(**sizes)
    transformers.Idefics3Processor(images, _tokenizer(inner), 4, _SEEING_TEMPLATE).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    return folder


def save_diffusion(folder, moving=False):
    import diffusers

    torch.manual_seed(0)
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    text = transformers.CLIPTextConfig(
        **_SIZES, vocab_size=checkpoints.VOCABULARY, max_position_embeddings=32, bos_token_id=0, eos_token_id=1
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        cross_attention_dim=48,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        **blocks,
    )
    parts = {
        "vae": diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **blocks
        ),
        "text_encoder": transformers.CLIPTextModel(text),
        "tokenizer": _tokenizer(Tokenizer.from_str(checkpoints.byte_level().to_str()), model_max_length=32),
        "unet": unet,
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
    }
    if moving:
        motion = diffusers.MotionAdapter(
            block_out_channels=(8, 16),
            motion_layers_per_block=1,
            motion_norm_num_groups=4,
            motion_num_attention_heads=2,
        )
        pipeline = diffusers.AnimateDiffPipeline(**parts, motion_adapter=motion)
    else:
        unused = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        pipeline = diffusers.StableDiffusionPipeline(**parts, **unused)
    pipeline.save_pretrained(folder)
    return folder


def noise(seed, width=60, height=40):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def image_file(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def audio_file(samples, rate, kind="wav", codec="pcm_s16le", to_rate=None, layout="mono", **options):
    with av.open(file := io.BytesIO(), "w", kind, container_options=options) as container:
        stream = container.add_stream(codec, to_rate or rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.int16)[None], "s16", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def video_file(images, kind="mp4", codec="h264", **options):
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, 10, options)
        stream.width, stream.height = images[0].size
        for image in [*map(av.VideoFrame.from_image, images), None]:
            container.mux(stream.encode(image))
    return file.getvalue()


def form(**fields):
    """A body and its headers. Bytes are sent as files."""
    parts = [
        f'--cut\r\nContent-Disposition: form-data; name="{name}"'.encode()
        + (b'; filename="f"\r\n\r\n' + value if isinstance(value, bytes) else f"\r\n\r\n{value}".encode())
        for name, value in fields.items()
    ]
    return b"\r\n".join([*parts, b"--cut--\r\n"]), {"Content-Type": "multipart/form-data; boundary=cut"}
