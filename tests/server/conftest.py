import pytest
from support.servers import INSTANT, Server

SCRIPT = [{"match": "greet", "text": "Hello there, world."}, {"match": "bytes", "text": "鬱蒼 🧑‍🚀 żółć"}]


@pytest.fixture(scope="session")
def server(tiny, tmp_path_factory):
    """A simulated server with 512 tokens of context, which tests share and must leave idle."""
    flags = (*INSTANT, "--max-model-len", 512, "--max-body-bytes", "1MiB", "--served-model-name", "org/alias", "third")
    with Server(tiny, tmp_path_factory.mktemp("server"), *flags, script=SCRIPT) as running:
        yield running


@pytest.fixture
def client(server):
    with server.sdk() as sdk:
        yield sdk
