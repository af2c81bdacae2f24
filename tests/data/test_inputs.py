"""Encodings, compression, directories and unusable inputs, tested through the commands."""

import bz2
import gzip
import lzma
import struct
import sys
import unicodedata
from functools import partial
from pathlib import Path

import pytest

from charrnn.data import reader, sources
from tests.support.files import SHAKESPEARE_TEXT, TINY_FLAGS, write_file
from tests.support.processes import run_subprocess

TOWNS = [
    prefix + suffix
    for prefix in ("Besanç", "Orlé", "Nîm", "Mâc", "Évr", "Caë")
    for suffix in ("on", "ans", "es", "eux")
]
CLEAN_TEXT = "\n".join(TOWNS) + "\n"


@pytest.fixture
def train_model_bytes(run_command):
    """Return a function that trains for a few steps and returns the model file's content."""

    def train_model(*arguments):
        run_command("train", *arguments, *TINY_FLAGS, "--steps", 4, "--force", "-q")
        return Path("model.safetensors").read_bytes()

    return train_model


def test_bom_crlf_nfd_and_blank_lines_do_not_change_the_model(train_model_bytes):
    unnormalized = "\ufeff\r\n" + unicodedata.normalize("NFD", " \t\r\n\r\n".join(TOWNS))
    expected = train_model_bytes(write_file("clean.txt", CLEAN_TEXT), "--records", "line")
    assert train_model_bytes(write_file("other.txt", unnormalized), "--records", "line") == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_other_encoding_fails_until_encoding_option_is_set(
    train_model_bytes, run_failing_command, encoding
):
    message = run_failing_command("train", write_file("saved.txt", CLEAN_TEXT.encode(encoding)))
    assert all(part in message for part in ("saved.txt", "--encoding", "--bytes"))
    assert train_model_bytes("saved.txt", "--encoding", encoding) == train_model_bytes(
        write_file("clean.txt", CLEAN_TEXT)
    )


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_file_trains_the_same_model_unless_corrupt(
    train_model_bytes, run_failing_command, suffix, module
):
    compressed = module.compress(CLEAN_TEXT.encode())
    assert train_model_bytes(write_file(f"a.{suffix}", compressed)) == train_model_bytes(
        write_file("clean.txt", CLEAN_TEXT)
    )
    for invalid_content in (
        compressed[:-9],
        compressed[:20] + bytes(20) + compressed[40:],
        CLEAN_TEXT.encode(),
    ):
        path = write_file(f"b.{suffix}", invalid_content)
        assert f"cannot read b.{suffix}" in run_failing_command("train", path, "--force")


def compress_zstd(content, **parameters):
    """Return one frame with a checksum and no content size, as `zstd` writes from a pipe."""
    from compression import zstd  # not at module level: GPU machines collect tests on Python 3.12

    parameters["checksum_flag"] = 1
    options = {zstd.CompressionParameter[name]: value for name, value in parameters.items()}
    compressor = zstd.ZstdCompressor(options=options)
    return compressor.compress(content) + compressor.flush()


def compress_pzstd(content):
    """Return two frames, each after a skippable frame that holds its size, as `pzstd` writes."""
    frames = compress_zstd(content[:100]), compress_zstd(content[100:])
    return b"".join(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame for frame in frames)


@pytest.mark.parametrize(
    "compress",
    [compress_zstd, compress_pzstd, partial(compress_zstd, window_log=31)],
    ids=["zstd", "pzstd", "zstd --long=31"],
)
def test_zstd_file_trains_the_same_model(train_model_bytes, run_failing_command, compress):
    compressed = compress(CLEAN_TEXT.encode())
    assert train_model_bytes(write_file("texts/a.txt.zst", compressed)) == train_model_bytes(
        write_file("clean.txt", CLEAN_TEXT)
    )
    assert train_model_bytes("texts", "--include", "*.txt") == train_model_bytes("clean.txt")
    assert "zstd -dc" in run_failing_command(
        "train", write_file("no-suffix", compressed), "--force"
    )
    corrupted = compressed[:30] + bytes(20) + compressed[50:]
    for invalid_content in (
        compressed[:-9],
        corrupted,
        compressed + b"trailing data",
        CLEAN_TEXT.encode(),
    ):
        assert "cannot read b.zst" in run_failing_command(
            "train", write_file("b.zst", invalid_content), "--force"
        )


def test_zstd_bomb_is_rejected(run_failing_command, prose_model, monkeypatch):
    monkeypatch.setattr(sources, "EXPANSION_ALLOWANCE_BYTES", 1 << 20)
    bomb = write_file("bomb.zst", compress_zstd(b"a\n" * (1 << 20)))
    assert "expands over 500 times" in run_failing_command(
        "eval", prose_model, bomb, "--per", "line"
    )


def test_zstd_file_is_rejected_if_python_lacks_the_module(run_failing_command, monkeypatch):
    path = write_file("a.zst", compress_zstd(CLEAN_TEXT.encode()))
    monkeypatch.delattr("compression.zstd")
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    message = run_failing_command("train", path)
    assert "cannot read a.zst" in message and "compression.zstd" in message


