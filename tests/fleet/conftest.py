import pytest
from support.fleets import QUICK, RunningFleet
from support.worlds import World


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def fleet(tmp_path):
    with RunningFleet(tmp_path) as own:
        yield own


@pytest.fixture
def simulated(tiny):
    """A deployment of real servers that load no weights."""
    return lambda settings=None, **keys: {"model": str(tiny), "settings": QUICK | (settings or {}), **keys}


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)
