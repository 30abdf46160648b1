"""`tokenmill serve` with the command lines of `vllm serve` and `llama-server`."""

import base64
import json
import random
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import skips
from support.servers import COMPLETIONS, INSTANT, refusal

from tokenmill import SettingsError
from tokenmill.checkpoint.source import Source
from tokenmill.cli.compat.adapt import adapt
from tokenmill.cli.compat.command_line import FLAGS, CommandLineError, read_command_line
from tokenmill.cli.compat.llama_cpp import LLAMA_CPP
from tokenmill.cli.compat.vllm import VLLM
from tokenmill.settings import ServeSettings
from tokenmill.sizing.gpu import Gpu
from tokenmill.worker.platforms import torch as torch_platform

RECIPE_FLAGS = Path(__file__).parents[3] / "shared/data/vllm_flags.tsv"
H100 = Gpu("H100", (9, 0), 80 << 30, count=8)
NO_GPU = "there is no NVIDIA driver"

# Each line, with all the settings that it changes.
HONOURED = {
    "--tensor-parallel-size 2": {"tensor_parallel_size": 2},
    "--tensor_parallel_size=2": {"tensor_parallel_size": 2},
    "-tp 2 --enable-expert-parallel": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "--pipeline-parallel-size 2 --distributed-executor-backend ray": {
        "pipeline_parallel_size": 2,
        "distributed_executor_backend": "ray",
    },
    "--distributed-executor-backend uni": {},
    "--reasoning-parser glm45": {"reasoning_parser": "qwen3"},
    "--reasoning_parser deepseek_r1": {"reasoning_parser": "deepseek_r1"},
    "--tool-call-parser qwen3_xml": {"tool_call_parser": "qwen3_coder"},
    "--tool-call-parser granite4": {"tool_call_parser": "hermes"},
    "--max-model-len 1K": {"max_model_len": 1024},
    "--max_model_len -1": {},
    "--gpu-memory-utilization 0.5": {"gpu_memory_utilization": 0.5},
    "--host localhost --port 1": {"host": "localhost", "port": 1},
    "--host 0.0.0.0 --api-key -k a,b": {"host": "0.0.0.0", "api_key": ["-k", "a,b"]},
    "--served-model-name a b --served-model-name c": {"served_model_name": ["a", "b", "c"]},
    "--max-num-batched-tokens 8192 --max-num-seqs 8": {"max_num_batched_tokens": 8192, "max_num_seqs": 8},
    "--max-num-batched-tokens 131072": {"max_num_batched_tokens": 65536},
    "--kv-cache-dtype fp8_e4m3": {"kv_cache_dtype": "fp8"},
    "--kv-cache-dtype bfloat16": {},
    "--no-enable-prefix-caching": {"enable_prefix_caching": False},
    "--no_enable_prefix_caching --enable-prefix-caching": {},
    "--enable-prefix-caching=False": {"enable_prefix_caching": False},
    "--enforce-eager": {"enforce_eager": True},
    """--compilation-config '{"cudagraph_mode": "NONE"}'""": {"enforce_eager": True},
    "--language-model-only": {"language_model_only": True},
    """--limit-mm-per-prompt '{"image": 3, "audio": 1}'""": {"max_images": 3},
    """--limit-mm-per-prompt '{"image": {"count": 0}, "video": 0}'""": {"language_model_only": True},
    "--limit-mm-per-prompt.video 0 --limit-mm-per-prompt.image=2": {"max_images": 2, "max_videos": 0},
    """--mm-processor-kwargs '{"max_soft_tokens": 280}'""": {"max_image_tokens": 280},
    """--media-io-kwargs '{"video": {"num_frames": 16}}'""": {"video_frames": 16},
    "--generation-config vllm": {"generation_config": "vllm"},
    "--override-generation-config.top_p 0.5": {"override_generation_config": '{"top_p": 0.5}'},
    "--default-chat-template-kwargs.enable_thinking False": {
        "default_chat_template_kwargs": '{"enable_thinking": false}'
    },
    "--chat-template '{{ messages }}'": {"chat_template": "{{ messages }}"},
    f"--chat-template {shlex.quote(__file__)}": {"chat_template": Path(__file__)},
    """--hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c x""": {"hf_overrides": '{"a": {"b": 1, "c": "x"}}'},
    "--hf-overrides.a+ x,1 --hf-overrides.a+=y": {"hf_overrides": '{"a": ["x", "1", "y"]}'},
    "--structured-outputs-config.reasoning_parser glm45": {"reasoning_parser": "qwen3"},
    "--quantization fp8": {"quantization": "fp8"},
    "-q int8_per_channel_weight_only": {"quantization": "int8"},
    "--dtype half": {"dtype": "float16"},
    "--seed 7": {"seed": 7},
    "--load-format dummy": {"load_format": "dummy"},
    """--allowed-origins '["*"]'""": {"allowed_origins": ["*"]},
    """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""": {
        "speculate": "mtp",
        "max_draft_tokens": 2,
    },
    "--speculative-config.method qwen3_next_mtp --speculative-config.num_speculative_tokens 2": {
        "speculate": "mtp",
        "max_draft_tokens": 2,
    },
    "-sc.method mtp -tp 2": {"tensor_parallel_size": 2},
    "-sc.method suffix": {"speculate": "suffix"},
    """-sc '{"method": "ngram", "prompt_lookup_max": 4}'""": {"speculate": "ngram"},
    """-sc '{"method": "eagle3", "model": "a/b"}'""": {"speculate": "a/b"},
    """-sc '{"method": "dflash", "model": "a/b"}'""": {"speculate": "a/b"},
    """-sc '{"method": "mtp", "model": "a/assistant"}'""": {"speculate": "a/assistant"},
    """-sc '{"method": "mtp", "model": "m"}'""": {"speculate": "mtp"},
    "--spec-model a/b --spec-method draft_model --spec-tokens 2": {"speculate": "a/b", "max_draft_tokens": 2},
    # llama-server's
    "--alias a,b -c 512": {"served_model_name": ["a", "b"], "max_model_len": 512},
    "-c 512 -np 4": {"max_model_len": 128, "max_num_seqs": 4},
    "-np 4 -kvu --ctx-size 512": {"max_model_len": 512, "max_num_seqs": 4},
    "-c 0 -np -1 -t -1 -n -1 -s -1": {},
    "-t 2 -ub 64 -n 99": {"threads": 2, "max_num_batched_tokens": 64, "default_max_tokens": 99},
    "-ngl 0": {"device": "cpu"},
    "-dev none": {"device": "cpu"},
    "-ctk q8_0 -ctv q8_0": {"kv_cache_dtype": "fp8"},
    "--temp 0.5 --top-k 20 --repeat_penalty 1.5 --presence-penalty 1": {
        "override_generation_config": json.dumps(
            {"presence_penalty": 1.0, "repetition_penalty": 1.5, "temperature": 0.5, "top_k": 20}
        )
    },
    """--chat-template-kwargs '{"a": 1}' -rea off""": {
        "default_chat_template_kwargs": '{"a": 1, "enable_thinking": false}'
    },
    "--reasoning-budget 0 --reasoning-format none": {"default_thinking_token_budget": 0, "reasoning_parser": "none"},
    "--no-mmproj --no-cache-prompt": {"language_model_only": True, "enable_prefix_caching": False},
    "-md d.gguf --spec-type draft-simple --draft-max 3": {"speculate": "d.gguf", "max_draft_tokens": 3},
    "--spec-type draft-mtp,ngram-mod": {"speculate": "mtp"},
    "--spec-type none": {"speculate": "off"},
    "--jinja --api-key a,b": {"api_key": ["a", "b"]},
}
# Each with a part of its notice.
IGNORED = {
    "--trust-remote-code": "never run",
    "--enable-auto-tool-choice": "always parsed",
    "--enable-chunked-prefill": "always chunked",
    "--no-enable-chunked-prefill": "always chunked",
    "--enable-expert-parallel": "--tensor-parallel-size over 1",
    "--distributed-executor-backend ray": "one rank",
    "--async-scheduling": "overlaps",
    "--block-size 64": "16 tokens",
    "--swap-space 4": "recomputed",
    "--mm-encoder-tp-mode data": "never split",
    "--mm-encoder-attn-backend X": "own kernels",
    "--mm-processor-cache-gb 0": "--image-cache-bytes",
    "--mm-processor-cache-type shm": "--image-cache-bytes",
    "--attention-backend X": "own kernels",
    "--moe-backend x": "own kernels",
    "--linear-backend x": "own kernels",
    "--disable-cascade-attn": "own kernels",
    "--kernel-config.enable_flashinfer_autotune False": "own kernels",
    "--compilation-config 3": "torch.compile",
    "-cc.pass_config.fuse_rope_kvcache=True -cc.use_inductor_graph_partition True": "torch.compile",
    "-O3": "torch.compile",
    "--cudagraph-capture-sizes 1 2 4": "CUDA graphs",
    "--tokenizer-mode auto": "Hugging Face files",
    "--tokenizer_mode mistral": "Hugging Face files",
    "--config_format mistral": "Hugging Face files",
    "--load_format mistral": "Hugging Face files",
    "--load-format fastsafetensors": "one loader",
    "--tokenizer m": "same as MODEL",
    "--disable-log-requests": "never its text",
    "--allowed-local-media-path /": "never read the server's files",
    "--data-parallel-size 1": "changes nothing",
    "--data-parallel-address 10.0.0.1": "one replica",
    "--data-parallel-rpc-port 1": "one replica",
    "--master-addr 10.0.0.1": "one replica",
    "--node-rank 0": "changes nothing",
    "--reasoning-parser-plugin parser.py": "never loaded",
    "--chat-template-content-format string": "detected",
    "--mamba-ssm-cache-dtype float32": "always float32",
    """--structured-outputs-config '{"backend": "xgrammar", "enable_in_reasoning": false}'""": "llguidance",
    "-sc.method medusa": "no medusa method",
    "--jinja": "always used",
    "-ngl 99": "GPU if one is usable",
    "-fa": "fused",
    "-fa on": "fused",
    "--no-mmap": "mapped",
    "-ctk q8_0": "unless both",
    "--dry-multiplier 0.0": "changes nothing",
}
# Each with a part of its error.
REFUSED = {
    "--data-parallel-size 2": "--data-parallel-size: 2 is not supported. .*gateway",
    "-dp 2": "-dp: 2 is not supported",
    "--data-parallel-size-local 2": "gateway",
    "--enable-lora": "--enable-lora: is not supported. LoRA",
    "--lora-modules a=b c=d": "LoRA",
    "--nnodes 2": "Ray",
    "-n 2": "Ray",
    "--node-rank 1": "Ray",
    "--headless": "Ray",
    "--kv-transfer-config {}": "--role prefill",
    "--tool-server demo": "runs no tools",
    "--logits_processors a:B": "no plugins",
    "--tool-call-parser glm47": "glm47 is not supported. .*hermes.*detected",
    "--reasoning-parser seed_oss": "seed_oss is not supported. .*qwen3",
    "--tokenizer-mode deepseek_v4": "deepseek_v4 is not supported",
    "--tokenizer other": "same as MODEL",
    "--chat-template chatml": "no file chatml, and no templates are built in",
    "--quantization bitsandbytes": "--quantization: .*int4",
    "--kv-cache-dtype nvfp4": "--kv-cache-dtype: .*int8",
    "--media-io-kwargs.video.num_frames -1": "only video.num_frames, above 0",
    "--mm-processor-kwargs.num_crops 4": "num_crops is not supported",
    "--limit-mm-per-prompt image=2": "should be a JSON object",
    "--limit-mm-per-prompt.image lots": "'lots' is not a whole number",
    "--structured-outputs-config.disable_any_whitespace true": "disable_any_whitespace is not supported",
    "'--port 1'": "--port: has its value in the same argument",
    "-sc.method eagle3": "eagle3 needs a draft model",
    "-sc.method mtp -sc.num_speculative_tokens -1": "-sc: ",
    "-sc.method mtp -sc.rejection_sample_method synthetic": "never change a reply",
    "--host 0.0.0.0": "--allow-unauthenticated",
    "--alais a": "--alais: there is no such flag. The nearest is --alias.",
    "--zebra": "--zebra: there is no such flag.$",
    "--port": "--port: needs a value",
    "--port --enforce-eager": "--port: needs a value",
    "--port.number 1": "no dotted keys",
    "--enforce-eager=1": "takes no value",
    "second": "second: is neither a flag nor its value, and the model is m",
    "-hf a/b": "a second model",
    "-ctk q4_0": "narrowest KV type is q8_0",
    "--spec-type draft-eagle3": "needs a draft model",
    "--mirostat 2": "no such sampler",
    "--top-p 7": "--top-p: top_p: ",
    "--lora a.gguf": "Adapters",
    "--context-shift": "stops at the end",
    "--jinja --api-key ,": "has no key",
    "--api-key-file /dev/null": "has no key",
}


