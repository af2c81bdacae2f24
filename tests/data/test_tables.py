"""Reading of tables as common tools write them, and the errors for malformed ones."""

import csv
import gzip
import io
import json

import pytest

import charrnn
from charrnn.config.schema import ColumnConfig, InputConfig, TaskConfig, TrainingConfig
from charrnn.data.example_reader import ExampleReader
from charrnn.data.examples import load_examples
from charrnn.data.tables.json_rows import read_json
from tests.support.files import write_file

ROWS = [("Müller, Hans", "de"), ('O"Neil', "en"), ("Lefèvre; Luc", "fr"), ("Smith", "en")]
CLASSIFY = TaskConfig("classify")
NAMED_COLUMNS = ColumnConfig(("name",), "ORIGIN")


def format_csv(delimiter, rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(
        [("id", " Name", "Origin"), *((index, *row) for index, row in enumerate(rows))]
    )
    return text.getvalue()


def read_pairs(path, columns=NAMED_COLUMNS, task_config=CLASSIFY, **input_options):
    """Return the (text, target) pairs of the table `path`."""
    reader = ExampleReader(task_config, columns, InputConfig(**input_options))
    return [example[:2] for example in reader.read_examples(str(path))]


def quote_cell(text):
    return '"' + text.replace('"', '""') + '"'


OBJECTS = [{"Origin": origin, "name": name} for name, origin in ROWS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("a.csv", format_csv(delimiter)) for delimiter in ",;\t"),
        (
            "a.CSV",
            "\ufeffSurnames, 2020\r\n\r\n" + format_csv(";", quoting=csv.QUOTE_ALL) + ";;\r\n\r\n",
        ),
        ("a.csv", "sep=;\n" + format_csv(";")),
        ("a.csv.gz", gzip.compress(format_csv(",").encode())),
        (
            "a.txt",
            "Title\n\nname\torigin\n" + "\n".join(f"{text} \t{label}" for text, label in ROWS),
        ),
        ("a.jsonl", "\n\n".join(map(json.dumps, OBJECTS))),
        ("a.json", json.dumps(OBJECTS, indent=2)),
        ("a.json", "\n".join(json.dumps(row, indent=2) for row in OBJECTS)),
        ("a.json", json.dumps({"version": 1, "data": OBJECTS})),
        ("a.json", json.dumps({key: [row[key] for row in OBJECTS] for key in OBJECTS[0]})),
        ("a.ndjson", "\r\n".join(map(json.dumps, OBJECTS))),
        ("a.csv", format_csv(",", lineterminator="\r") + '9,"\n",\r'),
        ("a.jsonl", "\r".join(map(json.dumps, OBJECTS))),
        (
            "a.csv",
            "name, origin\n"
            + "".join(f"{quote_cell(text)}, {quote_cell(label)}\n" for text, label in ROWS),
        ),
        ("a.tsv", format_csv("\t", quoting=csv.QUOTE_ALL)),
        # R's write.table: row names without a heading, and a backslash before a quotation mark.
        (
            "a.tsv",
            '"name"\t"origin"\n'
            + "".join(
                f'"{index}"\t{json.dumps(text, ensure_ascii=False)}\t"{label}"\n'
                for index, (text, label) in enumerate(ROWS)
            )
            + '"9"\t"Nobody"\tNA\n',
        ),
    ],
)
def test_all_formats_and_dialects_yield_the_same_rows(tmp_path, name, content):
    assert read_pairs(write_file(tmp_path / name, content)) == ROWS


