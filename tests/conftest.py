import contextlib
import os
import shutil
import signal

import huggingface_hub.constants
import pytest
from hypothesis import settings
from support import checkpoints
from support.endpoints import Lab, Mock
from support.gateways import Gateway, Valkey
from support.servers import Server

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("TOKENMILL_API_KEY", None)
# Otherwise a GPU would be chosen by default. `benchmarks/gpu.py` runs the tests that can use one.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Triton reads this when it is imported, which transformers may do while any test file is collected.
os.environ["TRITON_INTERPRET"] = "1"
# Under nohup, the commands that tests hang up on would inherit its deafness. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The files and tests that `make test` leaves to `make test-slow`.
SLOW = (
    "agents/test_every_api.py::test_a_stream_is_kept_alive",
    "agents/test_through_gateway",
    *(f"batch/test_batch.py::test_{name}" for name in ("a_killed_run", "an_output_that_belongs", "bad_lines_are")),
    "engine/test_constraints.py::TestEveryFormat",
    "engine/test_determinism.py::test_alone_crowded",
    "engine/test_gemma_calls.py::test_whatever_the_grammar_allows",
    "engine/test_mixed_traffic",
    "engine/test_steps_in_flight.py::test_each_token_comes_once",
    *(f"engine/test_targets.py::test_{name}" for name in ("a_flood_hardly_delays", "goodput_holds")),
    *(f"fleet/test_{name}" for name in ("keys", "kubernetes", "processes", "ray")),
    *(f"gateway/test_{name}" for name in ("admission", "billing", "estimates", "failover", "identity", "listeners")),
    *(f"gateway/test_{name}" for name in ("observability", "page", "quotas", "routing", "store", "streams")),
    "gateway/test_translation",
    "gpu/",
    "kv/test_disaggregation",
    *(f"kv/test_hybrid_model.py::test_{name}" for name in ("accepted_and_rejected", "kv_transfer", "pipeline_stages")),
    "kv/test_state.py::test_every_chunk_starts",
    *(f"lab/test_{name}" for name in ("bench", "compare", "evals", "report", "simulated", "tune")),
    "lab/test_diagnose.py::test_our_own_server",
    "lab/test_traces.py::test_public_traces",
    *(f"media/test_{name}" for name in ("audio", "diffusion", "pooling_routes", "vision")),
    "models/test_config_keys.py::test_a_key_is_honoured_or_refused",
    "models/test_dummy.py::test_every_family_takes_the_memory",
    *(f"models/test_{name}" for name in ("library", "nvfp4")),
    "plan/test_plan_choices.py::test_the_command_prints",
    "plan/test_plan_speed",
    *(f"product/test_{name}" for name in ("caps", "commands", "formats", "fuzz")),
    "scheduler/test_scheduler.py::test_random_arrivals",
    *(f"server/test_{name}" for name in ("explanations", "lifecycle", "load", "sharing")),
    "test_real_model",
    "text/test_replies.py::TestEveryFormat::test_any_markup",
    "text/test_schemas.py::test_bounds_hold",
    "text/test_template_limits.py::test_the_server_answers_others",
    *(f"text/test_whole_prompts.py::test_{name}" for name in ("every_text_is_in", "what_a_template_shows")),
    *(f"worker/ranks/test_{name}" for name in ("ranks", "ray", "real_models")),
    "worker/test_platforms.py::test_kv_gets_the_share",
)


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(SLOW):
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Packed weights, pins and state stay out of the user's folders, while downloads stay in the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama with a byte-level tokenizer and 1,024 tokens of context."""
    return checkpoints.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_sentencepiece(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("sentencepiece"), tokenizer=checkpoints.sentencepiece)


@pytest.fixture
def serve(tiny, tmp_path):
    """Starts servers with the given flags, and stops them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, model=tiny, **options: stack.enter_context(Server(model, tmp_path, *flags, **options))


@pytest.fixture
def gateway(tmp_path):
    """Starts gateways with the given fleet file's content, or in front of the given backends."""
    with contextlib.ExitStack() as stack:
        yield lambda *backends, **fleet: stack.enter_context(Gateway(tmp_path, *backends, **fleet))


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture
def mock():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Mock(*arguments, **options))


@pytest.fixture
def valkey(tmp_path):
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("valkey-server is not installed")
    (server := Valkey(program, tmp_path)).start()
    yield server
    server.stop()