def changes(resolved):
    return resolved.model_dump(exclude_defaults=True, exclude={"model"})


def read(line, **environment):
    return read_command_line(shlex.split(line), environment)


def problems(line):
    with pytest.raises(CommandLineError) as caught:
        read(line)
    return caught.value.problems


@pytest.mark.parametrize(("line", "expected"), HONOURED.items())
def test_a_flag_resolves_to_its_settings(line, expected):
    assert changes(read(f"m {line}")[0]) == expected


@pytest.mark.parametrize(("line", "reason"), IGNORED.items())
def test_a_flag_with_no_meaning_here_changes_nothing_and_says_why(line, reason):
    resolved, translation = read(f"m {line}")
    assert changes(resolved) == {}
    [notice] = translation.notices
    assert line.startswith(notice.partition(":")[0])
    assert reason in notice


@pytest.mark.parametrize(("line", "message"), REFUSED.items())
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(line, message):
    with pytest.raises(CommandLineError, match=message) as caught:
        read(f"m {line}")
    assert len(caught.value.problems) == 1


@pytest.mark.skipif(not RECIPE_FLAGS.exists(), reason=skips.expected("the flags of vLLM's recipes are not here"))
def test_every_flag_of_the_recipes_has_a_case_here():
    tested = {word.partition("=")[0] for line in (*HONOURED, *IGNORED, *REFUSED) for word in shlex.split(line)}
    used = {row.split("\t")[0] for row in RECIPE_FLAGS.read_text().splitlines()[1:]}
    # That one needs a file, and has its own test.
    assert used - tested == {"--config"}


