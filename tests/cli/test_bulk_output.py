"""Kept columns, CSV output, and resuming either format. No gateway takes part."""

import csv
import json

import msgspec
import pytest

from celeriac._jobs import JobError
from celeriac._rows import BadFile
from celeriac_cli.bulk.formats import Line
from celeriac_cli.bulk.output import open_output
from celeriac_cli.bulk.rows import RowFile

TABLE = 'ID;Status;text\n007;=1+1;a\n8;"two\nlines, ""quoted""";b\n9;é;\n'
OUTPUTS = ['"\r\n1,succeeded,,,,,,0\r\n', {"text": "@home", "tokens": 2}]


def line(row, output):
    encoded = msgspec.Raw(msgspec.json.encode(output))
    return Line(row=row, status="succeeded", output=encoded, digest=f"d{row}")


LINES = [
    *(line(row, output) for row, output in enumerate(OUTPUTS, 1)),
    Line(row=3, status="failed", error=JobError("bad_row", "Empty: no text."), digest="d3"),
]


@pytest.fixture
def write(tmp_path):
    def write(name, keep=("id", "status"), lines=LINES, source=("in.csv", TABLE)):
        """Gives the output's path, and the counts that it had before."""
        (tmp_path / source[0]).write_bytes(source[1].encode(errors="surrogateescape"))
        rows = RowFile(tmp_path / source[0], None, "text", keep)
        rows.count()
        with open_output(tmp_path / name, rows) as output:
            output.pass_finished(each.digest for each in lines)
            found = output.counts.rows, output.counts.first_failure
            for each in lines[found[0] :]:
                output.write(each)
        return tmp_path / name, found

    return write


def table_in(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_json_lines_get_the_kept_columns_under_names_that_hide_no_result(write):
    lines = map(json.loads, write("out.jsonl")[0].read_text().splitlines())

    assert [(it["id"], it["input_status"], it["status"]) for it in lines] == [
        ("007", "=1+1", "succeeded"),
        ("8", 'two\nlines, "quoted"', "succeeded"),
        ("9", "é", "failed"),
    ]


def test_csv_has_the_text_in_one_column_and_the_rest_of_the_output_beside_it(write):
    rows = table_in(write("out.CSV")[0])

    names = ("id", "input_status", "output", "details", "error")
    assert [tuple(map(row.get, names)) for row in rows] == [
        ("007", "'=1+1", OUTPUTS[0], "", ""),
        ("8", 'two\nlines, "quoted"', "'@home", '{"tokens":2}', ""),
        ("9", "é", "", "", "bad_row: Empty: no text."),
    ]


def test_no_text_is_left_for_a_spreadsheet_to_run_and_numbers_stay_numbers(write):
    formulas = ["=1", "+1", "-1+1", "- a list", "@a", "\ta", "\ra", " \n=1", "\uff1d1", "'=1"]
    others = {"a=1": "a=1", "'tis": "'tis", "-1.5": "-1.5", -2e-9: "-2e-9", "a\0b": "a\0b"}
    lines = [line(row, output) for row, output in enumerate([*formulas, *others], 1)]

    cells = [row["output"] for row in table_in(write("out.csv", (), lines)[0])]

    assert cells == [*(f"'{text}" for text in formulas), *others.values()]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize("tail", [b"", b"\0" * 300], ids=["cut", "zeros"])
def test_an_output_that_was_cut_at_any_byte_resumes_to_the_same_file(write, name, tail):
    path, _ = write(name)
    whole, rows_found = path.read_bytes(), []

    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size] + tail)
        rows, first_failure = write(name)[1]
        rows_found.append(rows)
        assert path.read_bytes() == whole

    assert rows_found == sorted(rows_found) and set(rows_found) == {0, 1, 2, 3}
    assert first_failure.error == LINES[2].error


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize(
    "change", [{"keep": ()}, {"keep": ("id",)}, {"source": ("in.csv", TABLE.replace("007", "7"))}]
)
def test_an_output_with_other_kept_columns_is_refused_and_left_alone(write, name, change):
    before = write(name)[0].read_bytes()

    with pytest.raises(BadFile, match=r"can't be resumed\. Its (header|row 1 has other kept)"):
        write(name, **change)
    assert write(name)[0].read_bytes() == before


def test_the_input_is_not_taken_for_its_own_output(write, tmp_path):
    with pytest.raises(BadFile, match="header is not"):
        write("in.csv")
    assert (tmp_path / "in.csv").read_text() == TABLE


def test_a_kept_member_of_json_lines_keeps_its_type_and_may_be_absent_from_some(write):
    source = ("in.jsonl", '{"text": "a", "id": [1]}\n{"text": "b"}\n{oops')

    lines = write("out.jsonl", ("id",), source=source)[0].read_text().splitlines()

    assert [json.loads(each)["id"] for each in lines] == [[1], None, None]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (("in.csv", "ident,text\n1,a\n"), "No column is named 'id'. Line 1 has: 'ident', 'text'"),
        (("in.csv", "id,text\ncaf\udce9,a\n"), "Line 2 is not UTF-8"),
        (("in.jsonl", '{"text": "a"}'), "No row has a member named 'id'"),
    ],
)
def test_a_column_that_cannot_be_kept_is_named_before_anything_is_written(
    write, tmp_path, source, cause
):
    with pytest.raises(BadFile, match=cause):
        write("out.csv", ("id",), source=source)
    assert not (tmp_path / "out.csv").exists()