def test_compression_bomb_is_rejected_before_any_output(
    run_failing_command, prose_model, monkeypatch
):
    monkeypatch.setattr(sources, "EXPANSION_ALLOWANCE_BYTES", 1 << 20)
    bomb = write_file("bomb.xz", lzma.compress(b"a\n" * (1 << 20)))
    assert "expands over 500 times" in run_failing_command(
        "eval", prose_model, bomb, "--per", "line"
    )


def test_stdin_trains_the_same_model_as_a_file(train_model_bytes):
    result = run_subprocess(
        "train", "-", *TINY_FLAGS, "--steps", 4, "-o", "piped", "-q", input=CLEAN_TEXT.encode()
    )
    assert result == (0, b"", "")
    assert Path("piped").read_bytes() == train_model_bytes(write_file("clean.txt", CLEAN_TEXT))


def test_directory_is_read_in_sorted_order_and_non_text_files_are_skipped(
    run_command, train_model_bytes
):
    names = ["book/a/z.md", "book/b.txt", "book/c"]
    files = [
        write_file(name, SHAKESPEARE_TEXT[index * 500 :][:500]) for index, name in enumerate(names)
    ]
    write_file("book/.git/config", "hidden")
    write_file("book/cover.png", b"\x89PNG\0\0")
    Path("book/a/loop").symlink_to("..")
    output_flags = ["-o", "book/m", "--log", "book/log", "--force"]
    arguments = ["train", "book", *TINY_FLAGS, "--steps", 4, *output_flags]
    stderr = run_command(*arguments).err
    assert "book/.git (hidden)" in stderr and "book/cover.png (binary)" in stderr
    run_command(*arguments)  # the directory now contains the first run's outputs
    assert Path("book/m").read_bytes() == train_model_bytes(*files)
    assert train_model_bytes(
        "book", "--include", "*.md", "--include", "*.txt"
    ) == train_model_bytes(*files[:2])


def test_utf16_txt_file_in_directory_is_not_skipped(run_failing_command, train_model_bytes):
    write_file("wide/a.txt", CLEAN_TEXT.encode("utf-16"))
    write_file("wide/b.md", CLEAN_TEXT.encode("utf-16"))
    assert "wide/a.txt" in run_failing_command("train", "wide")
    clean_path = write_file("clean.txt", CLEAN_TEXT)
    assert train_model_bytes("wide", "--encoding", "utf-16") == train_model_bytes(
        clean_path, clean_path
    )


def test_validation_file_is_excluded_from_training_and_loss_matches_eval(run_command):
    write_file("texts/train.txt", SHAKESPEARE_TEXT[:5000])
    write_file("texts/val.txt", SHAKESPEARE_TEXT[5000:6000] + "ñ")
    stderr = run_command(
        "train", "texts", "--val", "texts/val.txt", "--min-count", 3, *TINY_FLAGS, "--steps", 9
    ).err
    assert "6,001 characters, 1,001 held out" in stderr
    info = run_command("info", "model.safetensors", "--format", "json").rows[0]
    scores = run_command("eval", "model.safetensors", "texts/val.txt", "--format", "json").rows[0]
    assert "ñ" not in info["vocabulary"] and scores["unknown"] >= 1
    assert info["val_loss"] == pytest.approx(scores["nats_per_char"], rel=1e-6)


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        (None, [], "text.txt: no such file"),
        ("", [], "text.txt is empty"),
        ("\ufeff", [], "text.txt is empty"),
        (" \n\n", ["--records", "line"], "text.txt is empty"),
        ("ab", [], "text.txt is too short"),
        (CLEAN_TEXT + "\0", [], "NUL"),
        (CLEAN_TEXT, ["--min-count", 999], "--min-count"),
        (CLEAN_TEXT, ["--val-frac", 0.99], "--val-frac"),
    ],
)
def test_unusable_input_reports_cause_and_writes_no_files(
    run_failing_command, content, flags, expected
):
    if content is not None:
        write_file("text.txt", content)
    assert expected in run_failing_command("train", "text.txt", *flags)
    assert {path.name for path in Path().iterdir()} <= {"text.txt"}


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        (CLEAN_TEXT, [], "--records line"),
        (CLEAN_TEXT, ["--records", "line"], "without validation"),
        (SHAKESPEARE_TEXT[:2000], ["--val-frac", 0.0001], "without validation"),
        (SHAKESPEARE_TEXT[:300], ["--records", "file"], "a single record"),
    ],
    ids=["list", "few records", "fraction rounds to zero", "one record"],
)
@pytest.mark.usefixtures("use_one_thread", "use_one_fold")
def test_small_text_trains_with_default_hyperparameters(run_command, content, flags, expected):
    assert expected in run_command("train", write_file("small.txt", content), *flags).err
    history = run_command("info", "model.safetensors", "--format", "json").rows[0]["history"]
    assert history[-1]["train_loss"] < 0.85 * history[0]["train_loss"]
    assert run_command("sample", "model.safetensors", "--seed", 1).out.strip()


def test_overlong_line_fails_after_earlier_rows_are_written(run_command, prose_model, monkeypatch):
    monkeypatch.setattr(reader, "MAX_LINE_LENGTH", 300_000)
    result = run_command(
        "eval", prose_model, write_file("long", "ok\n" + "x" * 300_001), "--per", "line", status=1
    )
    assert result.out.endswith("\tok\n") and "over 300,000 characters" in result.err
