"""Every request and answer of some runs, as CSV."""

import codecs
import csv
import re
from collections.abc import Sequence
from typing import TextIO

from tokenmill.lab.runs.record import read_rows
from tokenmill.lab.runs.rows import AnswerRow, RequestRow, StageRow
from tokenmill.lab.runs.run import RecordedRun

_REQUEST = [name for name in RequestRow.__struct_fields__ if name != "gaps_ms"]
_SERVER = ["simulated", "random_weights"]
_COLUMNS = ["run", "row", "stage", "role", *_REQUEST, "longest_gap_ms", *AnswerRow.__struct_fields__, *_SERVER]


def _cell(value: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    if not isinstance(value, str):
        return value
    text = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", "\ufffd", value)
    if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")):
        return f"'{text}"
    return text


def write_sheet(runs: Sequence[RecordedRun], file: TextIO) -> None:
    # Quoted, so that a spreadsheet which splits on semicolons does not start a cell inside a text.
    writer = csv.DictWriter(file, _COLUMNS, quoting=csv.QUOTE_NONNUMERIC, extrasaction="ignore")
    writer.writeheader()
    for run in runs:
        stage = 0
        role = ""
        for row in read_rows(run.path):
            if isinstance(row, StageRow):
                stage += 1
                role = row.role
            elif isinstance(row, RequestRow | AnswerRow):
                values = {"run": run.path.name, "row": row.__struct_config__.tag}
                values |= {"simulated": run.simulated, "random_weights": run.random_weights}
                values |= {name: getattr(row, name) for name in row.__struct_fields__}
                more = {}
                if isinstance(row, RequestRow):
                    more = {"stage": stage, "role": role, "longest_gap_ms": max(row.gaps_ms, default=None)}
                writer.writerow({name: _cell(value) for name, value in (values | more).items()})


def is_sheet(data: bytes) -> bool:
    return data.removeprefix(codecs.BOM_UTF8).startswith(b'"run","row","stage",')
