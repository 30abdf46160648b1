"""Lists of CPUs and of NUMA nodes, as Linux writes them: 0-3,8,10-11."""

import re

from tokenmill.settings.yaml_dialect import as_boolean

_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
_MAX_THREADS = 1024


def parse_list(text: str) -> list[int]:
    numbers: list[int] = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{part!r} is not a number or a rising range")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


def format_list(numbers: set[int]) -> str:
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    ranges = zip(firsts, lasts, strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def cpus_of_ranks(setting: str) -> list[list[int]]:
    """Those that `--cpu-threads-bind` names, if any."""
    if setting in ("auto", "nobind"):
        return []
    return [parse_list(text) for text in setting.split("|")]


def threads_bind(value: object) -> str:
    """Validates `--cpu-threads-bind`."""
    is_on = None if str(value).isdigit() else as_boolean(value)
    if is_on is not None:
        return "auto" if is_on else "nobind"
    try:
        lists = cpus_of_ranks(str(value))
    except ValueError as error:
        raise ValueError(f"should be auto, nobind, or CPUs such as 0-31,64-95, but {error}") from None
    for cpus in lists:
        if len(set(cpus)) < len(cpus):
            raise ValueError("names a CPU twice in one list")
        if len(cpus) > _MAX_THREADS:
            raise ValueError(f"names more than {_MAX_THREADS} CPUs in one list")
    return str(value)
