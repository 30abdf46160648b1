"""A model's own multi-token prediction head drafts what transformers' does, and never changes a reply."""

import contextlib
import logging
from functools import partial

import numpy as np
import pytest
import torch
from support import checkpoints, ggufs, qwen_checkpoints
from support.agents import dress, function
from support.hub import hub_in_process
from support.mtp import Reference, add_gguf_head
from support.programs import TOLERANCE, random_tokens
from support.servers import COMPLETIONS, HELLO
from tokenizers import Tokenizer

from tokenmill import LLM, CheckpointError, SamplingParams, SettingsError
from tokenmill.backends.cpu import load_kernels
from tokenmill.backends.step import Chunk, PenaltyCounts, Sampling
from tokenmill.checkpoint.folder import read_config
from tokenmill.checkpoint.hub import Repository
from tokenmill.frontend.library import ModelPull
from tokenmill.frontend.prepare import prepare_model
from tokenmill.lab.plan.subject import Subject
from tokenmill.models.drafters.mtp import mtp_spec_of
from tokenmill.protocol.handoff import HEADER
from tokenmill.scheduler.delta import NewRequest
from tokenmill.scheduler.speculation import SpeculationBudget
from tokenmill.settings import EngineSettings
from tokenmill.worker.slots import Slot
from tokenmill.worker.speculation.draft_sampling import DraftChunk, DraftVocabulary
from tokenmill.worker.speculation.next_token import NextTokenDrafter

pytestmark = pytest.mark.slow

PROMPT = random_tokens(45)
# With so few tokens to choose from, even a random head is often right. All are in the trimmed head.
FEW = dict.fromkeys([10, 11], 100)
SAMPLED = SamplingParams(max_tokens=24, ignore_eos=True, logprobs=2, seed=1, logit_bias=FEW, temperature=3)
DEPTH = 3
# What a draft costs depends on the clock, and with a model this small none would pay.
# This is text, since a server runs it too.
FREE_DRAFTS = f"""
from tokenmill.scheduler.speculation import Proposal, SpeculationBudget
from tokenmill.worker.speculation.grammar import GrammarDrafter
from tokenmill.worker.speculation.suffix import SuffixDrafter
patch(SpeculationBudget, "price", lambda self, seconds: -1e-9)
patch(SpeculationBudget, "min_chance", lambda self, position: 0)
patch(SpeculationBudget, "seconds_left", 1e9)
has_room = Proposal.has_room.fget
patch(Proposal, "has_room", property(lambda self: has_room(self) and len(self.draft_token_ids) < {DEPTH}))
for lookup in (GrammarDrafter, SuffixDrafter):
    patch(lookup, "can_guess", lambda *_: False)
"""
# The times of a large model in place of the measured ones, so that drafts are priced as they would be there.
LARGE_MODELS_TIMES = """
from tokenmill.sizing.cost import StepCost
from tokenmill.sizing.cost_fit import CostFit
from tokenmill.worker.speculation.next_token import NextTokenDrafter
CostFit._fit = lambda self: StepCost(fixed=2, token=0.1)
NextTokenDrafter.seconds_for = lambda self, request_ids: 0.15
"""


@pytest.fixture(autouse=True)
def only_the_head_drafts(monkeypatch):
    exec(FREE_DRAFTS, {"patch": monkeypatch.setattr})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def save(family="qwen3_5"):
        if family not in folders:
            config = qwen_checkpoints.FAMILIES[family]
            folders[family] = checkpoints.save(tmp_path_factory.mktemp(family), family, **config)
        return folders[family]

    return save


@pytest.fixture(scope="module")
def dense(saved):
    return saved()


@pytest.fixture(scope="module")
def reference(dense):
    return Reference(dense)


@pytest.fixture(scope="module")
def plain(dense):
    return open_llm(dense, speculate="off", enable_prefix_caching=False)


@pytest.fixture
def passes(monkeypatch):
    """Each draft's known tokens, earlier drafts and logits."""
    found = []
    answer = NextTokenDrafter.answer

    def recorded(self, queries):
        guesses = answer(self, queries)
        requests = [self._requests[query.request_id] for query in queries]
        logits = self._head_for(requests).program.logits()
        for request, query, row in zip(requests, queries, logits, strict=True):
            found.append((list(request.slot.tokens), list(query.drafts), row))
        return guesses

    monkeypatch.setattr(NextTokenDrafter, "answer", recorded)
    return found


def open_llm(model, **settings):
    return LLM(model, **{"threads": 1, "quantization": "none"} | settings)


