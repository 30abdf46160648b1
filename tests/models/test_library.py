"""`tokenmill pull` and `tokenmill models`, against a Hub on loopback."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import checkpoints, ggufs
from support.hub import Hub

CARD = "---\nlicense: other\nlicense_name: tiny-1.0\nlicense_link: LICENSE\n---\nA model."


@pytest.fixture
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture
def env(hub, tmp_path):
    folders = {"HF_HOME": "hf", "HF_HUB_CACHE": "hf/hub", "XDG_CACHE_HOME": "cache"}
    return {name: str(tmp_path / each) for name, each in folders.items()} | {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
    }


@pytest.fixture
def run(env):
    def run(*arguments, fails=False, **more):
        command = [sys.executable, "-P", "-m", "tokenmill", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env | more, timeout=120)
        assert (bool(done.returncode), "Traceback" in done.stderr) == (fails, False), done.stderr
        return done.stderr if fails else done.stdout

    return run


@pytest.fixture
def folder(tiny, tmp_path):
    (folder := checkpoints.copy(tiny, tmp_path)).joinpath("README.md").write_text(CARD)
    return folder


def listed(run):
    return {each.pop("model"): each for each in json.loads(run("models", "--json", "-"))["models"]}


def test_pull_pins_a_commit_until_the_next_pull(hub, run, env, folder, serve):
    first = hub.publish("org/tiny", folder)
    assert "No model" in run("models")
    output = run("pull", "org/tiny")
    assert "Licence: tiny-1.0 (LICENSE)" in output
    assert first in output

    checkpoints.edit_json(folder / "config.json", max_position_embeddings=512)
    second = hub.publish("org/tiny", folder)
    script = "import huggingface_hub; huggingface_hub.snapshot_download('org/tiny')"
    subprocess.run([sys.executable, "-c", script], env=os.environ | env, check=True)
    assert "1,024 tokens of context" in serve(model="org/tiny", env=env | {"HF_HUB_OFFLINE": "1"}).stderr
    assert "cannot be asked" in run("pull", "org/tiny", fails=True, HF_HUB_OFFLINE="1")
    assert second in run("pull", "org/tiny")
    assert "512 tokens of context" in serve(model="org/tiny", env=env).stderr
    assert first in run("pull", "org/tiny", "--revision", first)

    held = listed(run)["org/tiny"]
    assert (held["pinned"], len(held["packed"])) == (first, 2)
    run("models", "rm", "org/tiny", "--packed-only")
    assert listed(run)["org/tiny"] == held | {"packed": [], "packed_bytes": 0}
    run("models", "rm", "org/tiny")
    assert not listed(run)
    assert "Nothing is cached" in run("models", "rm", "org/tiny", fails=True)


def test_one_gguf_model_of_a_repository_is_fetched_served_and_removed(hub, run, env, tiny, tmp_path, serve):
    (files := tmp_path / "files" / "F16").mkdir(parents=True)
    ggufs.write(tiny, files / "tiny-F16.gguf", ggufs.TYPES.F16, split_max_tensors=12)
    ggufs.write(tiny, files.parent / "tiny.bf16.gguf", ggufs.TYPES.BF16, lambda out: out.add_license("mit"))
    (files.parent / "mmproj-F16.gguf").write_bytes(b"GGUF")
    hub.publish("org/tiny-GGUF", files.parent)
    assert "F16, bf16. Name one, as in org/tiny-GGUF:F16" in run("pull", "org/tiny-GGUF", fails=True)
    assert "It has F16, bf16" in run("pull", "org/tiny-GGUF:Q8_0", fails=True)
    assert serve(model="org/tiny-GGUF:f16", env=env).complete("hello", max_tokens=1).status == 200
    assert sorted(hub.downloaded) == [f"F16/tiny-F16-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert "Licence: mit" in run("pull", "org/tiny-GGUF:tiny.bf16.gguf")
    assert len(listed(run)) == 2
    assert [path.name for path in tmp_path.glob("cache/*/pins/*")] == ["org%2Ftiny-GGUF%3ABF16.json"]

    run("models", "rm", "org/tiny-GGUF:F16")
    assert list(listed(run)) == ["org/tiny-GGUF:bf16"]
    assert (
        serve(model="org/tiny-GGUF:BF16", env=env | {"HF_HUB_OFFLINE": "1"}).complete("a", max_tokens=1).status == 200
    )


def test_a_type_names_the_model_and_not_the_drafters_beside_it(hub, run, tiny, tmp_path):
    (files := tmp_path / "files" / "MTP").mkdir(parents=True)
    for name in ("tiny-Q8_0.gguf", "tiny-NVFP4.gguf"):
        ggufs.write(tiny, files.parent / name)
    for name in ("dflash-tiny-Q8_0", "eagle3-tiny-Q8_0", "mtp-tiny-Q8_0", "MTP/tiny-MTP-Q8_0", "dspark-tiny-BF16"):
        (files.parent / f"{name}.gguf").write_bytes(b"GGUF")
    hub.publish("org/tiny-GGUF", files.parent)
    assert "It has NVFP4, Q8_0." in run("pull", "org/tiny-GGUF:BF16", fails=True)
    run("pull", "org/tiny-GGUF:Q8_0")
    assert list(hub.downloaded) == ["tiny-Q8_0.gguf"]


@pytest.mark.parametrize("command", ["pull", "serve"])
def test_what_cannot_run_is_refused_before_its_weights_download(hub, run, tiny, folder, command):
    def add_unsupported(out):
        out.add_tensor("blk.0.x", np.zeros((1, 54), "B"), raw_dtype=ggufs.TYPES.TQ1_0)

    ggufs.write(tiny, folder / "tiny-TQ1_0.gguf", edit=add_unsupported)
    ggufs.write(tiny, folder / "tiny-F32.gguf")
    hub.publish("org/gated", folder)
    hub.gated.add("org/gated")
    checkpoints.edit_json(folder / "config.json", model_type="mamba")
    hub.publish("org/mamba", folder)
    for model, reasons in {
        "org/mamba": ("supported: gemma3", "tokenmill gateway"),
        "org/mamba:TQ1_0": ("is TQ1_0; supported", "tokenmill gateway"),
        "org/gated": ("hf auth login", "gated"),
        "org/gated:F32": ("hf auth login", "gated"),
    }.items():
        message = run(command, model, fails=True)
        assert all(reason in message for reason in reasons), message
    if command == "serve":
        assert "The weights need" in run("serve", "org/mamba:F32", "--max-memory-bytes", "100MiB", fails=True)
    assert not [file for file in hub.downloaded if file.endswith((".gguf", ".safetensors"))]


def test_a_damaged_download_is_not_pinned(hub, run, folder):
    (folder / "model.safetensors").write_bytes(b"short")
    hub.publish("org/tiny", folder)
    assert "truncated or damaged" in run("pull", "org/tiny", fails=True)
    assert listed(run)["org/tiny"]["pinned"] is None


def test_removing_a_local_model_leaves_its_own_files(run, env, folder, serve):
    server, before = serve(model=folder, env=env), sorted(folder.iterdir())
    assert list(listed(run)) == [str(folder)]
    run("models", "rm", f"{folder}/")
    assert (listed(run), sorted(folder.iterdir())) == ({}, before)
    assert server.complete("hello", max_tokens=1).status == 200
