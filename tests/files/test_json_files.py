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
    assert [record.fields() for record in read_records(path, LIMIT)] == ROWS


def test_a_damaged_record_has_its_place_and_spares_the_others(tmp_path):
    (path := tmp_path / "rows").write_bytes(b'[{"a": 0}]\r\n{\r\n "a": 1\r\n}\r\n\r\n{"a": \r\n{"a": 2}')
    records = list(read_records(path, LIMIT))
    assert [record.place for record in records] == ["item 0", "line 2", "line 6", "line 7"]
    assert [records[index].fields()["a"] for index in (0, 1, 3)] == [0, 1, 2]
    with pytest.raises(ValueError, match="cut off"):
        records[2].fields()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n {\n  "a": 0\n },\n {\n  "a": oops\n }\n]\n', "line 6 column 8"),
        ('{\n "a": {"b": 1},\n "c": "cut\n', "line 4 column 3"),
        ("[INFO] started\n", "line 1 column 2"),
    ],
)
def test_a_damaged_record_of_many_lines_is_one_fault(tmp_path, text, cause):
    (path := tmp_path / "rows").write_text(text + '{"a": 2}')
    damaged, appended = read_records(path, LIMIT)
    assert (damaged.place, appended.fields()) == ("line 1", {"a": 2})
    with pytest.raises(ValueError, match=cause):
        damaged.fields()


@pytest.mark.parametrize("read", [read_object, read_records])
def test_size_and_kind_are_refused_before_reading(tmp_path, read):
    with (path := tmp_path / "large").open("wb") as stream:
        stream.truncate(LIMIT + 1)
    with pytest.raises(InputError, match="large: 1,048,577 bytes; the limit is 1 MiB"):
        read(path, LIMIT)
    with pytest.raises(InputError, match="not a regular file"):
        read(Path(os.devnull), LIMIT)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"[{}]", "not a JSON object"), (b"{}{}", "more than one"), (b"{} x", "cut off"), (b"\0" * 64, "cut off")],
)
def test_an_object_names_its_file(tmp_path, data, cause):
    (path := tmp_path / "config.json").write_bytes(data)
    with pytest.raises(InputError, match=rf"config\.json: {cause}"):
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