def test_fasttext_lines_and_multiline_cells_are_read(tmp_path):
    content = "".join(f"__label__{label} {text}\n" for text, label in ROWS)
    assert read_pairs(write_file(tmp_path / "a", content), ColumnConfig()) == ROWS
    mixed_path = write_file(tmp_path / "b", "one\tx\ntwo __label__y\nthree __label__z four\n")
    assert read_pairs(mixed_path, ColumnConfig()) == [
        ("one", "x"),
        ("two", "y"),
        ("three four", "z"),
    ]
    assert read_pairs(write_file(tmp_path / "a.csv", format_csv(",", [("a\r\nb", "c")]))) == [
        ("a\nb", "c")
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "name,origin\na,b\nMüller, Hans,de\n", "line 3: the row has 3 cells, not 2"),
        ("a.csv", 'name,origin\na,b\n"c,d\ne,f\n', "line 3: not valid CSV"),
        ("a.csv", "name,country\na,b\n", "no header with name and ORIGIN"),
        ("a.csv", "name,origin,Name\na,b,c\n", "two columns are named name"),
        (
            "a.jsonl",
            '{"name": "a", "meta": {"b": 1}}',
            "no column ORIGIN; its columns are name, meta",
        ),
        ("a.jsonl", '{"name": "a", "origin": ["b", "c"]}', "line 1: the row has several labels"),
        ("a.jsonl", '{"name": "\\ud800", "origin": "b"}', "line 1: a cell holds a NUL or a lone"),
        (
            "a.json",
            '{"train": [["a", "b"]], "test": [["c", "d"]]}',
            "keys train, test, and not one",
        ),
        ("a.json", '[{"name": "a", "origin": "b"}\n{}]', "line 2: not valid JSON"),
        ("a.tsv", "name\torigin\nx\ta\tb\ny\tc\td\n", "If the first holds row names"),
        ("a.tsv", "name\torigin\na\tb\nc\td\te\n", "line 3: the row has 3 cells, not 2"),
        ("a.parquet", "name,origin", "cannot read .* as Parquet"),
        ("a.xlsx", "name,origin", "cannot read .* as an Excel workbook"),
        ("a.conllu", "1\tword\n", "line 1: expected 10 fields, got 2"),
        ("a.json", '[\n{"name": "a", "origin": "b"},\n3]', "line 3: a row must be"),
        ("a.jsonl", '{"name": "a", "origin": "b"}\n{"name"', "line 2: not valid JSON"),
    ],
)
def test_malformed_table_error_names_cause_and_line(tmp_path, name, content, cause):
    with pytest.raises(charrnn.InputError, match=cause):
        read_pairs(write_file(tmp_path / name, content))


def test_ambiguous_delimiter_is_rejected(tmp_path):
    with pytest.raises(charrnn.InputError, match="could be split"):
        read_pairs(write_file(tmp_path / "a.csv", "a,b;c\nd,e;f\n"), ColumnConfig())


def test_detected_header_names_become_model_columns(run_command):
    path = write_file("a.csv", "surname,country\n" + "Smith,en\nRoux,fr\n" * 9)
    stderr = run_command("train", path, "--task", "classify", "--steps", 2).err
    assert "warning" not in stderr and "'Smith' → 'en'" in stderr
    assert charrnn.load("model.safetensors").info()["labels"] == ["en", "fr"]
    other_path = write_file("b.csv", "id,Surname\n1,Smith\n2,Roux\n")
    assert run_command("predict", "model.safetensors", other_path, "--top", 1).out.split()[::3] == [
        "Smith",
        "Roux",
    ]
    run_command("train", "--resume", "model.safetensors", "--steps", 4)
    assert "--column" in run_command("train", path, "--steps", 2, "--force").err


def test_possible_header_row_logs_warning(run_command):
    path = write_file("a.csv", "surname,country\nAbe,ja\n" + "Smith,en\nRoux,fr\n" * 9)
    stderr = run_command("train", path, "--task", "classify", "--steps", 2).err
    assert "warning: the first row of a.csv has a unique label" in stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("".join(f"{'ab'[n % 2]},item {n}\n" for n in range(20)), "look swapped"),
        (
            ",text,room\n0,a,b\n1,c,d\n",
            "line 1: this looks like a header, with the names text, room",
        ),
        ("text,room\ncaf\xe9,a\n".encode("cp1252"), "encodings are cp1252"),
    ],
)
def test_table_error_suggests_applicable_remedy(run_failing_command, content, cause):
    message = run_failing_command("train", write_file("a.csv", content), "--task", "classify")
    assert cause in message and "--bytes" not in message


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello", she said', 'a 5" nail', '"Quoted"'],
        ['"Unbalanced', "plain", 'closed"'],
        ['"', "plain", '"'],
        ['"Wholly quoted"', "plain"],
        ['"Yes, sir"', "No, sir"],
    ],
)
def test_stray_quotation_marks_in_a_tab_separated_file_are_text(tmp_path, texts):
    path = write_file(tmp_path / "a.tsv", "".join(f"{text}\tx\n" for text in texts))
    assert read_pairs(path, ColumnConfig()) == [(text, "x") for text in texts]


