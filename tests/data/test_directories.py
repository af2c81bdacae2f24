"""Directories with files other than UTF-8 text, and the errors for input that is not text."""

import gzip
import io
import lzma
import os
import tarfile
import unicodedata
import zipfile
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import charrnn
from charrnn.config.schema import InputConfig, TextFormat
from charrnn.data import formats
from charrnn.data.decoding import decode_chunks
from charrnn.data.reader import TextReader
from charrnn.data.sources import expand_inputs
from tests.support.files import SHAKESPEARE_TEXT, TINY_FLAGS, write_file
from tests.support.processes import run_subprocess

SHORT_RUN_FLAGS = [*TINY_FLAGS, "--steps", 3]


def make_zip_archive(member_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(member_name, SHAKESPEARE_TEXT[:200])
    return buffer.getvalue()


def make_tar_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


def test_charrnn_outputs_are_skipped_unless_they_are_the_only_input(run_command):
    write_file("a.txt", SHAKESPEARE_TEXT[:3000])
    first_run = run_command("train", ".", *SHORT_RUN_FLAGS, "-o", "first", "--log", "first.jsonl")
    write_file("stderr.txt", first_run.err)
    run_command("inspect", "first", "--length", 50)
    Path("report.html").rename("renamed.txt")
    outputs = ["first", "first.jsonl", "first.resume", "renamed.txt", "stderr.txt"]
    for inputs in (["."], ["a.txt", *outputs]):  # the second is what a shell glob gives
        stderr = run_command("train", *inputs, *SHORT_RUN_FLAGS, "--force", "-q").err
        assert stderr.count("warning: skipped first, first.jsonl, first.resume and 2 more") == 1
        assert Path("model.safetensors").read_bytes() == Path("first").read_bytes()
    run_command("inspect", "first", "--length", 50)
    run_command("train", "--resume", "first", "--steps", 4)
    assert expand_inputs(["renamed.txt"], InputConfig()) == ["renamed.txt"]


def test_output_detection_matches_onnx_export_but_not_similar_text(prose_model):
    for head in (b'{"step": 1, "name": "mix"}', b"<!doctype html><title>A", b"charrnn: a tool"):
        assert formats.detect_output_type(head) is None
    pytest.importorskip("onnx")
    assert formats.detect_output_type(charrnn.load(prose_model).to_onnx()) == "export"


def test_redirected_stdout_file_is_not_read(run_command, prose_model):
    write_file("texts/a.txt", SHAKESPEARE_TEXT[:300])
    with open("texts/scores.txt", "w") as scores_file:
        run_subprocess("eval", prose_model, "texts", "--per", "file", stdout=scores_file)
    assert Path("texts/scores.txt").read_text().split()[1:] == [os.path.join("texts", "a.txt")]


def test_every_command_warns_of_skipped_files(run_command, prose_model):
    write_file("texts/a.md", SHAKESPEARE_TEXT[:300])
    write_file("texts/b.md", SHAKESPEARE_TEXT[:300].encode("utf-16"))
    for index in range(4):
        write_file(f"texts/.{index}", "hidden")
        write_file(f"texts/a{index}.png", b"\x89PNG\0")
    for arguments in (
        ["train", "texts", *SHORT_RUN_FLAGS],
        ["train", "texts/a.md", "--val", "texts", *SHORT_RUN_FLAGS, "--force"],
        ["eval", prose_model, "texts"],
        ["sample", prose_model, "--exclude", "texts", "--length", 9],
        ["inspect", prose_model, "texts", "--length", 50],
    ):
        stderr = run_command(*arguments, "-q").err
        assert stderr.count("warning: skipped") == 3
        assert "b.md (utf-16, not utf-8)" in stderr
        assert "and 1 more (binary)" in stderr


@pytest.mark.parametrize(
    ("content", "flags", "expected", "unexpected"),
    [
        (b"one\rit\xd5s a caf\x8e\r", [], "line 2, byte 7 is 0xd5", "--encoding cp1252"),
        (b"one\r\ncr\x8fme\r", ["--encoding", "cp1252"], "line 2, byte 8 is 0x8f", "as cp1252"),
        (b"one\ntwo\n\0", [], "line 3, byte 9 is a NUL; remove", "--encoding"),
        (b"one\ntwo\n" + bytes(500), [], "line 3, byte 9 is a NUL; remove", "--encoding"),
        ("one\né".encode()[:-1], [], "line 2, byte 5 is 0xc3; it ends inside", "--encoding cp1252"),
        ("one".encode("utf-16"), [], "use --encoding utf-16", "utf-32"),
        ("one".encode("utf-32"), [], "use --encoding utf-32", "utf-16"),
        ("one two".encode("utf-16-le"), [], "--encoding utf-16-le", "remove"),
        (make_zip_archive("a.txt"), [], "a zip archive, not text; extract", "--"),
        (make_zip_archive("[Content_Types].xml"), [], "spreadsheet, not text; save it as", "--"),
        (make_tar_archive(), [], "an archive, not text; extract", "--"),
        (gzip.compress(b"one"), [], "gzip -dc", "--"),
        (gzip.compress(b"one"), ["--encoding", "latin-1"], "gzip -dc", "--"),
        (lzma.compress(b"one"), [], "xz -dc", "--"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decoding_error_gives_position_and_matching_remedy(
    run_failing_command, prose_model, content, flags, expected, unexpected
):
    train_message = run_failing_command("train", write_file("saved", content), *flags)
    assert "saved is" in train_message
    assert expected in train_message
    assert unexpected not in train_message
    eval_message = run_failing_command("eval", prose_model, "saved", *flags)
    assert expected in eval_message
    assert "--bytes" not in eval_message


@pytest.mark.parametrize(
    ("content", "expected"),
    [("one".encode("utf-16"), "encoding='utf-16'"), (b"PAR1\x15\0", "input_format='parquet'")],
    ids=["utf-16", "parquet"],
)
def test_decoding_error_names_keyword_in_python(content, expected):
    with pytest.raises(charrnn.InputError, match=expected):
        list(decode_chunks([content], "utf-8", "saved"))


def test_mixed_encoding_error_advises_converting_the_file(run_failing_command, prose_model):
    write_file("texts/a.txt", "café\n" * 9)
    write_file("texts/b.txt", ("café\n" * 9).encode("cp1252"))
    message = run_failing_command("train", "texts")
    assert "b.txt is not utf-8" in message
    assert "UTF-8 or, only if all the inputs" in message
    assert "--bytes" in message
    assert "--bytes" not in run_failing_command("train", "texts", "--init-from", prose_model)


def test_compressed_stdin_is_identified(prose_model):
    result = run_subprocess("eval", prose_model, input=gzip.compress(b"one"))
    assert "standard input is gzip data" in result.err


@given(
    st.text("a\r\né春😀", max_size=20),
    st.sampled_from([("utf-8", b"\xe6\x98!"), ("utf-16-le", b"\0\xd8a\0"), ("gb18030", b"\x81 ")]),
    st.booleans(),
    st.integers(1, 9),
)
def test_error_position_is_independent_of_chunk_size(text, case, is_nul, chunk_size):
    encoding, invalid_bytes = case
    valid_bytes = text.encode(encoding)
    if is_nul:
        invalid_bytes = "\0".encode(encoding)
    content = valid_bytes + invalid_bytes + "more".encode(encoding)
    chunks = [content[start : start + chunk_size] for start in range(0, len(content), chunk_size)]
    line_number = text.replace("\r\n", "\n").replace("\r", "\n").count("\n") + 1
    expected = f"line {line_number}, byte {len(valid_bytes) + 1} is"
    with pytest.raises(charrnn.InputError, match=expected):
        list(decode_chunks(chunks, encoding, "x"))


@given(st.lists(st.text("a\u0301\u0323\u0f73\u0344\u0345😀\u2260", max_size=4), max_size=4))
def test_long_combining_mark_runs_normalize_to_nfc(patterns):
    text = "e" + "".join(pattern * 40 for pattern in patterns)
    assert TextReader(TextFormat(), InputConfig()).normalize_text(text) == unicodedata.normalize(
        "NFC", text
    )


def test_long_combining_mark_runs_are_sorted_before_unicodedata_gets_them(monkeypatch):
    normalize = unicodedata.normalize
    inversion_counts = []

    def normalize_and_count_inversions(form, text):
        decomposed = "".join(normalize("NFD", character) for character in text)
        classes = map(unicodedata.combining, decomposed)
        inversion_counts.append(sum(left > right > 0 for left, right in pairwise(classes)))
        return normalize(form, text)

    monkeypatch.setattr(unicodedata, "normalize", normalize_and_count_inversions)
    text = "a" + "\u0301\u0323\u0f73" * 500
    reader = TextReader(TextFormat(), InputConfig())
    assert (
        reader.normalize_text(text)
        == "".join(reader.normalize_chunks([text]))
        == normalize("NFC", text)
    )
    assert inversion_counts
    assert not any(inversion_counts)


def test_text_passed_as_path_raises_short_error_with_hint(prose_model):
    model = charrnn.load(prose_model)
    for function, hint in (
        (charrnn.train, "text="),
        (model.report, "text="),
        (model.score_files, "score"),
    ):
        for text in ("Some text.\nMore.", SHAKESPEARE_TEXT[:9999], "a\0b"):
            with pytest.raises(charrnn.InputError, match=f"no such file.*; .*{hint}") as error:
                function(text)
            assert len(str(error.value)) < 300
            assert "\n" not in str(error.value)
