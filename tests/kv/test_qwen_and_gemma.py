"""On the CPU backend, Qwen3.5 and Gemma 4 give the same bits however they are run, and agents recompute little."""

import contextlib
import json

import pytest
from support import checkpoints, gemma_checkpoints, qwen_checkpoints
from support.agents import dress, function
from support.programs import random_tokens
from support.servers import COMPLETIONS

from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu.program import CpuProgram
from tokenmill.protocol.handoff import HEADER
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.speculation import SpeculationBudget

pytestmark = pytest.mark.slow

FAMILIES = {name: qwen_checkpoints.FAMILIES[name] for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next")}
FAMILIES |= gemma_checkpoints.FAMILIES
PROMPT = random_tokens(150)
SAMPLED = SamplingParams(max_tokens=50, ignore_eos=True, logprobs=3, seed=1)
# With so few tokens to choose from, n-gram drafts are often right and often wrong.
REPETITIVE = SamplingParams(
    max_tokens=120, ignore_eos=True, logprobs=3, seed=1, logit_bias={10: 100, 11: 100}, temperature=2
)


def open_llm(folder, **settings):
    return LLM(folder, **{"threads": 1, "speculate": "off"} | settings)


class Model:
    def __init__(self, folder):
        self.folder = folder
        self.plain = open_llm(folder, enable_prefix_caching=False)

    def generate(self, llm, prompts, params=SAMPLED):
        """Checks each reply against the prompt alone, in one chunk, with no cache and no drafts."""
        results = llm.generate(prompts, params)
        for prompt, result in zip(prompts, results, strict=True):
            assert result.choices == self.plain.generate(prompt, params)[0].choices
        return results


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: checkpoints.save(tmp_path_factory.mktemp(name), name, **config) for name, config in FAMILIES.items()}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, folders):
    return Model(folders[request.param])


@pytest.fixture
def free_drafts(monkeypatch):
    """What a draft costs depends on the clock, and with a model this small none would pay."""
    monkeypatch.setattr(SpeculationBudget, "price", lambda self, seconds: -1e-9)
    monkeypatch.setattr(SpeculationBudget, "seconds_left", 1e9)


@pytest.mark.parametrize(("step_tokens", "threads"), [(1, 1), (13, 2), (512, 3)])
def test_batching_and_chunking(model, step_tokens, threads):
    prompts = [random_tokens(length, seed=length) for length in (1, 17, 70)]
    model.generate(open_llm(model.folder, max_num_batched_tokens=step_tokens, threads=threads), prompts)


def test_hits_at_a_prompts_end_a_replys_end_and_a_fork(model):
    llm = open_llm(model.folder)
    [first] = model.generate(llm, [PROMPT])
    forks = [PROMPT[:100] + random_tokens(30, seed) for seed in (1, 2)]
    next_turn = [*PROMPT, *first.choices[0].token_ids, 5]
    cached = [model.generate(llm, [prompt])[0].usage.cached_tokens for prompt in (next_turn, PROMPT, *forks)]
    assert (cached[0], cached[1], cached[3]) == (192, 144, 96)


def test_prompts_that_arrive_together_compute_their_prefix_once(model):
    prompts = [PROMPT[:128] + random_tokens(9, seed) for seed in (1, 2, 3)]
    results = model.generate(open_llm(model.folder, max_num_batched_tokens=100), prompts)
    assert [result.usage.cached_tokens for result in results] == [0, 128, 128]


def test_hits_from_disk_after_a_restart(model, tmp_path):
    for speculate, disk_tokens in (("off", 0), ("ngram", 144)):
        with contextlib.closing(open_llm(model.folder, kv_disk_path=tmp_path, speculate=speculate)) as llm:
            assert model.generate(llm, [PROMPT])[0].timeline.disk_tokens == disk_tokens


@pytest.mark.parametrize("model", ["qwen3_5", "gemma4"], indirect=True)
def test_kv_transfer(model, serve):
    flags = ("--kv-transfer-key", "a key that both roles have", "--speculate", "off", "--threads", 1)
    prefill, decode = (serve("--role", role, *flags, model=model.folder) for role in ("prefill", "decode"))
    # The second prompt's last whole block ends at an odd multiple of 16, and the third's at its very end.
    for prompt in (random_tokens(135, 1), PROMPT, random_tokens(96, 2)):
        body = {"prompt": prompt, "max_tokens": 50, "ignore_eos": True, "seed": 1, "logprobs": 3}
        handoff = prefill.request(COMPLETIONS, body, {HEADER: "1"}).json
        before = decode.metric("vllm:iteration_tokens_total_sum")
        reply = decode.request(COMPLETIONS, body | handoff).json
        assert decode.metric("vllm:iteration_tokens_total_sum") - before == len(prompt) % 16 + 49
        [plain] = model.plain.generate(prompt, SAMPLED)[0].choices
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == [each.logprob for each in plain.logprobs]