def test_input_format_resolves_ambiguous_quoting(tmp_path):
    path = write_file(tmp_path / "a.tsv", 'c\n"a\nb"\n')
    options = ColumnConfig(("1",)), TaskConfig()
    with pytest.raises(charrnn.InputError, match=r"line 2: .* input_format='tsv-quoted'"):
        read_pairs(path, *options)
    assert read_pairs(path, *options, input_format="tsv-quoted")[1:] == [("a\nb", "")]
    assert read_pairs(path, *options, input_format="tsv-unquoted")[1:] == [('"a', ""), ('b"', "")]


def test_lexicon_is_read_in_cmudict_format(tmp_path):
    content = ";;; comment\nread R IY D\nread(2)  R EH D # past\n#hash HH AE SH\n"
    expected = [("read", "R IY D"), ("read", "R EH D"), ("#hash", "HH AE SH")]
    for name in ("a.dict", "cmudict-0.7b"):
        assert (
            read_pairs(
                write_file(tmp_path / name, content),
                ColumnConfig(),
                TaskConfig("translate", None, " "),
            )
            == expected
        )


def test_several_columns_and_nested_fields_are_read(tmp_path):
    rows = [{"a": "x", "b": None, "meta": {"room": 1.0}}, {"a": 2, "b": "y", "meta": {"Room": 1}}]
    path = write_file(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    assert read_pairs(path, ColumnConfig(("a", "b"), "meta.room")) == [("x\t", "1"), ("2\ty", "1")]


def test_empty_cells_log_one_warning_and_numeric_labels_are_merged(run_command):
    path = write_file("a.csv", "text,label\n" + "a,1\nb,2.0\n" * 9 + ",1\nc,\nd,NaN\ne\n,\nf,1.0\n")
    stderr = run_command("train", path, "--task", "classify", "--steps", 2, "-q").err
    assert (
        stderr.count("warning") == 1 and "skipped 4 rows" in stderr and "a.csv, line 20" in stderr
    )
    assert charrnn.load("model.safetensors").info()["labels"] == ["1", "2.0"]
    test_path = write_file("b.csv", "text,label\na,1.0\nb,2\n")
    labels = run_command("eval", "model.safetensors", test_path, "--format", "json").rows[0][
        "labels"
    ]
    assert [(row["label"], row["examples"]) for row in labels] == [("1", 1), ("2.0", 1)]


def test_unused_column_logs_warning(run_command):
    path = write_file("a.tsv", "go\twent\tPAST\ngo\tgoes\tPRESENT\n" * 3)
    assert (
        "column 3 is unused"
        in run_command("train", path, "--task", "translate", "--steps", 1, "-q").err
    )


@pytest.mark.parametrize("chunk_size", [1, 7, 64])
def test_rows_are_independent_of_chunk_size(tmp_path, monkeypatch, chunk_size):
    rows = [*ROWS, ("two\nlines", "12345")]
    objects = [
        {"name": name, "origin": int(label) if label.isdigit() else label} for name, label in rows
    ]
    monkeypatch.setattr("charrnn.data.sources.CHUNK_SIZE", chunk_size)
    contents = {
        "a.csv": format_csv(",", rows),
        "a.tsv": format_csv("\t", rows),
        "a.json": json.dumps(objects),
    }
    for name, content in contents.items():
        assert read_pairs(write_file(tmp_path / name, content)) == rows, name


def test_read_error_after_a_json_number_propagates():
    def read_chunks():
        yield "[1, 2"  # the scanner reads ahead, because the number may continue
        raise charrnn.InputError("invalid byte in the second chunk")

    with pytest.raises(charrnn.InputError, match="invalid byte in the second chunk"):
        list(read_json("a.json", read_chunks(), ["1"]))


def test_a_json_array_on_one_line_has_no_length_limit(tmp_path):
    row = {"name": "n" * 500, "origin": "x"}
    assert len(read_pairs(write_file(tmp_path / "a.json", json.dumps([row] * 10_000)))) == 10_000


def test_labels_differing_only_in_case_log_warning(run_command):
    path = write_file("a.tsv", "Smith\ten\nRoux\tfr\nJones\ten\nBlanc\tFR\n")
    assert (
        "both 'fr' and 'FR'"
        in run_command("train", path, "--task", "classify", "--steps", 2, "-q").err
    )


def test_single_column_trains_language_model_on_records(run_command):
    run_command(
        "train", write_file("a.csv", format_csv(",", ROWS * 20)), "--column", "name", "--steps", 2
    )
    info = charrnn.load("model.safetensors").info()
    assert set(filter(None, info["vocabulary"])) == set("".join(name for name, _ in ROWS))
    assert (
        run_command("eval", "model.safetensors", "a.csv", "--format", "json").rows[0]["chars"]
        == 20 * 39
    )


@pytest.mark.parametrize("val_from", ["spread", "end"])
def test_duplicate_texts_do_not_leak_into_validation_set(tmp_path, val_from):
    path = write_file(tmp_path / "a", "".join(f"w{n // 3}\t{n % 5}\n" for n in range(3001)))
    dataset = load_examples(
        [str(path)],
        [],
        TaskConfig("translate"),
        ColumnConfig(),
        InputConfig(),
        TrainingConfig(val_from=val_from),
    )
    training_texts, validation_texts = (
        {dataset.get_row_text(index) for index in dataset.table.find_rows(spans.starts)}
        for spans in (dataset.training_spans, dataset.validation_spans)
    )
    assert not training_texts & validation_texts
    assert len(validation_texts) == pytest.approx(50, abs=2)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("put the hose\tVERB DET NOUN\n" * 2, "--task tag", "a tag for each word"),
        (f"{'ab ' * 2000}x\t{'ab ' * 1999}c\n" * 2, "--task tag", "over 5,000 characters"),
        (">id\n" + "ACGT" * 9 + "\n", "--steps 1", "FASTA"),
        (("#." * 600 + "\n\n") * 5, "--records paragraph --steps 1", "too few records"),
    ],
    ids=["word tags", "long pair", "FASTA", "few records"],
)
def test_unsuitable_input_message_names_root_cause(run_command, content, flags, message):
    status = 1 if "tag" in flags else 0
    assert (
        message
        in run_command("train", write_file("a.txt", content), *flags.split(), status=status).err
    )