def prepare(model, **settings):
    return prepare_model(EngineSettings.parse({"model": str(model), "threads": 1, "quantization": "none"} | settings))


def drafts_of_head(server, outcome):
    return server.metric("tokenmill:draft_tokens_total", source="mtp", outcome=outcome)


def assert_as_reference(passes, reference, num_ties=0):
    """The first and the last step's drafts. Where two experts all but tie, rounding may choose the other."""
    checked = passes[:DEPTH] + passes[-2 * DEPTH :]
    assert {len(drafts) for _, drafts, _ in checked} == set(range(DEPTH))
    errors = [np.abs(row - reference.draft_logits(tokens, drafts)[: len(row)]).max() for tokens, drafts, row in checked]
    assert sum(not error <= TOLERANCE for error in errors) <= num_ties, errors
    passes.clear()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_draft_logits_match_transformers(saved, passes, family):
    [result] = open_llm(saved(family), max_num_batched_tokens=13).generate(PROMPT, SAMPLED)
    assert 0 < result.timeline.accepted_tokens < result.timeline.draft_tokens
    assert result.choices == open_llm(saved(family), speculate="off").generate(PROMPT, SAMPLED)[0].choices
    assert_as_reference(passes, Reference(saved(family)), num_ties=2 * (family != "qwen3_5"))


def test_the_trimmed_head_serves_only_text_that_lies_within_it(dense, reference, passes):
    llm = open_llm(dense)
    for prompt, width in ((random_tokens(45, vocabulary=96), 96), (PROMPT, 400)):
        llm.generate(prompt, SAMPLED)
        assert {len(row) for _, _, row in passes} == {width}
        assert_as_reference(passes, reference)


@pytest.mark.parametrize("place", ["inside", "beside", "named"])
def test_a_head_in_gguf_matches_transformers(dense, reference, passes, tmp_path, place):
    path = tmp_path / "tiny-F32.gguf"
    settings = {}
    if place == "inside":
        ggufs.write(dense, path, edit=partial(add_gguf_head, folder=dense))
    else:
        ggufs.write(dense, path)
        head = tmp_path / ("mtp-tiny-F32.gguf" if place == "beside" else "head.gguf")
        ggufs.write(dense, head, edit=partial(add_gguf_head, folder=dense, alone=True))
        (tmp_path / "mtp-damaged.gguf").write_bytes(b"GGUF")
    if place == "named":
        settings = {"speculate": head}
    open_llm(path, **settings).generate(PROMPT, SAMPLED)
    assert_as_reference(passes, reference)


def test_pull_fetches_one_head_and_then_a_start_needs_no_network(dense, tmp_path, monkeypatch):
    files = tmp_path / "files"
    files.mkdir()
    ggufs.write(dense, files / "tiny-F32.gguf")
    ggufs.write(dense, files / "mtp-tiny-F32.gguf", edit=partial(add_gguf_head, folder=dense, alone=True))
    (files / "mtp-tiny-BF16.gguf").write_bytes((files / "mtp-tiny-F32.gguf").read_bytes() + bytes(32))
    with hub_in_process(tmp_path, monkeypatch) as hub:
        hub.publish("org/tiny-GGUF", files)
        ModelPull("org/tiny-GGUF:F32", None).finish()
        assert hub.downloaded == ["tiny-F32.gguf", "mtp-tiny-F32.gguf"]
        with monkeypatch.context() as offline:
            offline.delattr(Repository, "read")
            assert prepare("org/tiny-GGUF:F32").engine_config.model.drafter.path.endswith("mtp-tiny-F32.gguf")
        ModelPull("org/tiny-GGUF:mtp-tiny-BF16.gguf", None).finish()
        assert hub.downloaded[2:] == ["mtp-tiny-BF16.gguf"]


def test_a_head_in_its_own_file_follows_the_models_overrides(dense, tmp_path):
    head = tmp_path / "head.gguf"
    ggufs.write(dense, head, edit=partial(add_gguf_head, folder=dense, alone=True))
    config = prepare(dense, speculate=str(head), hf_overrides={"rms_norm_eps": 0.5}).engine_config.model
    assert config.read_spec(config.open(), 64).drafter.model.norm_epsilon == 0.5


def test_a_prefix_hit_has_the_heads_kv(dense, reference, passes):
    llm = open_llm(dense)
    reply = llm.generate(PROMPT, SAMPLED)[0].choices[0].token_ids
    for prompt, num_cached in ((PROMPT, 32), ([*PROMPT, *reply, 5], 64)):
        passes.clear()
        assert llm.generate(prompt, SAMPLED)[0].usage.cached_tokens == num_cached
        assert_as_reference(passes, reference)