def test_preemption(model):
    sizes = {"max_num_batched_tokens": 16, "max_model_len": 64}
    roomy = open_llm(model.folder, **sizes)._model.plan
    cache = roomy.limits.cache
    # All three start, and cannot all finish.
    num_blocks = 3 * cache.max_blocks(32, 16)
    llm = open_llm(model.folder, kv_cache_memory_bytes=roomy.kv // roomy.limits.blocks * num_blocks, **sizes)
    results = model.generate(llm, [random_tokens(10, seed) for seed in range(3)])
    assert sum(result.timeline.preemptions for result in results) > 0


def test_ngram_drafts_and_a_hit_on_what_they_left(model, free_drafts):
    llm = open_llm(model.folder, speculate="ngram")
    prompts = [PROMPT[:20], PROMPT[20:45]]
    results = model.generate(llm, prompts, REPETITIVE)
    for prompt, result in zip(prompts, results, strict=True):
        assert 10 < result.timeline.accepted_tokens < result.timeline.draft_tokens - 10
        [next_turn] = model.generate(llm, [prompt + result.choices[0].token_ids])
        assert next_turn.usage.cached_tokens >= 128


def num_shared(a, b):
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def qwen_reply(thought, path):
    answer = "Done."
    if path:
        answer = f"<tool_call>\n<function=read>\n<parameter=path>\n{path}\n</parameter>\n</function>\n</tool_call>"
    return f"{thought}\n</think>\n\n{answer}<|im_end|>"


def gemma_reply(thought, path):
    answer = "Done.<turn|>"
    if path:
        answer = f'<|tool_call>call:read{{path:<|"|>{path}<|"|>}}<tool_call|><|tool_response>'
    return f"{thought}\n<channel|>{answer}"


class Script:
    """Puts a reply's tokens in place of those that the model samples. All else runs as it does for real."""

    def __init__(self, monkeypatch):
        self.reply = []
        self.prompt = []
        self.num_computed = 0
        run = CpuProgram.run

        def scripted_run(program, step):
            sampled = run(program, step)
            [chunk] = step
            self.prompt = chunk.tokens[: chunk.prompt_length]
            self.num_computed += max(0, min(chunk.end, chunk.prompt_length) - chunk.start)
            return [(self.reply[chunk.end - chunk.prompt_length], *scores) for _, *scores in sampled]

        monkeypatch.setattr(CpuProgram, "run", scripted_run)


@pytest.mark.parametrize("returns_thoughts", [True, False], ids=["client returns thoughts", "client drops them"])
@pytest.mark.parametrize(
    ("family", "template", "write_reply", "end_tokens"),
    [
        ("qwen3_5", "qwen3_5_think", qwen_reply, ["<|im_end|>"]),
        ("qwen3_5_moe", "qwen3_6", qwen_reply, ["<|im_end|>"]),
        ("gemma4", "gemma4_v10", gemma_reply, ["<turn|>", "<|tool_response>"]),
    ],
)
def test_each_turn_of_a_tool_loop_recomputes_only_what_follows_its_divergence(
    folders, tmp_path, monkeypatch, family, template, write_reply, end_tokens, returns_thoughts
):
    folder = dress(folders[family], tmp_path, template)
    end_ids = [open_llm(folder)._model.tokenizer.added_id(token) for token in end_tokens]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))
    llm = open_llm(folder, hf_overrides={"max_position_embeddings": 8192})
    tokenizer = llm._model.tokenizer
    script = Script(monkeypatch)
    options = {"tools": [function("read", path={"type": "string"})], "chat_template_kwargs": {"enable_thinking": True}}
    messages = [{"role": "system", "content": "You fix bugs. " * 10}, {"role": "user", "content": "Fix the first."}]
    earlier = []
    num_rewritten = 0
    for turn in range(10):
        path = None if turn in (3, 7) else f"file{turn}.py"
        text = write_reply(f"Step {turn}." + " The fox asks a question." * (2 + turn % 3), path)
        # Gemma's template opens the thought only after a tool's result.
        if family == "gemma4" and messages[-1]["role"] == "user":
            text = f"<|channel>thought\n{text}"
        script.reply = tokenizer.encode(tokenizer.arm(text))
        script.num_computed = 0
        [result] = llm.chat(messages, SamplingParams(max_tokens=500), **options)
        [choice] = result.choices
        assert choice.reasoning.startswith(f"Step {turn}.")
        assert [call.name for call in choice.tool_calls] == (["read"] if path else [])

        divergence = max((num_shared(script.prompt, tokens) for tokens in earlier), default=0)
        assert script.num_computed == len(script.prompt) - result.usage.cached_tokens
        assert script.num_computed <= len(script.prompt) - divergence + 32, turn
        num_rewritten += turn > 0 and divergence < len(earlier[-1]) - 32
        earlier.append(script.prompt + script.reply)

        reply = {"role": "assistant", "content": choice.text}
        if returns_thoughts:
            reply["reasoning_content"] = choice.reasoning
        if path:
            [call] = choice.tool_calls
            reply["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": "read", "arguments": call.arguments}}
            ]
            messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": f"return {turn}\n" * (3 + turn)}]
        else:
            messages += [reply, {"role": "user", "content": "Fix the next."}]
    # Thoughts were dropped: at each of the user's messages, or else at every turn.
    assert num_rewritten == (2 if returns_thoughts else 9)


@pytest.mark.parametrize("model", ["qwen3_5", "gemma4"], indirect=True)
def test_suffix_drafts_in_the_step_that_ends_a_prompt(model, free_drafts, monkeypatch):
    first_steps = []
    append = Scheduler._append_tokens

    def spy(scheduler, request, token_ids):
        if not request.has_first_token:
            first_steps.append(len(token_ids))
        append(scheduler, request, token_ids)

    monkeypatch.setattr(Scheduler, "_append_tokens", spy)
    llm = open_llm(model.folder, speculate="suffix")
    # Its drafts cross a block's end, where a snapshot is taken.
    prompt = PROMPT[:46]
    for seed in (1, 1, 2):
        [result] = model.generate(llm, [prompt], SAMPLED.model_copy(update={"seed": seed}))
        model.generate(llm, [prompt + result.choices[0].token_ids[:5]])
    assert max(first_steps) > 4
