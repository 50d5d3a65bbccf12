import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celeriac._rows import BadFile, BadRow
from celeriac_cli.bulk.rows import RowFile

TEXTS = ["Good, really; good", 'Two\nlines, "quoted"', "text", "Café"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")

    def read(name, content, column=None):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        file = RowFile(folder / name, None, column)
        found = [str(row) if isinstance(row, BadRow) else row for row in file]
        assert file.count() == len(found)
        return found

    return read


def table(header=("id", "text"), texts=TEXTS, **dialect):
    saved = io.StringIO()
    writer = csv.writer(saved, lineterminator="\n", **dialect)
    writer.writerows([header, *([n, text][-len(header) :] for n, text in enumerate(texts))])
    return saved.getvalue()


SAVED = {
    "clean": table(),
    "BOM": "\ufeff" + table(header=["text"]),
    "CRLF": table().replace("\n", "\r\n"),
    "CR": table().replace("\n", "\r"),
    "no last newline": table().rstrip(),
    "blank rows": "\n" + table().replace("\n2,", "\n\n , \n,\n2,") + "\n\n",
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "all quoted": table(delimiter=";", quoting=csv.QUOTE_ALL),
    "another case": table(header=["ID", " Text "]),
    "title": "Reviews, 2026; all text\n\n" + table(),
    "padded title": "Reviews;\n;\n" + table(delimiter=";"),
    "title over one column": "Reviews\n" + table(header=["text"]),
    "one column with bare commas": table(header=["text"], delimiter="\t"),
    "Excel's sep line": "sep=;\n" + table(delimiter=";"),
    "typed with spaces": 'id, text\n0, "Good, really; good"\n1, "Two\nlines, ""quoted"""\n2, text\n3, Café',  # noqa: E501
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_rows(read, form):
    assert read("in.csv", SAVED[form], "text") == TEXTS


@given(
    st.lists(st.text('ab ,;\t|"\né', min_size=1).filter(str.strip), max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([["id", "text"], ["text"]]),
)
def test_whatever_a_csv_writer_wrote_is_read_back(read, texts, delimiter, header):
    assert read("in.csv", table(header, texts, delimiter=delimiter), "text") == texts


def test_the_exact_name_wins_between_columns_that_differ_in_case(read):
    assert read("in.csv", "Text,text\na,b\n", "text") == ["b"]


def test_a_cell_may_be_longer_than_the_csv_modules_limit(read):
    assert read("in.csv", table(texts=["x" * 200_000]), "text") == ["x" * 200_000]


def test_text_is_one_input_a_line(read):
    assert read("in.TXT", '\ufeffa, b \r\n\r\n  \r\n 12\u2028"c"') == ["a, b", ' 12\u2028"c"']


def test_json_lines_are_sent_whole_or_by_member(read):
    content = '\ufeff{"Text": "a", "n": 1}\r\n\r\n{"text": null}'

    assert read("in.jsonl", content) == [{"Text": "a", "n": 1}, {"text": None}]
    assert read("in.jsonl", content, "text") == ["a", None]


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("in.csv", b"2,a, b", "3 cells and the header has 2"),
        ("in.csv", b"2", "nothing under 'text'"),
        ("in.csv", b'2,"a" b', "a quote that is not closed"),
        ("in.csv", b"2,caf\xe9", "not UTF-8"),
        ("in.jsonl", b'{"text": ', "can't be read"),
        ("in.jsonl", b"[" * 100_000, "can't be read"),
        ("in.jsonl", b'{"text": "caf\xe9"}', "not UTF-8"),
        ("in.jsonl", b'{"body": 1}', "no member named 'text', among 'body'"),
        ("in.jsonl", b"[1]", "not an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_names_its_line_and_spares_its_neighbours(read, name, bad, cause):
    frame = b"id,text\n1,a\n%s\n3,c" if name == "in.csv" else b'{"text":"a"}\n\n%s\n{"text":"c"}'

    before, error, after = read(name, frame % bad, "text")

    assert (before, after) == ("a", "c")
    assert error.startswith("Line 3 ") and cause in error


@pytest.mark.parametrize(
    ("name", "content", "column", "cause"),
    [
        ("in.csv", "Reviews\n" + table(), None, "with --column. Line 2 has: 'id', 'text'"),
        ("in.csv", table(delimiter=";"), "body", "named 'body'. Line 1 has: 'id', 'text'"),
        ("in.csv", "TEXT,Text\na,b\n", "text", "Columns 1 and 2 are both"),
        ("in.csv", "Text\n" + table(), "text", "Lines 1 and 2 could each be the header"),
        ("in.csv", "Text,\n" + table(), "text", "Lines 1 and 2 could each be the header"),
        ("in.csv", 'id,text\n1,"a\n2,b\n3,"c"\n', "text", "quote on line 2 is not closed"),
        ("in.csv", "", "text", "no header"),
        ("in.txt", "a\nb\n".encode("utf-16"), None, "not UTF-8"),
        ("in.csv", table().encode("utf-16-le"), "text", "not UTF-8"),
        ("in.txt", "id,text\n", "text", "no columns"),
        ("in.jsonl", '[\n"a",\n"b"\n]', None, "JSON over many lines"),
        ("in.jsonl", '{"a": 1}\n{"a": 2}', "text", "No row can be read. Line 1 has no member"),
        ("in.xlsx", "", None, "--format"),
    ],
)
def test_a_file_that_is_ambiguous_or_unreadable_is_refused_with_the_cause(
    read, name, content, column, cause
):
    with pytest.raises(BadFile, match=cause):
        read(name, content, column)


def test_a_line_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("celeriac._rows.MAX_LINE", 100)

    with pytest.raises(BadFile, match="Line 2 is past the limit"):
        read("in.txt", "a\n" + "b" * 101)


@pytest.mark.parametrize(
    "content",
    [
        '\ufefftext\n"Good, really"\nBad\nCafé\n',
        "Review text\nGood, really\nBad\n\nCafé\n\n",
        'text,\n"Good, really",\nBad,\nCafé,',
    ],
)
def test_a_table_of_one_column_needs_no_name_for_it(read, content):
    assert read("in.csv", content) == ["Good, really", "Bad", "Café"]


@pytest.mark.parametrize(
    "content",
    [
        table(),
        'Reviews\n""\ntext\na\n',
        "Reviews\nOf 2026\n" + table(delimiter=";") + "Total\n",
        "Reviews\nOf 2026\n\ntext\na\n",
        "# Source: shop\ntext\na\n",
        "It was very good.\nBad\n",
    ],
)
def test_a_table_that_may_have_more_columns_a_title_or_no_header_still_needs_one(read, content):
    with pytest.raises(BadFile, match="Name the column"):
        read("in.csv", content)