def test_resume_parses_table_with_original_layout(run_command):
    path = write_file("a.tsv", "text\tlabel\n" + '"say ""hi"""\ta\nplain\tb\n' * 9)
    run_command(
        "train", path, "--task", "classify", "--column", 1, "--target-column", 2, "--steps", 2
    )
    run_command("train", "--resume", "model.safetensors", "--steps", 4)
    info = charrnn.load("model.safetensors").info()
    assert (info["step"], info["labels"]) == (4, ["a", "b"])


def test_a_format_version_2_run_infers_neither_header_nor_quoting(tmp_path):
    path = str(write_file(tmp_path / "a.tsv", 'text\tlabel\n"a""b"\tc\n'))
    reader = ExampleReader(CLASSIFY, ColumnConfig(), InputConfig(), infers_layout=False)
    assert [example.text for example in reader.read_examples(path)] == ["text", '"a""b"']


def test_plain_text_model_requires_column_for_multi_column_table(
    run_failing_command, words_model, run_command
):
    path = write_file("a.csv", "id,word\n1,king\n")
    assert "columns id, word; select one with --column" in run_failing_command(
        "eval", words_model, path, "--per", "row"
    )
    assert "select one with --column" in run_failing_command(
        "predict", words_model, path, "--input-format", "csv"
    )
    assert run_command("eval", words_model, path, "--column", "word", "--per", "row").out.endswith(
        "\tking\n"
    )


def test_na_is_a_label_unless_r_wrote_the_file(tmp_path):
    path = write_file(tmp_path / "a.csv", '"Windhoek, city",NA\nParis,FR\n')
    assert read_pairs(path, ColumnConfig()) == [("Windhoek, city", "NA"), ("Paris", "FR")]


def test_comma_separated_pronunciations_are_not_detected_as_lexicon(tmp_path):
    path = write_file(tmp_path / "a.txt", "read,R IY D\nred,R EH D\n")
    with pytest.raises(charrnn.InputError, match="input_format="):
        read_pairs(path, ColumnConfig(), TaskConfig("translate", None, " "))


def test_plain_text_model_excludes_cells_and_lines_of_malformed_table(run_command, words_model):
    command = "sample", words_model, "-n", 3, "--seed", 1
    first, second, _ = run_command(*command).out.split()
    path = write_file("a.csv", f'1,{first}\n2,"unclosed\n{second}\n')
    assert not {first, second} & set(run_command(*command, "--exclude", path).out.split())
