import contextlib

import pytest
from support.endpoints import Lab, Mock


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture
def mock():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Mock(*arguments, **options))
