"""Seeded mutations of valid input, and a cap on what one input may cost."""

import contextlib
import copy
import json
import os
import random
import re
import resource
import signal

import psutil

# `make fuzz` multiplies the rounds, and takes another seed.
SCALE, SEED = int(os.environ.get("FUZZ_SCALE", 1)), os.environ.get("FUZZ_SEED", "0")
_NUMBERS = [0, 1, -1, 2, 3, 7, 255, 65_536, 2**31, 2**32 + 1, 2**63, -(2**63) - 1, 10**40, 0.5, -0.0, 1e-320, 1e308]
_TEXTS = [
    "",
    " ",
    "a",
    "\0",
    "\n",
    "😀",
    "%s{0}",
    "../x",
    "9" * 400,
    "9" * 5000,
    "<|turn|>",
    "null",
    "{",
    "-1",
    "nan",
    "1e999",
]
_VALUES = [None, True, False, *_NUMBERS, *_TEXTS, [], {}, [[]], [None], [{}], {"": None}]
_BYTES = [b"\0", b"\xff", b"\n", b"\r", b"\n\n", b'"', b"\\", b",", b"{", b"]", b"\\ud800", b"\xff" * 8, b"[" * 2000]


class OverTime(BaseException):
    """Not an `Exception`, so that the code under test cannot swallow it."""


@contextlib.contextmanager
def capped(seconds=10, megabytes=1024):
    """The time is this process's own, so a busy machine does not count against it."""

    def stop(*_):
        raise OverTime

    before, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (megabytes << 20), before[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


class Fuzzer(random.Random):
    def value(self, original):
        """With one or two of its parts replaced, removed, repeated or moved."""
        root = copy.deepcopy(original)
        for _ in range(self.choice([1, 1, 2])):
            if not (places := list(_places(root))):
                break
            (owner, key), (other, other_key), step = self.choice(places), self.choice(places), self.randrange(8)
            if step == 0:
                del owner[key]
            elif step == 1:
                owner[key] = copy.deepcopy(other[other_key])
            elif step == 2 and isinstance(owner, list):
                owner.insert(self.randrange(len(owner)), copy.deepcopy(owner[key]))
            elif step < 6 and isinstance(owner[key], str):
                owner[key] = self.choice([self.text(owner[key]), self.choice(_TEXTS)])
            elif step < 6 and isinstance(owner[key], int | float):
                owner[key] = self.choice(_NUMBERS)
            else:
                owner[key] = copy.deepcopy(self.choice(_VALUES))
        return root

    def data(self, data):
        for _ in range(self.choice([1, 1, 2, 4])):
            start, other = self.randint(0, len(data)), self.randint(0, len(data))
            if (numbers := list(re.finditer(rb"\d+", data))) and self.random() < 0.25:
                start, end = self.choice(numbers).span()
                data = data[:start] + str(self.choice(_NUMBERS)).encode() + data[end:]
                continue
            new = self.choice([b"", self.randbytes(1), self.choice(_BYTES), data[other:][: self.randint(1, 40)]])
            data = data[:start] + new + data[start + self.choice([0, 1, len(new), len(new), 20, len(data)]) :]
        return data

    def text(self, text):
        return self.data(text.encode()).decode(errors="ignore")

    def lines(self, values, spell=lambda text: text + "\n"):
        """Either the values or their spelling is changed."""
        spelling = self.random() < 0.3
        changed = values if spelling else self.value(values)
        data = "".join(spell(json.dumps(each)) for each in changed).encode()
        return self.data(data) if spelling else data

    def pieces(self, data):
        cuts = sorted(self.randint(0, len(data)) for _ in range(self.randrange(6)))
        return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def fuzz(rounds, make, check, refusals=(), seconds=10):
    """Fails with the shortest input for each kind of fault, and if the inputs were all taken or all refused."""
    fuzzer, faults, taken = Fuzzer(SEED), {}, 0
    for _ in range(rounds * SCALE):
        given = make(fuzzer)
        try:
            with capped(seconds):
                taken += check(given) is not False
        except refusals:
            pass
        except (Exception, OverTime) as error:
            trace = error.__traceback__
            while trace.tb_next:
                trace = trace.tb_next
            place = f"{type(error).__name__} at {trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}"
            found = f"{place}: {str(error)[:300]}\n  {given!r:.1200}"
            faults[place] = min(faults.get(place, found), found, key=len)
    assert not faults, "\n".join(faults.values())
    assert 0 < taken < rounds * SCALE
