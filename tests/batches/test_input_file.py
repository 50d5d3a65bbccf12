"""What fails a batch's file as a whole, and what only a line of it."""

import json

import pytest

from celeriac._cluster import ModelSpec
from celeriac_workers.keeper.batches.input_file import InvalidFile, Line, read_lines, validate

ENDPOINT = "/v1/embeddings"
SPECS = {
    name: ModelSpec(name, "embedding", 10, 10, hub_id=f"org/{name}") for name in ("small", "large")
}


def line(custom_id, model="small", input="é", **members):
    request = {"custom_id": custom_id, "method": "POST", "url": ENDPOINT}
    request |= {"body": {"model": model, "input": input}} | members
    return json.dumps(request, ensure_ascii=False).encode()


def read(content, skip=0):
    return list(read_lines([content[:7], content[7:]] if content else [], ENDPOINT, skip))


def mistakes_of(content):
    with pytest.raises(InvalidFile) as raised:
        validate(read(content), ENDPOINT, SPECS)
    return [(mistake.code, mistake.line) for mistake in raised.value.mistakes]


@pytest.mark.parametrize(
    ("start", "between", "end"),
    [
        (b"", b"\n", b""),
        (b"\xef\xbb\xbf", b"\r\n", b"\r\n"),
        (b"\n", b" \n\n", b"\n\n"),
        (b"", b"\r", b""),
    ],
)
def test_a_file_as_an_editor_saves_it_gives_the_same_lines(start, between, end):
    content = start + between.join([line("a"), line("b", "org/small", "x\u2028y")]) + end

    assert [(it.custom_id, it.body["input"]) for it in read(content)] == [
        ("a", "é"),
        ("b", "x\u2028y"),
    ]
    assert [it.custom_id for it in read(content, skip=1)] == ["b"]
    assert validate(read(content), ENDPOINT, SPECS) == (SPECS["small"], 2)


@pytest.mark.parametrize(
    ("bad", "custom_id", "cause"),
    [
        (line("b")[:-9], None, "Line 2 can't be read"),
        (line("b").decode().encode("latin-1"), None, "Line 2 is not UTF-8"),
        (b"[" * 5000 + b"]" * 5000, None, "nested deeper than 64"),
        (line("b", input="x" * 2**24), None, "larger than the limit of 16 MiB"),
        (b'"text"', None, "Expected `object`"),
        (line(7), None, "custom_id"),
        (line("b", body=None), "b", "body"),
        (line("b", method="GET"), "b", "has the method 'GET'"),
        (line("b", url="/v1/completions"), "b", "needs /v1/embeddings"),
    ],
    ids=range(9),
)
def test_a_bad_line_spoils_no_other(bad, custom_id, cause):
    first, second, third = lines = read(b"\n".join([line("a"), bad, line("c")]))

    assert (first.mistake, second.custom_id, third.mistake) == (None, custom_id, None)
    assert cause in second.mistake.message
    assert validate(lines, ENDPOINT, SPECS) == (SPECS["small"], 3)


@pytest.mark.parametrize(
    ("lines", "mistakes"),
    [
        ([], [("empty_file", None)]),
        ([line("a").decode().encode("utf-16")], [("invalid_file", None)]),
        ([b"[", line("a"), b"]"], [("invalid_file", None)]),
        ([line("a"), line("b"), line("a")], [("duplicate_custom_id", 3)]),
        ([line("a"), line("b", "large")], [("mismatched_model", 2)]),
        ([line("a", "smal"), b"{}"], [("model_not_found", 1), ("invalid_request", 2)]),
        ([line("a", input=["x"] * 50_000), line("b")], [("too_many_tasks", 2)]),
    ],
    ids=range(7),
)
def test_a_fault_of_the_whole_file_is_named_with_its_line(lines, mistakes):
    assert mistakes_of(b"\n".join(lines)) == mistakes


def test_a_file_may_have_50_000_lines_and_no_more():
    lines = [Line(n, str(n), {"model": "small"}) for n in range(50_001)]

    assert validate(lines[:-1], "/v1/completions", SPECS)[1] == 50_000
    with pytest.raises(InvalidFile) as raised:
        validate(lines, "/v1/completions", SPECS)
    assert "up to 50,000 lines" in raised.value.mistakes[0].message
