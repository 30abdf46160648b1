import codecs
import json

import pytest

from tokenmill import SettingsError
from tokenmill.batch.lines import read_lines

REQUESTS = [{"custom_id": name, "url": "/v1/completions", "body": {"prompt": name}} for name in "ab"]


@pytest.fixture
def read(tmp_path):
    def from_text(text, mark=b""):
        (tmp_path / "in.json").write_bytes(mark + text.encode())
        return list(read_lines(tmp_path / "in.json"))

    return from_text


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8 + b"\n"])
def test_an_array_gives_the_requests_that_lines_do(read, indent, mark):
    as_lines = read("\n".join(map(json.dumps, REQUESTS)))
    first, second, third = read(json.dumps([*REQUESTS, 7], indent=indent), mark)
    assert [(line.id, line.request.prompts) for line in (first, second)] == [
        (line.id, line.request.prompts) for line in as_lines
    ]
    assert (third.number, bool(third.error)) == (3, True)


def test_a_first_line_that_is_an_array_spoils_only_itself(read):
    assert [bool(line.error) for line in read("[1]\n" + json.dumps(REQUESTS[0]))] == [True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(REQUESTS, indent=2)[:-5], "begins a JSON array, but is not valid JSON"),
        (json.dumps(REQUESTS[0], indent=2), "over several lines"),
    ],
)
def test_other_json_over_several_lines_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(SettingsError, match=cause):
        read(text)