def test_the_heads_kv_is_stored_while_nothing_is_drafted(dense, reference, passes, monkeypatch):
    llm = open_llm(dense)
    with monkeypatch.context() as busy:
        busy.setattr(SpeculationBudget, "can_pay", lambda self: False)
        reply = llm.generate(PROMPT, SAMPLED)[0].choices[0].token_ids
    assert not passes
    assert llm.generate(PROMPT + reply, SAMPLED)[0].usage.cached_tokens == 64
    assert_as_reference(passes, reference)


def test_the_disk_tier_keeps_the_heads_kv_and_apart_from_engines_without_it(dense, reference, plain, passes, tmp_path):
    expected = plain.generate(PROMPT, SAMPLED)[0].choices
    for speculate, disk_tokens in (("off", 0), ("auto", 0), ("auto", 32)):
        passes.clear()
        with contextlib.closing(open_llm(dense, kv_disk_path=tmp_path, speculate=speculate)) as llm:
            [result] = llm.generate(PROMPT, SAMPLED)
        assert (result.timeline.disk_tokens, result.choices) == (disk_tokens, expected)
    assert_as_reference(passes, reference)


def test_kv_is_transferred_with_the_head_and_computed_again_if_only_one_server_has_it(dense, plain, serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"patch = setattr\n{FREE_DRAFTS}")
    flags = ("--kv-transfer-key", "a key that both roles have", "--threads", 1, "--quantization", "none")
    decode = serve("--role", "decode", *flags, model=dense, env={"PYTHONPATH": str(tmp_path)})
    sampling = {"max_tokens": 24, "ignore_eos": True, "logprobs": 2, "seed": 1, "temperature": 2, "logit_bias": FEW}
    [expected] = plain.generate(PROMPT, SamplingParams(**sampling))[0].choices
    for speculate, outcome in (("auto", "pulled"), ("off", "mismatched")):
        prefill = serve("--role", "prefill", "--speculate", speculate, *flags, model=dense)
        body = {"prompt": PROMPT, "cache_salt": speculate, **sampling}
        reply = decode.request(COMPLETIONS, body | prefill.request(COMPLETIONS, body, {HEADER: "1"}).json).json
        assert decode.request(f"/v1/requests/{reply['id']}").json["transfer"]["outcome"] == outcome
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == [each.logprob for each in expected.logprobs]
        assert drafts_of_head(decode, "accepted") > 0
    assert "another model, drafter (--speculate)" in decode.stderr


def test_a_tool_call_is_the_same_with_the_head(dense, tmp_path):
    folder = dress(dense, tmp_path, "qwen3_5_think")
    options = {
        "tools": [function("light", on={"type": "boolean"}, colour={"enum": ["red", "green"]})],
        "tool_choice": {"type": "function", "function": {"name": "light"}},
        "chat_template_kwargs": {"enable_thinking": False},
    }
    llms = [
        open_llm(folder, speculate=each, hf_overrides={"max_position_embeddings": 4096}) for each in ("auto", "off")
    ]
    with_head, without = (llm.chat(HELLO, SamplingParams(max_tokens=300, seed=1), **options)[0] for llm in llms)
    assert with_head.timeline.accepted_tokens > 0
    assert with_head.choices[0].token_ids == without.choices[0].token_ids
    [call] = with_head.choices[0].tool_calls
    assert (call.name, call.arguments) == ("light", without.choices[0].tool_calls[0].arguments)


def test_the_torch_backend_drafts_the_same(dense, reference, passes):
    settings = {"backend": "torch", "device": "cpu", "dtype": "float32"}
    [result] = open_llm(dense, speculate="mtp", **settings).generate(PROMPT, SAMPLED)
    assert_as_reference(passes, reference)
    [by_default] = open_llm(dense, **settings).generate(PROMPT, SAMPLED)
    assert by_default.timeline.draft_tokens == 0
    assert result.choices[0].token_ids == by_default.choices[0].token_ids


