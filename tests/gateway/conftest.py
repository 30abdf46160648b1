import contextlib
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.gateways import Backend
from support.issuer import Issuer
from support.servers import eventually, free_port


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


class Valkey:
    def __init__(self, program, folder):
        self._port, self._program, self._folder = free_port(), program, folder
        self.store = {"valkey": f"valkey://127.0.0.1:{self._port}", "password": {"env": "VALKEY_PASSWORD"}}
        self.env = {"VALKEY_PASSWORD": "valkey-secret"}

    def start(self):
        flags = f"--bind 127.0.0.1 --port {self._port} --appendonly yes --requirepass valkey-secret".split()
        self.process = subprocess.Popen([self._program, *flags], cwd=self._folder, stdout=subprocess.DEVNULL)

        def listens():
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                return True

        eventually(listens)

    def stop(self):
        self.process.terminate()
        self.process.wait()


@pytest.fixture
def valkey(tmp_path):
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("valkey-server is not installed")
    (server := Valkey(program, tmp_path)).start()
    yield server
    server.stop()
