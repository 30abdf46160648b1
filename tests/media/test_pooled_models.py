"""Each family of embedder and classifier on tiny random weights, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import checkpoints, media

from tokenmill import LLM
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.checkpoint.source import Source
from tokenmill.checkpoint.tasks import task_of
from tokenmill.errors import CheckpointError, InvalidRequestError, SettingsError
from tokenmill.pipelines.messages import TextInput
from tokenmill.pipelines.pooled import PooledPipeline, compute, limits_for
from tokenmill.pipelines.setup import PipelineSetup
from tokenmill.settings import ServeSettings

TEXTS = ["hello", "The quick brown fox jumps over the lazy dog. " * 9, "", "if x: return 你好 </s> y"]
FAMILIES = ["bert", "distilbert", "roberta", "xlm-roberta", "camembert", "llama", "qwen3"]


def set_up(folder, **given):
    settings = ServeSettings.parse({"model": folder, "quantization": "none", "threads": 1} | given)
    source = Source(settings.model, None)
    return PipelineSetup(settings, source, task_of(source.checkpoint, settings.convert))


def pairs(passages, query, texts, limit, truncates, prompt=""):
    queries = list(passages.read([query], "query", limit, prompt))
    return passages.frame_pairs(queries, passages.read(texts, "documents", limit, ""), "documents", limit, truncates)


def vectors(setup, texts, query=None, limit=None, prompt=None):
    prompt = setup.passages.prompt(prompt)
    options = limit or setup.config.context, bool(limit), prompt
    if query is None:
        passages = setup.passages.encode(texts, "input", *options)
    else:
        passages = pairs(setup.passages, query, texts, *options)
    rows = PooledPipeline(setup.config, lambda _: None).run([TextInput(*each[:2]) for each in passages], lambda _: None)
    return np.stack([np.frombuffer(row, np.float32) for row in rows])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_of_pairs_matches_transformers(family, tmp_path):
    setup = set_up(folder := media.save_pooled(tmp_path, family, labels=3))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [text for text in TEXTS if text]
    with torch.no_grad():
        expected = [model(**tokenizer("a question", text, return_tensors="pt")).logits[0] for text in texts]
    assert setup.task == "classify"
    np.testing.assert_allclose(vectors(setup, texts, "a question"), np.stack(expected), atol=5e-3)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "mean"),
        ("bert", ("cls", "max", "weightedmean")),
        ("roberta", "mean_sqrt_len_tokens"),
        ("distilbert", "cls"),
        ("qwen3", "lasttoken"),
        ("lfm2", "mean"),
        ("qwen3_5_text", "mean"),
    ],
)
def test_an_embedder_follows_its_own_modules_and_prompts(family, mode, tmp_path):
    steps = [modules.Transformer(str(media.save_pooled(tmp_path / "base", family))), modules.Pooling(48, mode)]
    steps += [modules.Dense(steps[1].pooling_output_dimension, 20)] * (family == "bert")
    prompts = {"query": "ask: ", "document": "tell: "}
    oracle = SentenceTransformer(modules=steps, prompts=prompts, default_prompt_name="document", device="cpu")
    oracle.save(str(folder := tmp_path / "model"), create_model_card=False)
    setup = set_up(folder)
    assert (setup.task, setup.config.context, setup.pooled.pooling.normalized) == ("embed", 300, False)
    for name in (None, "query"):
        expected = oracle.encode(TEXTS, prompt_name=name, batch_size=1)
        np.testing.assert_allclose(vectors(setup, TEXTS, prompt=name), expected, atol=5e-3, rtol=2e-3)
    with pytest.raises(InvalidRequestError, match="it has document, query"):
        setup.passages.prompt("other")


def test_any_language_model_can_be_converted_and_gives_its_last_hidden_state(tiny):
    setup = set_up(tiny, convert="embed")
    tokens = transformers.AutoTokenizer.from_pretrained(tiny)(TEXTS[1], return_tensors="pt").input_ids
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(tiny, dtype=torch.float32)(tokens).last_hidden_state[0, -1]
    np.testing.assert_allclose(vectors(setup, TEXTS)[1], expected, atol=5e-3)
    assert setup.pooled.pooling.normalized


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_the_reference_backend_runs_the_same_definition(family, tmp_path):
    setup, backend = set_up(media.save_pooled(tmp_path, family), convert="embed"), ReferenceBackend()
    built = setup.pooled.build(setup.checkpoint.weights(), backend, 300)
    texts = [TextInput(*each[:2]) for each in setup.passages.encode(TEXTS, "input", 300, False)]
    expected = compute(
        backend.compile(built.forward, limits_for(setup.pooled.architecture, 300, 512, 8)), built, 48, texts
    )
    np.testing.assert_allclose(vectors(setup, TEXTS), np.stack(expected), atol=3e-3)


@pytest.mark.parametrize("limit", [5, 6, 20, 21, 60])
def test_pairs_are_cut_as_transformers_cuts_them(limit, tmp_path):
    passages = set_up(folder := media.save_pooled(tmp_path, labels=1)).passages
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [" ".join(["fox"] * count) for count in (1, 8, 9, 40, 41)]
    for query in texts:
        for text, ours in zip(texts, pairs(passages, query, texts, limit, True), strict=True):
            theirs = tokenizer(query, text, truncation=True, max_length=limit)
            assert (ours.tokens, ours.second) == (theirs.input_ids, theirs.token_type_ids.count(0))


def test_a_plain_vocabulary_stands_in_for_a_tokenizer_file(tmp_path):
    (media.save_pooled(tmp_path) / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", "hell", "##o"]))
    assert set_up(tmp_path).passages.encode(["HELLO x"], "input", 9, False)[0].tokens == [1, 3, 4, 0, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type is 'relative_key'"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"is_decoder": True}, "is_decoder"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "never run"),
        ({"num_hidden_layers": 1}, "has no place in the model"),
        ({"num_hidden_layers": 3}, "encoder.layer.2.* is missing"),
        ({"model_type": "mpnet"}, "'mpnet'; supported: bert"),
    ],
)
def test_a_model_that_would_be_run_wrongly_is_refused(change, message, tmp_path):
    checkpoints.edit_json(media.save_pooled(tmp_path) / "config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        set_up(tmp_path, convert="embed")


@pytest.mark.parametrize(
    ("modules_file", "message"),
    [
        ([{"type": "a.Transformer"}, {"type": "a.LSTM", "path": "1"}], "has the modules Transformer, LSTM"),
        ([{"type": "a.Transformer"}, {"type": "a.Pooling", "path": "../x"}], "not a folder beside it"),
        ({"type": 1}, "list of JSON objects"),
    ],
)
def test_unknown_modules_are_refused(modules_file, message, tmp_path):
    (media.save_pooled(tmp_path) / "modules.json").write_text(json.dumps(modules_file))
    with pytest.raises(CheckpointError, match=message):
        set_up(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculate": "ngram"}, "--speculate has no effect on an embedding model"),
        ({"max_images": 3}, "--max-images has no effect"),
        ({"device": "cuda"}, "runs on the CPU only"),
        ({"max_model_len": 400}, "supports 320 tokens"),
        ({"max_memory_bytes": "100MiB"}, "needs about"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(settings, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        set_up(media.save_pooled(tmp_path), **settings)


def test_the_python_api_says_what_a_model_is_if_it_cannot_generate(tmp_path):
    with pytest.raises(CheckpointError, match="is a reranker, not a language model"):
        LLM(media.save_pooled(tmp_path, labels=1))


def test_a_decoders_head_reads_the_last_token_that_is_not_padding(tmp_path):
    folder = media.save_pooled(tmp_path, "llama", labels=2, pad_token_id=1)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("hello", return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**tokens).logits
    np.testing.assert_allclose(vectors(set_up(folder), ["hello"]), expected, atol=5e-3)


@pytest.mark.parametrize(
    "saved",
    [{"modality_config": {"message": {}}}, {"processing_kwargs": {"text": {}}}, {"transformer_task": "fill-mask"}],
)
def test_an_embedder_that_is_fed_in_another_way_is_refused(saved, tmp_path):
    (media.save_pooled(tmp_path, "qwen3") / "sentence_bert_config.json").write_text(json.dumps(saved))
    with pytest.raises(CheckpointError, match=next(iter(saved))):
        set_up(tmp_path, convert="embed")
