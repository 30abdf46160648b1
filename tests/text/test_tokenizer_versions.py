"""A plain install gets tokenizers 1, and one beside transformers gets tokenizers 0. Both must give the same tokens."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import checkpoints, ggufs, media

# The Makefile installs it here.
VERSION_1 = Path(sys.prefix) / "tokenizers-1"
SCRIPT = Path(__file__).parents[1] / "support" / "tokenize_each.py"


def tokenized(models, **env):
    done = subprocess.run([sys.executable, "-P", SCRIPT, "300", *models], env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def check_same(*models):
    old = tokenized(models)
    new = tokenized(models, PYTHONPATH=str(VERSION_1))
    assert (old["version"][:2], new["version"][:2]) == ("0.", "1.")
    for model in models:
        assert new["results"][model] == old["results"][model], model


def test_each_kind_of_tokenizer(tiny, tiny_sentencepiece, tmp_path):
    ggufs.write(tiny, tmp_path / "bytes.gguf")
    ggufs.write(tiny_sentencepiece, tmp_path / "pieces.gguf")
    declared = checkpoints.copy(tiny, tmp_path)
    size = len(json.loads((tiny / "tokenizer.json").read_text())["model"]["vocab"])
    added = {str(size): {"content": "<think>"}, str(size + 1): {"content": "<mask>", "special": True, "lstrip": True}}
    checkpoints.edit_json(declared / "tokenizer_config.json", added_tokens_decoder=added)
    embedder = media.save_pooled(tmp_path / "embedder")
    wordpiece = media.save_pooled(tmp_path / "wordpiece")
    (wordpiece / "tokenizer.json").unlink()
    (wordpiece / "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", "a", "hell", "##o", "e", "鬱"]))
    decoders = (tiny, tiny_sentencepiece, declared, tmp_path / "bytes.gguf", tmp_path / "pieces.gguf")
    check_same(*(f"decoder={path}" for path in decoders), f"embedder={embedder}", f"embedder={wordpiece}")


def test_the_rules_of_gguf_vocabularies_hold_under_version_1():
    tests = Path(__file__).with_name("test_gguf_vocabularies.py")
    command = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-q", tests]
    assert VERSION_1.is_dir()
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(VERSION_1)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_real_tokenizers():
    decoder = media.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    check_same(f"decoder={decoder}", f"embedder={media.from_hub(media.EMBEDDER)}")