def test_a_pipelines_last_stage_drafts_the_same(dense):
    def replies(llm):
        schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 6}
        constrained = SamplingParams(max_tokens=24, seed=1, structured_outputs={"json": schema})
        results = [llm.generate(PROMPT, params)[0] for params in (SAMPLED, SAMPLED, constrained)]
        together = llm.generate([PROMPT, PROMPT[:9], PROMPT[:20]], SAMPLED)
        counts = [(each.timeline.draft_tokens, each.timeline.accepted_tokens) for each in results]
        return counts, [each.choices for each in results + together]

    with contextlib.closing(open_llm(dense, pipeline_parallel_size=2)) as llm:
        counts, choices = replies(llm)
    assert (counts, choices) == replies(open_llm(dense))
    assert all(num_accepted for _, num_accepted in counts)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_output_is_bit_identical_with_and_without_the_head(dense, quantization):
    off = open_llm(dense, speculate="off", quantization=quantization)
    roomy = open_llm(dense, quantization=quantization)
    plan = roomy._model.plan
    # Three requests start, and cannot all finish.
    kv_bytes = plan.kv // plan.limits.blocks * 3 * plan.limits.cache.max_blocks(32, 7)
    sizes = {"kv_cache_memory_bytes": kv_bytes, "max_num_batched_tokens": 7}
    tight = open_llm(dense, quantization=quantization, speculate="mtp", **sizes)
    prompts = [random_tokens(length, length, vocabulary=96) for length in (1, 16, 17)]
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 6}
    num_preemptions = 0
    for sampling in (
        {"temperature": 0, "logit_bias": FEW},
        {"temperature": 0.7, "top_p": 0.9, "logit_bias": FEW},
        {"temperature": 2, "logit_bias": FEW | {399: 99}, "presence_penalty": 1, "repetition_penalty": 1.05},
        {"logit_bias": FEW | {399: 98}, "stop_token_ids": [399], "min_tokens": 20},
        {"structured_outputs": {"json": schema}},
    ):
        params = SamplingParams(max_tokens=40, logprobs=2, seed=3, **sampling)
        expected = [result.choices for result in off.generate(prompts, params)]
        for llm in (roomy, tight):
            results = llm.generate(prompts, params)
            assert [result.choices for result in results] == expected
            assert sum(result.timeline.accepted_tokens for result in results) > 0
            num_preemptions += sum(result.timeline.preemptions for result in results)
    assert num_preemptions > 0


@pytest.mark.parametrize("num_drafts", [0, 2])
def test_a_draft_is_sampled_with_the_targets_noise_and_penalties(num_drafts):
    drafts = [7, 7][:num_drafts]
    tokens = [7, 8, 9, 300]
    sample = load_kernels("portable").sample
    for seed in (*range(20), 2**64 - 1):
        sampling = Sampling(seed=seed, frequency_penalty=0.5, logprobs=0)
        shared = {"request_id": 0, "prompt_length": 1, "start": 0, "logit_rows": 1, "blocks": [], "sampling": sampling}
        request = NewRequest(request_id=0, num_prompt_tokens=1, sampling=sampling)
        end = len(tokens) + num_drafts
        target = Chunk(tokens=tokens + drafts, end=end, drafted=num_drafts, **shared)
        draft = DraftChunk(tokens=tokens[1:] + drafts, end=end - 1, **shared)
        slot = Slot(tokens=tokens, end=0, request=request, **shared)
        DraftVocabulary(12).prepare(draft, slot, PenaltyCounts(), drafts, [None])
        logits = np.r_[np.linspace(0, 2, 12), np.full(389, -1e4)].tolist()
        assert sample(logits[:12], draft)[0] == sample(logits, target)[0]


def test_the_head_is_in_the_memory_plan_and_can_be_turned_off(dense, plain):
    def block_bytes(llm):
        return llm._model.plan.kv // llm._model.plan.limits.blocks

    llm = open_llm(dense)
    [runner] = llm._engine._runners
    # The model has one attention layer, and the head another.
    assert block_bytes(llm) == runner.program.cache.block_bytes == 2 * block_bytes(plain)
    assert llm._model.plan.weights == runner._models.weight_bytes > plain._model.plan.weights
    assert llm._model.plan.overhead > plain._model.plan.overhead
    assert open_llm(dense, speculate="ngram")._model.plan.weights == plain._model.plan.weights


def test_in_tight_memory_the_head_gives_way_to_the_context(dense):
    plan = prepare(dense, speculate="suffix").plan
    kv_bytes = plan.kv // plan.limits.blocks * plan.limits.cache.max_blocks(512, 512)
    for settings, reason in (
        ({}, "it would shorten the context from 512"),
        ({"max_model_len": 512}, "it does not fit"),
    ):
        model = prepare(dense, kv_cache_memory_bytes=kv_bytes, **settings)
        assert (model.engine_config.model.drafter, model.max_model_len) == (None, 512)
        assert f"not from the model's MTP head: {reason}" in "\n".join(model.describe())
    asked_for = prepare(dense, kv_cache_memory_bytes=kv_bytes, speculate="mtp")
    assert asked_for.engine_config.model.drafter
    assert asked_for.max_model_len <= 256


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "the torch backend uses it only with --speculate mtp"),
        ({"tensor_parallel_size": 2}, "on the torch backend, an MTP head works on one rank only"),
        ({"pipeline_parallel_size": 2}, "on the torch backend, an MTP head works on one rank only"),
    ],
)
def test_a_start_says_why_the_head_cannot_be_used(dense, settings, reason):
    settings = settings | {"backend": "torch", "device": "cpu", "dtype": "float32"}
    assert f"Drafts: not from the model's MTP head: {reason}" in prepare(dense, **settings).describe()
    assert "MTP" not in "\n".join(prepare(dense, speculate="off", **settings).describe())


