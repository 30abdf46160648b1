"""A rank's process. It computes the steps that its driver sends, and ends with the driver or with its own parent."""

import contextlib
import ctypes
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenmill.checkpoint.source import Source
from tokenmill.errors import CheckpointError, TokenmillError
from tokenmill.ipc.channel import Channel, Failed, Loading, run_child
from tokenmill.ipc.link import Link, decoder, listen, serve
from tokenmill.sizing.host import free_memory, usable_threads
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.ranks import rendezvous
from tokenmill.worker.ranks.context import RankContext
from tokenmill.worker.ranks.drafts import answer_draft
from tokenmill.worker.ranks.launch import LOOPBACK
from tokenmill.worker.ranks.messages import (
    Alive,
    Assignment,
    Copy,
    Done,
    Draft,
    Machine,
    Probe,
    Purpose,
    Run,
    StepMessage,
    own_version,
    stamp_of,
)
from tokenmill.worker.ranks.stages import Passed, Stage
from tokenmill.worker.slots import Slots

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
# The shortest --rank-timeout is four of these.
_HEARTBEAT_SECONDS = 0.25
_DRIVER_TIMEOUT_SECONDS = 300


class _Rank:
    _stage: Stage

    def __init__(self, rank: int, listener: socket.socket, secret: bytes) -> None:
        self._rank = rank
        self._secret = secret
        self._store = listen(LOOPBACK)
        self._store_address = self._store.getsockname()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        """The link to the driver, an assignment, and then steps."""
        self._slots = Slots()
        self._activations: Passed = queue.SimpleQueue()
        self._num_steps_run = 0
        self._step_finished = threading.Condition()
        serve(listener, secret, self._serve_link)

    def work(self) -> None:
        driver: Link = self._inbox.get(timeout=_DRIVER_TIMEOUT_SECONDS)
        threading.Thread(target=_send_heartbeats, args=(driver,), daemon=True).start()
        try:
            driver.send(Machine(own_version(), free_memory().amount, usable_threads().amount))
            self._stage = self._load(self._inbox.get(), driver)
            # Slabs that were freed between the weights would otherwise stay with the process.
            _call_libc("malloc_trim", 0)
            driver.send(self._stage.loaded)
            while True:
                message: Run | Probe | Draft = self._inbox.get()
                if isinstance(message, Draft):
                    assert self._stage.drafter is not None
                    driver.send(answer_draft(self._stage.drafter, self._slots, message))
                    continue
                done = self._run_step(message)
                with self._step_finished:
                    self._num_steps_run += 1
                    self._step_finished.notify_all()
                driver.send(done)
        except Exception as error:
            # gloo and NCCL report a lost neighbour as a RuntimeError.
            if not isinstance(error, TokenmillError | MemoryError | OSError | RuntimeError):
                log.exception("Rank %d failed.", self._rank)
            with contextlib.suppress(OSError):
                driver.send(Failed("out of memory" if isinstance(error, MemoryError) else str(error)))
        # The driver ends it. To end now would look like the cause.
        threading.Event().wait()

    def _run_step(self, message: Run | Probe) -> Done:
        if isinstance(message, Probe):
            self._stage.forward(message.step)
            return self._stage.finish(message.step)

        if self._stage.drafter:
            for request_id in message.released_ids:
                self._stage.drafter.release(self._slots[request_id])
        self._slots.apply(message.delta)
        step = self._slots.prepare(message.delta)
        self._stage.forward(step)
        if message.needs_masks and self._is_last_stage:
            self._slots.set_masks(self._inbox.get().masks)
        return self._stage.finish(step)

    def _load(self, assignment: Assignment, driver: Link) -> Stage:
        assert assignment.config.parallel is not None
        part = assignment.config.parallel.split.parts[self._rank]
        self._is_last_stage = part.is_last
        model = _find_model(assignment.config.model, assignment.stamp)
        if model.drafter and assignment.drafter_stamp:
            model = msgspec.structs.replace(model, drafter=_find_model(model.drafter, assignment.drafter_stamp))
        assignment.config = msgspec.structs.replace(assignment.config, model=model)

        def on_progress(share: float) -> None:
            driver.send(Loading(share))

        context = RankContext(
            config=assignment.config,
            part=part,
            addresses=assignment.addresses,
            secret=self._secret,
            store_listener=self._store,
            activations=self._activations,
        )
        return assignment.config.platform.load_stage(context, on_progress)

    def _serve_link(self, link: Link) -> None:
        link.socket.settimeout(None)
        handlers = {
            "steps": self._receive_steps,
            "blocks": self._copy_blocks,
            "stage": self._receive_activations,
            "store": self._serve_store,
        }
        purpose = link.receive(decoder(Purpose))
        handlers[purpose](link)

    def _receive_steps(self, link: Link) -> None:
        """In a thread of its own, so that a driver's end is noticed even in the middle of a collective."""
        # A step brings all the image embeddings of its new requests. The server's admission bounds those.
        link.max_message_bytes = sys.maxsize
        self._inbox.put(link)
        try:
            self._inbox.put(link.receive(decoder(Assignment)))
            runs = decoder(StepMessage)
            while True:
                self._inbox.put(link.receive(runs))
        finally:
            os._exit(0)

    def _receive_activations(self, link: Link) -> None:
        """Reads at once, so that the stage before can start on its next step while this one is busy."""
        sizes = decoder(int)
        while True:
            activations = bytearray(link.receive(sizes))
            link.fill(activations)
            self._activations.put(activations)

    def _serve_store(self, link: Link) -> None:
        rendezvous.admit(link, self._store_address)

    def _copy_blocks(self, link: Link) -> None:
        memory = self._stage.memory()
        copies = decoder(Copy)
        packed = np.empty(memory.block_bytes, np.uint8)
        while True:
            copy = link.receive(copies)
            if copy.writes:
                link.fill(packed)
            while not self._has_run(copy.after):
                link.send(False)
            if copy.writes:
                memory.write(copy.block, packed)
                link.send(True)
            else:
                memory.read(copy.block, packed)
                link.send(True, packed)

    def _has_run(self, steps: int) -> bool:
        with self._step_finished:
            return self._step_finished.wait_for(lambda: self._num_steps_run >= steps, _HEARTBEAT_SECONDS)


