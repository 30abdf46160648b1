"""A ceiling that could never fit the memory of open requests is lowered, and not refused."""

import pytest
from support import checkpoints

from tokenmill import InvalidRequestError, SamplingParams
from tokenmill.frontend.input_processor import process_request
from tokenmill.frontend.prepare import prepare_model
from tokenmill.frontend.request_memory import collect_within
from tokenmill.params import RawPrompt
from tokenmill.settings import EngineSettings

CONTEXT = 32768
MIB = 1 << 20


@pytest.fixture(scope="module")
def collect(tiny, tmp_path_factory):
    folder = checkpoints.copy(tiny, tmp_path_factory.mktemp("long"))
    checkpoints.edit_json(folder / "config.json", max_position_embeddings=CONTEXT)
    model = prepare_model(EngineSettings.parse({"model": folder, "simulate": True, "max_model_len": CONTEXT}))

    def within(max_bytes, num_prompts=1, **fields):
        params = SamplingParams(**{"max_tokens": 10**6, "logprobs": 20} | fields)
        prompts = [process_request(model, RawPrompt([5, 6]), params) for _ in range(num_prompts)]
        return collect_within(max_bytes, prompts)

    return within


def test_a_ceiling_that_fits_is_kept(collect):
    [prompt] = collect(300 * MIB)
    assert (prompt.engine_request.max_tokens, prompt.is_limited_by_context) == (CONTEXT - 2, True)
    assert prompt.ignored_fields == []


@pytest.mark.parametrize(("num_prompts", "n"), [(1, 1), (2, 2)])
def test_one_that_does_not_is_lowered_to_a_quarter_of_the_memory_and_reported(collect, num_prompts, n):
    prompts = collect(200 * MIB, num_prompts, n=n)
    assert 49 * MIB < sum(prompt.max_bytes for prompt in prompts) <= 50 * MIB
    assert (prompts[0].ignored_fields, prompts[0].is_limited_by_context) == (["max_tokens"], False)


def test_it_never_falls_below_min_tokens_or_an_ordinary_reply(collect):
    assert collect(10 * MIB)[0].engine_request.max_tokens == 1024
    assert collect(200 * MIB, min_tokens=20_000)[0].engine_request.max_tokens == 20_000


@pytest.mark.parametrize("fields", [{"n": 64}, {"ignore_eos": True}, {"min_tokens": 30_000}])
def test_a_request_that_needs_the_memory_is_still_refused(collect, fields):
    with pytest.raises(InvalidRequestError, match=r"^logprobs: the request could need"):
        collect(200 * MIB, **fields)
