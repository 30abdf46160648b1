"""Each key of an encoder's config, of sentence-transformers' modules and of an image processor: honoured or refused."""

import inspect
import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import checkpoints, media
from support.config_keys import keys_of, write_model
from support.programs import random_tokens

from tokenmill import CheckpointError
from tokenmill.backends.cpu import CpuBackend, instruction_sets
from tokenmill.checkpoint import open_checkpoint
from tokenmill.checkpoint.tasks import ENCODERS, task_of
from tokenmill.checkpoint.towers import FolderTower
from tokenmill.models.pooled import read_pooled
from tokenmill.models.vision import read_processor
from tokenmill.pipelines.messages import TextInput
from tokenmill.pipelines.pooled import compute, limits_for
from tokenmill.text.passages import Passages

TOKENS = random_tokens(60, vocabulary=96)
SIZES = {"vocab_size": 96, "max_position_embeddings": 160, "architectures": ["AnyForSequenceClassification"]}
BERT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DISTILBERT = {"dim": 32, "hidden_dim": 32, "n_layers": 2, "n_heads": 2}

# Each is tried on every encoder, since another family's key must have no effect.
CASES = {
    "vocab_size": 100,
    "max_position_embeddings": 70,
    "hidden_size": 64,
    "dim": 64,
    "intermediate_size": 48,
    "hidden_dim": 48,
    "num_hidden_layers": 1,
    "n_layers": 1,
    "num_attention_heads": 1,
    "n_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "embedding_size": 16,
    "hidden_act": "silu",
    "activation": "silu",
    "layer_norm_eps": 0.1,
    "type_vocab_size": 1,
    "pad_token_id": TOKENS[3],
    "sinusoidal_pos_embds": True,
    "tie_word_embeddings": False,
    "num_labels": 3,
    "id2label": {"0": "only"},
    "problem_type": "regression",
    "architectures": ["OtherForSequenceClassification"],
    "is_encoder_decoder": True,
    "sliding_window": 8,
    "rope_theta": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
REFUSED = {
    "is_decoder": True,
    "is_causal": True,
    "per_layer_config": {"1": {"layer_norm_eps": 0.1}},
    "position_embedding_type": "relative_key",
}
# transformers allows it only with is_decoder.
UNREACHABLE = {"add_cross_attention"}
# transformers' code for these is RoBERTa's.
COPIES = ("camembert", "xlm-roberta")


def values_of(family, **changes):
    return {"model_type": family} | SIZES | (DISTILBERT if family == "distilbert" else BERT) | changes


def outputs(folder, texts):
    checkpoint = open_checkpoint(folder)
    model = read_pooled(checkpoint, task_of(checkpoint))
    backend = CpuBackend("none", 1, instruction_sets()[0])
    built = model.build(checkpoint.weights(), backend, 64)
    program = backend.compile(built.forward, limits_for(model.architecture, 64, 256, 4))
    return np.stack(
        compute(program, built, model.architecture.hidden_size, [TextInput(text, len(text)) for text in texts])
    )


@pytest.mark.parametrize("family", ENCODERS)
def test_every_key_that_transformers_reads_has_a_case(family):
    assert keys_of(family) - CASES.keys() - REFUSED.keys() - UNREACHABLE == set()


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
@pytest.mark.parametrize(
    ("family", "key"),
    [(family, key) for family in ENCODERS for key in CASES if family not in COPIES or key == "pad_token_id"],
)
def test_an_encoders_key_is_honoured(family, key, tmp_path):
    values = values_of(family, **{key: CASES[key]})
    model = write_model(tmp_path, values, transformers.AutoModelForSequenceClassification)
    texts = [TOKENS[:6], TOKENS]
    with torch.no_grad():
        expected = [model(torch.tensor([text])).logits[0] for text in texts]
    np.testing.assert_allclose(outputs(tmp_path, texts), np.stack(expected), atol=1e-3)


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("key", REFUSED)
def test_an_encoders_key_is_refused(family, key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(values_of(family, **{key: REFUSED[key]})))
    with pytest.raises(CheckpointError, match=f"config.json: {key} "):
        read_pooled(open_checkpoint(tmp_path), "classify")


TRANSFORMER, POOLING = "sentence_bert_config.json", "1_Pooling/config.json"
DENSE, NORMALIZE = "2_Dense/config.json", "3_Normalize/config.json"
MODULES = {TRANSFORMER: modules.Transformer, POOLING: modules.Pooling, DENSE: modules.Dense}
MODULES |= {NORMALIZE: modules.Normalize}
HONOURED_BY_MODULES = {
    (TRANSFORMER, "do_lower_case"): True,
    (TRANSFORMER, "max_seq_length"): 40,
    (TRANSFORMER, "unpad_inputs"): False,
    (TRANSFORMER, "model_args"): {"trust_remote_code": True},
    (POOLING, "pooling_mode"): "max",
    (DENSE, "activation_function"): "torch.nn.modules.activation.ReLU",
}
REFUSED_BY_MODULES = {
    (TRANSFORMER, "transformer_task"): "fill-mask",
    (TRANSFORMER, "modality_config"): {"message": {}},
    (TRANSFORMER, "module_output_name"): "other",
    (TRANSFORMER, "processing_kwargs"): {"text": {"max_length": 4}},
    (TRANSFORMER, "query_length"): 4,
    (TRANSFORMER, "document_length"): 4,
    (TRANSFORMER, "query_expansion"): {"length": 4},
    (TRANSFORMER, "config_kwargs"): {"layer_norm_eps": 0.1},
    (TRANSFORMER, "config_args"): {"layer_norm_eps": 0.1},
    (TRANSFORMER, "model_kwargs"): {"is_decoder": True},
    (TRANSFORMER, "processor_kwargs"): {"add_eos_token": True},
    (TRANSFORMER, "tokenizer_args"): {"add_eos_token": True},
    (TRANSFORMER, "tokenizer_name_or_path"): "other/tokenizer",
    (POOLING, "include_prompt"): False,
    (DENSE, "use_residual"): True,
    (DENSE, "module_input_name"): "token_embeddings",
    (DENSE, "module_output_name"): "scores",
    (NORMALIZE, "module_input_name"): "token_embeddings",
    (NORMALIZE, "module_output_name"): "other",
}
# The tensors must agree with these, or they are never saved.
MODULE_KEYS_WITHOUT_EFFECT = {"embedding_dimension", "in_features", "out_features", "bias"}
MODULE_KEYS_WITHOUT_EFFECT |= {"init_weight", "init_bias", "backend", "model_name_or_path"}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    base = media.save_pooled(tmp_path_factory.mktemp("base"))
    steps = [modules.Transformer(str(base)), modules.Pooling(48), modules.Dense(48, 20), modules.Normalize()]
    folder = tmp_path_factory.mktemp("embedder")
    SentenceTransformer(modules=steps, device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize("file", MODULES)
def test_every_argument_of_a_module_has_a_case(file):
    covered = {key for own, key in HONOURED_BY_MODULES | REFUSED_BY_MODULES if own == file}
    assert inspect.signature(MODULES[file]).parameters.keys() - covered - MODULE_KEYS_WITHOUT_EFFECT == set()


@pytest.mark.parametrize(("file", "key"), HONOURED_BY_MODULES)
def test_a_modules_key_is_honoured(embedder, tmp_path, file, key):
    folder = checkpoints.copy(embedder, tmp_path)
    checkpoints.edit_json(folder / file, **{key: HONOURED_BY_MODULES[file, key]})
    oracle = SentenceTransformer(str(folder), device="cpu")
    passages = Passages(open_checkpoint(folder))
    texts = ["Hello", "The Quick brown fox jumps over the lazy dog"]
    vectors = outputs(folder, [each.tokens for each in passages.encode(texts, "input", 64, False)])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert passages.longest == oracle.max_seq_length
    np.testing.assert_allclose(vectors, oracle.encode(texts, batch_size=1), atol=1e-3)


@pytest.mark.parametrize(("file", "key"), REFUSED_BY_MODULES)
def test_a_modules_key_is_refused(embedder, tmp_path, file, key):
    folder = checkpoints.copy(embedder, tmp_path)
    checkpoints.edit_json(folder / file, **{key: REFUSED_BY_MODULES[file, key]})
    checkpoint = open_checkpoint(folder)

    def read():
        read_pooled(checkpoint, "embed")
        Passages(checkpoint)

    with pytest.raises(CheckpointError, match=f"{file}: {key}"):
        read()


def test_a_reranker_with_modules_after_its_head_is_refused(embedder, tmp_path):
    folder = media.save_pooled(tmp_path, labels=1)
    (folder / "modules.json").write_bytes((embedder / "modules.json").read_bytes())
    with pytest.raises(CheckpointError, match="a Transformer alone"):
        read_pooled(open_checkpoint(folder), "rerank")


@pytest.mark.parametrize(
    ("key", "value"), [("do_resize", False), ("do_rescale", False), ("do_normalize", False), ("rescale_factor", 1.0)]
)
def test_an_image_processors_key_is_refused(tmp_path, key, value):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "idefics3"}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(CheckpointError, match=f"preprocessor_config.json: {key} "):
        read_processor(FolderTower(open_checkpoint(tmp_path)))


def test_an_image_processor_has_transformers_defaults(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "idefics3", "vision_config": {"image_size": 512}}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"max_image_size": {"longest_edge": 512}}))
    ours = read_processor(FolderTower(open_checkpoint(tmp_path)))
    theirs = transformers.Idefics3ImageProcessorPil()
    assert ours.longest_edge == theirs.size["longest_edge"]
    assert (ours.splits, ours.pixels.resample) == (theirs.do_image_splitting, theirs.resample)