@pytest.mark.skipif(not RECIPE_FLAGS.exists(), reason=skips.expected("the flags of vLLM's recipes are not here"))
def test_the_commonest_flags_are_refused_only_for_what_we_lack():
    refused = set()
    for row in RECIPE_FLAGS.read_text().splitlines()[1:26]:
        flag, _, *values = row.rstrip().split("\t")
        for arguments in [[flag, value] for value in values] or [[flag]]:
            try:
                read_command_line(["m", "--api-key", "k", *arguments], {})
            except CommandLineError:
                refused.add(flag)
    assert refused == {"--data-parallel-size", "--reasoning-parser", "--tool-call-parser"}


@pytest.mark.parametrize("flags", [VLLM, LLAMA_CPP])
def test_no_name_is_declared_twice(flags):
    names = [name for flag in flags for name in flag.names]
    assert sorted(names) == sorted(set(names))


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("--trust-remote-code a/b", "a/b"),
        ("--served-model-name x a/b", "a/b"),
        ("--served-model-name x y --model a/b", "a/b"),
        ("--api-key k a/b", "a/b"),
        ("--config /dev/null --api-key k a/b", "a/b"),
        ("a/b --model=a/b", "a/b"),
        ("--port 1 -- -odd", "-odd"),
        ("-fa -m x.gguf", "x.gguf"),
        ("-hf a/b", "a/b:Q4_K_M"),
        ("-hf a/b:Q8_0", "a/b:Q8_0"),
        ("-hff x.gguf -hf a/b", "a/b:x.gguf"),
    ],
)
def test_the_model_may_be_given_in_any_engines_way(line, model):
    assert read(line)[0].model == model