def test_plan_counts_the_head_as_the_engine_does(dense):
    subject = Subject.of(read_config(dense))
    head = mtp_spec_of(subject.served)
    assert subject.has_mtp_head
    for quantization in ("none", "int8"):
        with_head, without = (open_llm(dense, quantization=quantization, speculate=each) for each in ("auto", "suffix"))
        head_bytes = with_head._model.plan.weights - without._model.plan.weights
        assert head.weight_bytes(quantization, 2) == pytest.approx(head_bytes, rel=0.15)


def drop_head(tensors):
    for name in [name for name in tensors if name.startswith("mtp.")]:
        del tensors[name]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (drop_head, "there is none in or beside"),
        (lambda tensors: tensors.pop("mtp.norm.weight"), "mtp.norm.weight is missing"),
        (lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 64)}), r"mtp.fc.weight is \(64, 64\)"),
    ],
)
def test_a_head_that_is_absent_or_damaged_is_refused_only_if_asked_for(dense, plain, tmp_path, caplog, edit, named):
    folder = checkpoints.copy(dense, tmp_path)
    checkpoints.edit_tensors(folder, edit)
    with caplog.at_level(logging.INFO):
        assert open_llm(folder).generate(PROMPT, SAMPLED)[0].choices == plain.generate(PROMPT, SAMPLED)[0].choices
    assert ("not from the model's MTP head" in caplog.text) == (edit is not drop_head)
    with pytest.raises((SettingsError, CheckpointError), match=named):
        open_llm(folder, speculate="mtp")


def test_a_head_of_another_model_is_refused(dense, saved, tiny, tmp_path):
    head = tmp_path / "mtp-tiny.gguf"
    ggufs.write(dense, head, edit=partial(add_gguf_head, folder=dense, alone=True))
    with pytest.raises(CheckpointError, match="its family is qwen3_5 and the model's is llama; its number of layers"):
        open_llm(tiny, speculate=head)
    with pytest.raises(SettingsError, match="no MTP head is known for llama"):
        open_llm(tiny, speculate="mtp")
    ggufs.write(saved("qwen3_5_moe"), tmp_path / "moe.gguf")
    assert open_llm(tmp_path / "moe.gguf")._model.engine_config.model.drafter is None


def fibonacci(first, second, length):
    """Digits, as tokens from 10 on. Each is the sum of the two before it, so the head needs the hidden state."""
    digits = [first, second]
    while len(digits) < length:
        digits.append((digits[-1] + digits[-2]) % 10)
    return [10 + digit for digit in digits]


def test_a_trained_head_is_accepted_through_the_server(serve, tmp_path):
    shape = {
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    }
    config = qwen_checkpoints.FAMILIES["qwen3_5"] | shape
    folder = checkpoints.save(tmp_path / "model", "qwen3_5", dtype=torch.float32, **config)
    starts = np.random.default_rng(0).integers(10, size=(120, 12, 2)).tolist()
    Reference(folder).train([torch.tensor([fibonacci(*pair, 24) for pair in batch]) for batch in starts], DEPTH)

    (tmp_path / "sitecustomize.py").write_text(LARGE_MODELS_TIMES)
    server = serve("--threads", 1, "--max-draft-tokens", DEPTH, model=folder, env={"PYTHONPATH": str(tmp_path)})
    assert "Drafter: mtp, from the model's own head" in server.stderr
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    sequence = fibonacci(0, 1, 60)
    for first in range(0, 50, 10):
        # Each has its own salt, or suffix drafts would know the sequence.
        reply = server.complete(sequence[first : first + 3], max_tokens=17, temperature=0, cache_salt=str(first))
        assert reply.content == tokenizer.decode(sequence[first + 3 : first + 20])
    num_drafts = sum(drafts_of_head(server, outcome) for outcome in ("accepted", "rejected", "discarded"))
    assert num_drafts >= 30
    assert drafts_of_head(server, "accepted") > 0.8 * num_drafts