def _send_heartbeats(driver: Link) -> None:
    with contextlib.suppress(OSError):
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            driver.send(Alive())


def _find_model(model: ModelConfig, stamp: str) -> ModelConfig:
    """Another machine may have yet to download it."""
    if model.commit:
        with contextlib.suppress(CheckpointError, OSError):
            if stamp_of(model.open()) == stamp:
                return model
        source = Source(model.name, model.commit).loaded_with(model.options)
        source.fetch_weights()
        path = str(source.checkpoint.path)
        drafter = model.drafter
        if drafter and drafter.path == model.path:
            drafter = msgspec.structs.replace(drafter, path=path)
        model = msgspec.structs.replace(model, path=path, drafter=drafter)
    elif not Path(model.path).exists():
        raise CheckpointError(f"{model.path} is not on its machine. Put it on every one, or name a Hub model.")
    if stamp_of(model.open()) != stamp:
        raise CheckpointError(f"{model.path} on its machine is not the same model.")
    return model


def _call_libc(name: str, *arguments: int) -> None:
    """If this system has it."""
    function = getattr(ctypes.CDLL(None), name, None)
    if function:
        function(*arguments)


def _serve(channel: Channel[bytes]) -> None:
    # This ends the rank with its parent, even if it hangs.
    _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    listener = socket.socket(fileno=int(sys.argv[1]))
    rank = int(sys.argv[2])
    secret = channel.receive()
    # A rank that no driver claims gives up.
    with contextlib.suppress(queue.Empty):
        _Rank(rank, listener, secret).work()


if __name__ == "__main__":
    run_child(_serve, bytes)
