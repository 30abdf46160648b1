import os
import socket

import pytest
from support import skips
from support.agents import dress


@pytest.fixture(scope="session", autouse=True)
def _isolated():
    """Several clients call outside hosts by default, so none runs where it could."""
    if "TEST_CLIENTS" not in os.environ or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip(skips.expected("`make clients` runs these, in a network with nothing but loopback"))


@pytest.fixture(scope="session")
def qwen(tiny, tmp_path_factory):
    return dress(tiny, tmp_path_factory.mktemp("qwen"), "qwen3")