def test_all_problems_are_reported_at_once():
    found = problems("--zebra 1 -dp 2 --port 99999 --max-num-seqs 0 --ssl-keyfile k --kv-disk-bytes 1G m")
    flags = ["--zebra", "-dp", "--port", "--max-num-seqs", "--ssl-keyfile", "--kv-disk-bytes"]
    assert sorted(problem.split()[0].rstrip(":") for problem in found) == sorted(flags)


def test_a_problem_that_follows_from_another_is_not_reported():
    assert len(problems("m --kv-disk-path - --kv-disk-bytes 1G")) == 1
    assert len(problems("m --host 0.0.0.0 --api-key ''")) == 1


def test_a_config_file_takes_vllms_keys_and_flags_win(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(
        "model: m\nno-enable-prefix-caching: true\nasync-scheduling: yes\nenable-lora: false\nport: 1\n"
        "compilation-config: '{\"mode\": 3}'\nspeculative_config:\n  method: ngram\ndtype: half\napi-key: [a]\n"
    )
    resolved, translation = read(f"--config {path} --port 2 --api-key b")
    expected = {"enable_prefix_caching": False, "speculate": "ngram", "dtype": "float16", "port": 2, "api_key": ["b"]}
    assert changes(resolved) == expected
    assert f"{path}, line 3: async-scheduling: ignored." in translation.notices[0]

    path.write_text("max-num-seq: 1\ndata-parallel-size: 2\nthreads: yes\n")
    found = problems(f"m --config {path}")
    assert [problem.removeprefix(f"{path}, ")[:6] for problem in found] == ["line 1", "line 2", "line 3"]
    assert "Did you mean max_num_seqs" in found[0]


@pytest.mark.parametrize("text", ["```yaml\nport: 1\n```\n", "port:\xa01\n", "api-key:\n\xa0\xa0- k\nport: 1\n"])
def test_a_pasted_config_file_is_read(tmp_path, text):
    (tmp_path / "serve.yaml").write_text(text)
    assert read(f"m --config {tmp_path / 'serve.yaml'}")[0].port == 1


def test_an_alias_adds_to_a_files_name(tmp_path):
    (tmp_path / "serve.yaml").write_text("served-model-name: chat\n")
    assert read(f"m --config {tmp_path / 'serve.yaml'} --alias b")[0].served_model_name == ["chat", "b"]


@pytest.mark.parametrize("line", ["m", "m --host localhost", "m --host 0.0.0.0 --allow-unauthenticated"])
def test_another_engines_key_is_never_left_unused_in_silence(line):
    [notice] = read(line, VLLM_API_KEY="k")[1].notices
    assert notice.startswith("VLLM_API_KEY: ignored. Clients need no key.")


def test_keys_come_from_where_other_engines_keep_them(tmp_path):
    assert read("m --host 0.0.0.0", VLLM_API_KEY="k")[0].api_key == ["k"]
    assert read("m --host 0.0.0.0", VLLM_API_KEY="k", TOKENMILL_API_KEY="own")[0].api_key == ["own"]
    assert read("m", LLAMA_API_KEY="k")[0].api_key == []
    (tmp_path / "keys").write_text("# staff\none\n\ntwo\r\n")
    assert read(f"m --api-key-file {tmp_path / 'keys'} --api-key zero")[0].api_key == ["zero", "one", "two"]


def test_a_secret_is_never_shown():
    _, translation = read("m --hf-token s3cret --offline")
    assert translation.environment == {"HF_TOKEN": "s3cret", "HF_HUB_OFFLINE": "1"}
    assert "s3cret" not in str([translation.notices, problems("m --api-kee s3cret --hf-tokn=s3cret")])


@pytest.mark.parametrize(
    "line",
    [
        "m '--api-key s3cret'",
        "--api-key k s3cret m",
        "--api-key k s3cret --port 1 m",
        "--api-key k s3cret --config /dev/null",
        "m --api_key=k s3cret",
        "m --api-key k -s3cret",
        "m --hf-token k s3cret",
    ],
)
def test_a_secret_in_the_wrong_place_is_not_shown(line):
    [problem] = problems(line)
    assert problem.startswith(("--api", "--hf-token"))
    assert "s3cret" not in problem


_VALUES = ["1", "0", "-1", "x", "", "{}", "[1]", '{"video": 1}', '{"method": [], "model": 1}', "1e999", "\0", "~no"]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(sorted(FLAGS.keys() - {"--host"})), st.sampled_from(_VALUES)), max_size=3))
def test_any_value_gives_settings_or_a_clear_error(pairs):
    try:
        resolved, _ = read_command_line(["m", *(word for pair in pairs for word in pair)], {})
    except CommandLineError as error:
        found = error.problems
    else:
        found = [resolved.model]
    assert found
    assert all(found)


