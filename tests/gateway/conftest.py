import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.gateways import Backend
from support.issuer import Issuer


@pytest.fixture
def backend():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Backend(*arguments, **options))


@pytest.fixture
def issuer():
    with Issuer() as running:
        yield running


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(64)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)
