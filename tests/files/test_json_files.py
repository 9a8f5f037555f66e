import json
import os
from pathlib import Path

import pytest

from rlkernels._files.errors import InputError
from rlkernels._files.json_files import check_version, read_object, read_records

ROWS = [{"logits": [1, 2], "label": "é\u2028"}, {"logits": [3, 4], "nested": {"a": [{}]}}, {}]
LIMIT = 2**20


def lines(rows, ending="\n", **style):
    return "".join(json.dumps(row, ensure_ascii=False, **style) + ending for row in rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "text",
    [
        lines(ROWS),
        lines(ROWS, "\n \t\n") + "\x1a",
        lines(ROWS, indent=2),
        lines(ROWS, "\n\ufeff", indent="\t"),
        lines(ROWS, indent=1).replace(",\n", ",\n\n"),
        lines([ROWS]),
        "\n" + lines([ROWS], indent=0),
        lines([ROWS[:2]], indent=2) + lines(ROWS[2:]),
    ],
    ids=["lines", "blanks", "indented", "joined", "airy", "array", "spread array", "array, then lines"],
)
def test_spellings_of_records(tmp_path, text, newline, encoding):
    (path := tmp_path / "rows").write_bytes(text.replace("\n", newline).encode(encoding))
    assert [record.parse() for record in read_records(path, LIMIT)] == ROWS


def test_a_damaged_record_has_its_place_and_spares_the_others(tmp_path):
    (path := tmp_path / "rows").write_bytes(b'[{"a": 0}]\r\n{\r\n "a": 1\r\n}\r\n\r\n{"a": \r\n{"a": 2}')
    records = list(read_records(path, LIMIT))
    assert [record.place for record in records] == ["item 0", "line 2", "line 6", "line 7"]
    assert [records[index].parse()["a"] for index in (0, 1, 3)] == [0, 1, 2]
    with pytest.raises(ValueError, match="cut off"):
        records[2].parse()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "place", "cause"),
    [
        ('[\n {\n  "a": 0\n },\n {\n  "a": oops\n }\n]\n', "line 6", "Expecting value at character 7"),
        ('\n[\n {"a": 0}\n {"a": 1}\n]\n', "line 4", "Expecting ',' delimiter at character 1"),
        ("[INFO] started\n ", "line 1", "Expecting value at character 1"),
    ],
)
def test_a_damaged_array_is_one_fault_at_its_own_line(tmp_path, text, place, cause, newline):
    (path := tmp_path / "rows").write_bytes((text + '{"a": 2}').replace("\n", newline).encode())
    damaged, appended = read_records(path, LIMIT)
    assert (damaged.place, appended.parse()) == (place, {"a": 2})
    assert (damaged.text + appended.text).encode() == path.read_bytes()
    with pytest.raises(ValueError, match=cause):
        damaged.parse()


@pytest.mark.parametrize("read", [read_object, read_records])
def test_size_and_kind_are_refused_before_reading(tmp_path, read):
    with (path := tmp_path / "large").open("wb") as stream:
        stream.truncate(LIMIT + 1)
    with pytest.raises(InputError, match="large: 1,048,577 bytes; the limit is 1 MiB"):
        read(path, LIMIT)
    with pytest.raises(InputError, match="not a regular file"):
        read(Path(os.devnull), LIMIT)


def test_an_object_names_its_file(tmp_path):
    (path := tmp_path / "config.json").write_text("[]")
    with pytest.raises(InputError, match=r"config\.json: not a JSON object"):
        read_object(path, LIMIT)


@pytest.mark.parametrize("data", [b"\0" * 64, b"\0" * 7 + b'": 1}', b'{"a": "b' + b"\0" * 7])
def test_an_object_that_a_crash_has_zeroed_says_so(tmp_path, data):
    (path := tmp_path / "config.json").write_bytes(data)
    with pytest.raises(InputError, match=r"config\.json: NUL bytes in place of text"):
        read_object(path, LIMIT)


@pytest.mark.parametrize(
    ("stated", "default", "cause"),
    [
        (None, None, "version must be 1; got None"),
        (0, 1, "version must be 1; got 0"),
        (True, 1, "must be a whole number"),
        ("2", 1, "format version 2, from a newer rlkernels"),
    ],
)
def test_versions(stated, default, cause):
    for known in (1, 1.0, "1"):
        check_version({"version": known}, "version", 1)
    with pytest.raises(ValueError, match=cause):
        check_version({"version": stated}, "version", 1, default=default)