@pytest.fixture
def adapted(tmp_path, tiny, monkeypatch):
    """The changed settings and the notices, for a model whose config has these changes."""

    def run(line, gpu=NO_GPU, **config):
        monkeypatch.setattr(torch_platform, "_usable_gpu", lambda: gpu)
        (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny / "config.json").read_text()) | config))
        resolved, translation = read(f"{tmp_path} {line}")
        resolved = adapt(resolved, translation, Source(resolved.model, None).checkpoint)
        return resolved.model_dump(include=resolved.model_fields_set - {"model"}), " ".join(translation.notices)

    return run


def test_a_gpus_flags_are_kept_on_a_gpu_and_translated_on_a_cpu(adapted):
    line = "--gpu-memory-utilization 0.9 --dtype half --kv-cache-dtype fp8"
    assert adapted(line, H100) == ({"gpu_memory_utilization": 0.9, "dtype": "float16", "kv_cache_dtype": "fp8"}, "")
    values, notices = adapted(line)
    assert values == {"quantization": "none", "kv_cache_dtype": "int8"}
    assert all(f"{flag}: " in notices for flag in line.split()[::2])
    assert NO_GPU in notices
    assert adapted("--dtype half -q fp8")[0] == {"quantization": "int8"}
    assert adapted(f"{line} --backend torch")[0] == {"backend": "torch", "dtype": "float16", "kv_cache_dtype": "fp8"}
    with pytest.raises(SettingsError, match="--device cuda needs a GPU"):
        adapted(f"{line} --device cuda")


