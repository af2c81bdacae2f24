"""Table input and output in the commands and the Python API, checked against pandas."""

import io
import json
import unicodedata
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import charrnn
from charrnn.config.schema import InputConfig
from charrnn.data.tables.table import Table
from tests.support.files import write_file
from tests.support.processes import make_patched_command, run_subprocess
from tests.support.reports import read_report_data

WORDS_BY_ROOM = {
    "garden": ["rake", "hose", "seed", "soil"],
    "kitchen": ["oven", "fork", "dish", "cup"],
}
FRAME = pd.DataFrame(
    {"id": index, "room": room, "subject": f"my {first}", "body": f"and the {second}"}
    for index, (room, first, second) in enumerate(
        (room, first, second)
        for room, words in WORDS_BY_ROOM.items()
        for first in words
        for second in words
    )
)
WRITERS_BY_FILE_NAME = {
    "a.csv": partial(pd.DataFrame.to_csv, index=False),
    "index.csv.gz": pd.DataFrame.to_csv,
    "semicolons.csv": partial(pd.DataFrame.to_csv, sep=";", lineterminator="\r\n", index=False),
    "a.tsv": partial(pd.DataFrame.to_csv, sep="\t"),
    "a.jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True),
    **{
        f"{orient}.json": partial(pd.DataFrame.to_json, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "a.parquet": pd.DataFrame.to_parquet,
    "a.xlsx": pd.DataFrame.to_excel,
}
CELL_STRATEGY = st.lists(
    st.sampled_from([*'"",;\t\n\\ aé', "Жук", "春", "سلام", "😀"]), max_size=6
).map("".join)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """Return the path of a classifier that predicts `FRAME`'s room from subject and body."""
    path = tmp_path_factory.mktemp("tables") / "rooms.safetensors"
    options = {"column": ["subject", "body"], "target_column": "room", "hidden": 8, "steps": 20}
    charrnn.train(pairs=FRAME, task="classify", output=path, **options)
    return path


@pytest.fixture(scope="module")
def names_model_path(tmp_path_factory):
    """Return the path of a language model of names, each labelled with its first letter."""
    directory = tmp_path_factory.mktemp("names")
    content = "".join(f"{label}{suffix}\t{label}\n" for label in "ab" for suffix in "xyz")
    table_path = write_file(directory / "names.tsv", content * 9)
    path = directory / "names.safetensors"
    charrnn.train(table_path, column=1, label_column=2, hidden=8, steps=80, output=path)
    return path


def read_csv(result):
    """Parse the standard output of the command `result` as CSV, with every cell as a string."""
    return pd.read_csv(io.BytesIO(result.raw), dtype=str, keep_default_na=False)


@settings(max_examples=25)
@given(rows=st.lists(st.tuples(CELL_STRATEGY, CELL_STRATEGY), min_size=1, max_size=5))
def test_table_reads_same_rows_from_every_pandas_format(tmp_path_factory, rows):
    directory = tmp_path_factory.mktemp("formats")
    frame = pd.DataFrame(
        [(index, *row) for index, row in enumerate(rows)], columns=["id", "a", "b"]
    )
    for name, write_frame in WRITERS_BY_FILE_NAME.items():
        write_frame(frame, directory / name)
        table = Table(str(directory / name), InputConfig(), ["a", "B"])
        actual = [
            row
            for block in table
            for row in zip(
                *(table.format_texts(block, slice(index, index + 1)) for index in range(2)),
                strict=True,
            )
        ]
        # openpyxl does not mark a cell of only white space as significant.
        normalize_cell = str.strip if name.endswith(".xlsx") else str
        expected = [tuple(map(normalize_cell, row)) for row in rows]
        assert [tuple(map(normalize_cell, row)) for row in actual] == expected, name


@pytest.mark.parametrize("name", WRITERS_BY_FILE_NAME)
def test_predict_uses_trained_columns_and_outputs_every_row(run_command, model_path, name):
    frame = FRAME[["body", "room", "subject"]].iloc[[0, 20, 1, 21]].reset_index(drop=True)
    frame.loc[2, ["subject", "body"]] = None
    WRITERS_BY_FILE_NAME[name](frame, name)
    assert run_command("predict", model_path, name).out == "garden\nkitchen\n\nkitchen\n"
    result = run_command("eval", model_path, name, "--format", "json")
    assert result.rows[0]["examples"] == 3 and "skipped 1 row" in result.err


def test_stdin_is_read_as_lines_unless_input_format_is_set(run_command, model_path):
    content = FRAME.head(2).to_csv(index=False).encode()
    assert len(run_subprocess("predict", model_path, input=content).out.split()) == 3
    result = run_subprocess("predict", model_path, "--input-format", "csv", input=content)
    assert result.out == "garden\n" * 2
    csv_path = write_file("a.csv", content)
    result = run_command("predict", model_path, csv_path, "--input-format", "lines")
    assert len(result.out.split()) == 3


def test_predict_strips_fasttext_labels_and_does_not_split_at_carriage_return(
    run_command, model_path
):
    path = write_file("a.txt", "my cup\n__label__garden my cup\nmy cup __label__x\r\nmy\rcup\n")
    rows = run_command("predict", model_path, path, "--format", "jsonl").rows
    assert len(rows) == 4 and rows[0] == rows[1] == rows[2]


@pytest.mark.parametrize("name", WRITERS_BY_FILE_NAME)
def test_missing_column_error_lists_available_columns(run_failing_command, model_path, name):
    WRITERS_BY_FILE_NAME[name](pd.DataFrame({"title": ["a", "b"], "other": ["c", "d"]}), name)
    assert "title" in run_failing_command("predict", model_path, name)


def test_append_preserves_values_and_escapes_formulas(run_command, model_path):
    decomposed = unicodedata.normalize("NFD", "é")
    notes = [" padded ", "007", "-3.5", f'"a",\r\n\x1b{decomposed}', "", "=1+1", "@user"]
    frame = pd.DataFrame({"subject": "my cup", "body": "", "=note": notes, "prediction": "old"})
    frame.to_csv("a.csv", index=False)
    actual = read_csv(run_command("predict", model_path, "a.csv", "--append"))
    expected_header = ["subject", "body", "'=note", "prediction", "prediction_2", "probability"]
    assert list(actual) == expected_header
    assert actual["'=note"].tolist() == [*notes[:-2], "'=1+1", "'@user"]
    assert set(actual["prediction"]) == {"old"} and set(actual["prediction_2"]) == {"kitchen"}


def test_append_writes_json_lines_for_json_and_flattens_typed_cells(run_command, model_path):
    rows = [{"subject": "my cup", "body": None, "meta": {"tags": [1, 2]}, "id": 2**60 + 1}]
    rows += [{"subject": None, "body": None, "meta": None, "id": 3}]
    json_path = write_file("a.json", json.dumps(rows))
    first, second = run_command("predict", model_path, json_path, "--append").rows
    assert first == rows[0] | {"prediction": "kitchen", "probability": first["probability"]}
    assert second == rows[1] | {"prediction": None, "probability": None}
    pd.DataFrame(rows).assign(day=pd.Timestamp("2020-01-02").date()).to_parquet("a.parquet")
    actual = read_csv(run_command("predict", model_path, "a.parquet", "--append")).iloc[0].tolist()
    assert actual[:6] == ["my cup", "", '{"tags": [1, 2]}', str(2**60 + 1), "2020-01-02", "kitchen"]
    result = run_command("predict", model_path, "a.parquet", "a.json", "--append", status=1)
    assert "different columns" in result.err


def test_errors_flag_and_report_list_misclassified_rows(run_command, model_path):
    frame = FRAME.copy()
    frame.loc[[3, 30], "room"] = ["kitchen", "cellar"]
    frame.to_csv("a.csv", index=False)
    (metrics,) = run_command("eval", model_path, "a.csv", "--format", "json").rows
    assert metrics["accuracy"] == 30 / 32
    errors = read_csv(run_command("eval", model_path, "a.csv", "--errors"))
    assert list(errors) == ["line", "input", "expected", "prediction", "probability"]
    assert errors.iloc[:, :4].values.tolist() == [
        ["5", "my rake\tand the soil", "kitchen", "garden"],
        ["32", "my cup\tand the dish", "cellar", "kitchen"],
    ]
    run_command("inspect", model_path, "a.csv", "--length", 50)
    report = read_report_data("report.html")
    mistakes = report["mistakes"]
    assert (mistakes["exampleCount"], mistakes["wrongCount"]) == (32, 2)
    assert mistakes["confusion"]["counts"] == [[0, 0, 1], [0, 15, 0], [0, 1, 15]]
    for mistake, example in zip(mistakes["worst"], report["examples"], strict=False):
        (row,) = errors[errors["line"] == str(mistake["line"])].itertuples()
        assert (row.input, row.prediction) == ("".join(example["characters"]), example["answer"])
        assert (row.expected, row.prediction) == (mistake["expected"], mistake["answer"])


def test_translation_is_correct_if_it_matches_any_reference(run_command):
    pairs = [("ab", "ba"), ("aab", "baa")] * 9
    model = charrnn.train(pairs=pairs, task="translate", hidden=8, steps=5, output="m")
    (prediction,) = model.predict(["ab"])
    table_path = write_file("a.tsv", f"ab\tzz\naab\tzz\nab\t{prediction or 'zz'}\naab\tyy\n")
    (metrics,) = run_command("eval", "m", table_path, "--format", "json").rows
    errors = read_csv(run_command("eval", "m", table_path, "--errors"))
    assert len(errors) == 2 * (1 - metrics["accuracy"]) == 2 - bool(prediction)


def test_rows_are_scored_filtered_and_appended(run_command, names_model_path):
    table_path = write_file("a.tsv", "ax\ta\t1\nbx\ta\t2\n\tb\t3\nby\tb\t4\n")
    arguments = "eval", names_model_path, table_path
    scores = run_command(*arguments, "--per", "row", "--format", "json").rows
    assert [(row["line"], row["chars"]) for row in scores] == [(1, 3), (2, 3), (3, 0), (4, 3)]
    summary = run_command(*arguments, "--format", "json").rows[0]
    total_bits = sum(row["total"] or 0 for row in scores)
    assert total_bits / 9 == pytest.approx(summary["bits_per_char"], abs=1e-4)
    threshold = scores[1]["mean"] - 0.01
    selected = read_csv(run_command(*arguments, "--per", "row", "--below", threshold, "--append"))
    assert list(selected) == ["1", "2", "3", "chars", "total", "mean", "peak"]
    assert selected["3"].tolist() == ["1", "4"]
    assert float(selected["mean"][1]) == scores[3]["mean"]


@pytest.mark.parametrize("name", ["a.tsv", "a.txt", "a.csv"])
def test_exclude_reads_text_column_of_table(run_command, names_model_path, name):
    content = "ax\ta\nay\ta\nbx\tb\n".replace("\t", "," if name == "a.csv" else "\t")
    command = "sample", names_model_path, "-n", 60, "--seed", 1
    assert {"ax", "ay", "bx"} <= set(run_command(*command).out.split())
    samples = run_command(*command, "--exclude", write_file(name, content)).out.split()
    assert not {"ax", "ay", "bx"} & set(samples)


def test_api_accepts_frames_records_series_and_arrays(model_path):
    model = charrnn.load(model_path)
    expected = FRAME["room"].tolist()
    inputs = FRAME[["subject", "body"]]
    for texts in (FRAME, FRAME.to_dict("records"), inputs.to_dict("list"), inputs.to_numpy()):
        assert model.predict(texts) == expected
    assert model.predict(pd.Series(["my cup", None, np.nan, pd.NA])) == ["kitchen", "", "", ""]
    assert model.evaluate(FRAME)["accuracy"] == 1
    assert model.evaluate(FRAME.to_dict("records"))["accuracy"] == 1
    for texts, expected_message in [
        (FRAME[["id", "body"]], "no column subject; its columns are id, body"),
        (FRAME.to_numpy(), "pass 2 columns"),
        (FRAME["id"], "astype"),
        ({"my cup": "kitchen"}, "items"),
    ]:
        with pytest.raises(charrnn.InputError, match=expected_message):
            model.predict(texts)
    with pytest.raises(charrnn.InputError, match="pass one column"):
        charrnn.train(text=FRAME)


@pytest.mark.parametrize(
    "labels", [(1, 2), (1.0, np.int64(2)), (0.5, 2.0), (False, True), ("1", "2")]
)
def test_predict_preserves_label_type(tmp_path, labels):
    frame = FRAME[["subject"]].assign(room=[labels[room == "kitchen"] for room in FRAME["room"]])
    records = [*frame.to_dict("records"), {"subject": "no label", "room": np.nan}]
    charrnn.train(pairs=records, task="classify", hidden=4, steps=5).save(tmp_path / "m")
    model = charrnn.load(tmp_path / "m")
    actual = model.predict(frame[["subject"]].iloc[[0, -1]].rename(columns={"subject": "name"}))
    assert actual == list(labels) and len(model.info()["labels"]) == 2
    assert type(actual[0]) is (int if labels[0] == 1 else type(labels[0]))


def test_language_model_accepts_frame_as_texts():
    model = charrnn.train(pairs=FRAME, column="subject", hidden=4, steps=3)
    assert not model.info()["labels"]
    assert model.score_each(FRAME) == model.score_each(FRAME["subject"].tolist())
    assert len(model.samples(2, exclude=FRAME)) == 2
    assert len(model.samples(2, exclude=FRAME["subject"])) == 2
    with pytest.raises(charrnn.InputError, match="pass one column"):
        model.rows(FRAME)


def test_table_libraries_are_imported_lazily(run_command, model_path):
    FRAME.to_csv("a.csv")
    FRAME.to_parquet("a.parquet")
    command = make_patched_command(
        "import sys; sys.modules.update(pyarrow=None, python_calamine=None, pandas=None)"
    )
    assert run_subprocess("predict", model_path, "a.csv", command=command).status == 0
    result = run_subprocess("predict", model_path, "a.parquet", command=command)
    assert "pip install '.[tables]'" in result.err