def test_a_stored_quantization_is_checked_against_the_checkpoint(adapted):
    awq = {"quant_method": "awq", "bits": 4}
    assert adapted("--quantization awq_marlin", quantization_config=awq)[0] == {}
    assert adapted("--quantization fp8", quantization_config={"quant_method": "fp8"})[0] == {}
    with pytest.raises(SettingsError, match=r"--quantization: gptq names .* this one is awq"):
        adapted("--quantization gptq", quantization_config=awq)
    with pytest.raises(SettingsError, match="this one is not quantized"):
        adapted("--quantization modelopt")


def test_llama_servers_context_stops_at_the_models(adapted):
    assert adapted("-c 8192") == ({"max_model_len": 1024}, "-c: lowered to the model's 1,024 tokens.")
    assert adapted("--max-model-len 8192")[0] == {"max_model_len": 8192}


def test_limits_on_media_follow_the_model(adapted):
    limits = "--limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video 1"
    assert adapted(limits) == ({}, "--limit-mm-per-prompt: ignored. This server reads only text.")
    assert adapted("--max-images 2")[0] == {"max_images": 2}
    assert adapted(limits, model_type="qwen3_vl")[0] == {"max_images": 2, "max_videos": 1}
    assert adapted(limits, model_type="smolvlm")[0] == {"max_images": 10, "max_videos": 1}
    pixels = "--mm-processor-kwargs.max_pixels 102400"
    assert adapted(pixels, model_type="qwen3_vl", vision_config={"patch_size": 8})[0] == {"max_image_tokens": 400}
    with pytest.raises(SettingsError, match="max_pixels is for Qwen"):
        adapted(pixels, model_type="gemma3")


def test_an_embedder_ignores_what_only_tunes_generation(adapted):
    line = "--runner pooling --no-enable-prefix-caching --gpu-memory-utilization 0.5 --dtype half --max-num-seqs 4"
    values, notices = adapted(line)
    assert values == {"convert": "embed", "max_num_seqs": 4}
    assert notices.count("no effect on an embedding model") == 3
    assert adapted("--embeddings", model_type="bert")[0] == {}


def test_every_setting_is_a_flag():
    assert {f"--{name.replace('_', '-')}" for name in ServeSettings.model_fields} <= FLAGS.keys()


@pytest.mark.slow
def test_a_recipe_starts_a_server(serve):
    recipe = "--trust-remote-code --enable-auto-tool-choice --max_model_len 100 --limit-mm-per-prompt.image 1"
    server = serve(*INSTANT, *recipe.split(), "--seed", 7, "--override-generation-config", '{"max_new_tokens": 3}')

    # A stream that comes through a gateway draws from --seed, and keeps that seed if it is resumed.
    body, header = {"prompt": "a", "stream": True}, {"X-Tokenmill-Resume": "1"}
    ticket = server.request(COMPLETIONS, body, header).headers["X-Tokenmill-Resume"]
    assert json.loads(base64.b64decode(ticket))[0] == random.Random(7).getrandbits(64)
    resumed = server.request(COMPLETIONS, body | {"tokenmill_resume": {"ticket": ticket}}, header)
    assert resumed.headers["X-Tokenmill-Resume"] == ticket

    assert server.chat("hello", max_tokens=9).json["usage"]["completion_tokens"] == 3
    assert server.request("/v1/models").json["data"][0]["max_model_len"] == 100
    assert server.stderr.count(": ignored. ") == 3
    assert refusal("m", "--zebra", "-dp", 2).count("Error: ") == 2
