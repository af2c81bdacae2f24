"""Word tagging as users see it: input formats, outputs, metrics, resuming and fine-tuning."""

import csv
import json
import pickle
from pathlib import Path

import pytest

import charrnn
from charrnn.data.example_reader import Example
from charrnn.tasks.predictor import Prediction
from charrnn.tasks.supervised.mistakes import Verdict
from charrnn.tasks.words import bio
from charrnn.tasks.words.features import compute_feature_keys
from charrnn.tasks.words.metrics import WordMetrics
from charrnn.tasks.words.tokenizer import split_tokens
from tests.support.browser import Page, open_browser
from tests.support.files import read_log, write_file
from tests.support.reports import parse_report_data
from tests.support.tasks import WORDS, write_table
from tests.support.training import train_until_yield
from tests.support.words import (
    ACCURATE_OPTIONS,
    SMALL_OPTIONS,
    format_conll,
    make_sentences,
    train_word_tagger,
)

ONE_STEP_OPTIONS = SMALL_OPTIONS | {"steps": 1, "val_frac": 0.1}
TEST_SENTENCES = make_sentences(50, seed=1)
CONLLU_SENTENCE = """\
# newdoc id = 1
# text = go at New York
1-2\tgoat\t_\t_\t_\t_\t_\t_\t_\t_
1\tgo\tgo\t{}\t{}\t_\t0\troot\t_\t_
2\tat\tat\t{}\t{}\t_\t1\tcase\t_\t_
2.1\tis\tbe\tAUX\t_\t_\t_\t_\t_\t_
3\tNew York\t_\t{}\t{}\t_\t1\tobl\t_\tSpaceAfter=No

"""


def format_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def make_span_row(words, tags):
    """Return a sentence as a text with a span, and with no space before its full stop."""
    text = " ".join(words[:-1]) + "."
    index = next(index for index, tag in enumerate(tags) if tag != "O")
    span = {"start": len(" ".join(words[:index])) + 1, "end": len(text) - 1}
    return {"id": 0, "text": text, "spans": [span | {"label": f"A {tags[index][2:]}"}]}


@pytest.fixture
def model_path(run_command):
    train_word_tagger().save("m")
    return "m"


def test_every_input_format_trains_the_same_model(run_command):
    sentences = make_sentences(30)
    iob1 = [(words, [tag.replace("B-", "I-") for tag in tags]) for words, tags in sentences]
    conll_2003 = "-DOCSTART- -X- O\n\n" + format_conll([(w, w, tags) for w, tags in iob1], " ")
    conllu = format_conll(
        (map(str, range(1, len(words) + 1)), words, words, tags, *["_" * len(words)] * 6)
        for words, tags in sentences
    )
    paths = [
        write_file("a.conll", format_conll(sentences).rstrip().replace("\n", "\r\n")),
        write_file("iob1.conll", conll_2003),
        write_file("a.conllu", conllu),
        write_file("ten-fields.conll", conllu),
        write_table("a.tsv", [map(" ".join, sentence) for sentence in sentences]),
        write_file("a.jsonl", format_json_lines({"tokens": w, "tags": t} for w, t in sentences)),
    ]
    expected = charrnn.train(pairs=sentences, **ONE_STEP_OPTIONS)
    for path in paths:
        model = charrnn.train(path, **ONE_STEP_OPTIONS)
        assert type(model) is charrnn.WordTagger
        assert (model._model.parameters.flat == expected._model.parameters.flat).all(), path
        assert model.evaluate_files(paths[2]) == expected.evaluate(sentences), path


@pytest.mark.parametrize(
    "convert",
    [
        lambda text: text.replace("e", "éé"),
        lambda text: " ".join("B" + "I" * (len(word) - 1) for word in text.split()),
    ],
    ids=["edits", "mask"],
)
def test_targets_with_as_many_words_as_the_text_may_tag_characters(convert):
    texts = [" ".join(WORDS[index : index + 3]) for index in range(40)]
    model = charrnn.train(pairs=[(text, convert(text)) for text in texts], **ONE_STEP_OPTIONS)
    assert model.info()["tag_unit"] == "char"


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("I-a I-a B-a I-b O I-a", "B-a I-a B-a B-b O B-a"),
        ("S-a B-a I-a E-a E-a O U-b B-b L-b", "B-a B-a I-a I-a B-a O B-b B-b I-b"),
        ("I-a NOUN", "I-a NOUN"),
    ],
)
def test_span_schemes_are_converted_to_bio(tags, expected):
    assert bio.convert_to_bio(tags.split()) == expected.split()


def test_span_tokens_keep_combining_marks_and_split_unspaced_scripts():
    expected = ["Zoe\u0308", "'", "s", "12", "b", "हिन्दी", "北", "京"]
    assert split_tokens("Zoe\u0308's 12b हिन्दी北京", "span") == expected


def test_predict_writes_tags_and_offsets_into_the_unnormalized_text(run_command, model_path):
    assert train_word_tagger().evaluate(TEST_SENTENCES)["span_f1"] > 0.95
    text = " the  with Zoe\u0308 Smith ."
    path = write_file("a.jsonl", format_json_lines([{"text": text}, {"text": ""}]))
    assert run_command("predict", model_path, path).out == "O O B-PERSON I-PERSON O\n\n"
    output = run_command("predict", model_path, path, "--format", "jsonl").out
    row, blank_row = map(json.loads, output.splitlines())
    assert row["spans"] == [{"text": "Zoe\u0308 Smith", "start": 11, "end": 21, "label": "PERSON"}]
    assert [text[token["start"] : token["end"]] for token in row["tokens"]] == text.split()
    assert 0.5 < row["tokens"][2]["probability"] <= 1
    assert blank_row == {"input": "", "answers": [], "tokens": [], "spans": []}

    model = pickle.loads(pickle.dumps(train_word_tagger()))
    assert model.annotate([text]) == [{"tokens": row["tokens"], "spans": row["spans"]}]
    assert model.top([text], 3) == model.top([text.replace("e\u0308", "ë").split()], 3)
    table_path = write_file("a.csv", f"text,id\n{text},7\n")
    output = run_command("predict", model_path, table_path, "--append").out.lstrip("\ufeff")
    (appended_row,) = csv.DictReader(output.splitlines())
    assert json.loads(appended_row["spans"]) == row["spans"]


def test_predict_fills_in_conll_and_preserves_other_lines(run_command, model_path):
    path = write_file("a.conllu", CONLLU_SENTENCE.format(*"_a_b_c") * 2 + "# end\n")
    expected = CONLLU_SENTENCE.format("O", "a", "O", "b", "B-CITY", "c") * 2 + "# end\n\n"
    assert run_command("predict", model_path, path).out == expected

    words, tags = ["#", "at", "York"], ["O", "O", "B-CITY"]
    for columns, separator in (([words], "\t"), ([words, "abc", "___"], " ")):
        path = write_file("a.txt", "# sent_id = 1\n" + format_conll([columns], separator))
        output = run_command("predict", model_path, path, "--input-format", "conll").out
        assert output == "# sent_id = 1\n" + format_conll([[*columns[:2], tags]], separator)


def test_model_of_xpos_fills_in_xpos(run_command):
    content = CONLLU_SENTENCE.format(*"XaXbXb") * 9 + CONLLU_SENTENCE.format(*"XaXaXa")
    path = write_file("a.conllu", content)
    options = ONE_STEP_OPTIONS | {"val_frac": 0, "target_column": "xpos", "output": "m"}
    model = charrnn.train(path, **options)
    assert model.info()["labels"] == ["b", "a"]
    first, second, third = model.predict(["go at New_York"])[0].split()
    path = write_file("b.conllu", CONLLU_SENTENCE.format(*"X_X_X_"))
    expected = CONLLU_SENTENCE.format("X", first, "X", second, "X", third)
    assert run_command("predict", "m", path).out == expected


def test_character_spans_train_a_model_of_unsplit_text_and_invalid_rows_are_skipped(
    run_command, caplog
):
    rows = [make_span_row(*sentence) for sentence in make_sentences(400)]
    rows[1] = {"text": "no names here.", "spans": []}
    rows[2] = {"text": "at New York", "spans": [[3, 11, "A CITY"], [7, 11, "A CITY"]]}
    rows[3] = {"text": "at York", "spans": [{"start": 3, "end": 8, "label": "A CITY"}]}
    rows[4] = {"text": "at York", "spans": [{"start": 3}]}
    rows[5] = {"text": "at Yorkshire", "spans": [[3, 7, "A CITY"]]}
    path = write_file("a.jsonl", format_json_lines(rows))
    model = charrnn.train(path, **ACCURATE_OPTIONS, output="m")
    skip_warning, extension_warning = caplog.messages
    assert "skipped 3 rows" in skip_warning and "line 3: the spans (3, 11," in skip_warning
    assert "in 1 row; the first is a.jsonl, line 6" in extension_warning

    (annotation,) = model.annotate(["the at Stoke Newington."])
    expected_span = {"text": "Stoke Newington", "start": 7, "end": 22, "label": "A CITY"}
    assert annotation["spans"] == [expected_span]
    test_rows = [make_span_row(*sentence) for sentence in TEST_SENTENCES]
    assert model.evaluate(test_rows)["span_f1"] > 0.95
    output = run_command("predict", "m", write_file("a.conll", "the\nat\nYork.\n")).out
    assert output == "the\tO\nat\tO\nYork.\tB-A\xa0CITY\n\n"


def test_span_metrics_need_equal_bounds_and_labels():
    """The expected values are seqeval's for these sentences."""
    metrics = WordMetrics(train_word_tagger().metadata)
    metrics.row_count = 2
    for target, prediction in (
        ("B-a I-a O B-b B-b", "B-a I-a O B-b I-b"),
        ("B-a O B-b", "B-c B-a B-b"),
    ):
        metrics.add_verdict(
            Verdict("", Example("", target, 1), Prediction(prediction, 1), [], False)
        )
    results = metrics.compute_results()
    assert (results["token_accuracy"], results["span_f1"]) == (5 / 8, 2 / 5)
    assert [(row["label"], row["examples"], row["f1"]) for row in results["labels"]] == [
        ("b", 3, 2 / 5),
        ("a", 2, 1 / 2),
        ("c", 0, 0),
    ]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("a\tX\n\nb\tY\nc\n", "", "a.conll, line 4: expected 2 fields, got 1"),
        ("a\n\nb\n", "", "a.conll has no column 2"),
        ("a\tX\n\nb\tX\n", "", "nothing to learn"),
        ("a\tX\n\nb\tY\n", "--target-column xpos", "has no column xpos"),
        ("a\tX\n\nb\tY\n", "--tag-unit char", "this model tags characters"),
        ("a\tX\n\nb\tY\n", "--column 1 --column 1", "reads one --column"),
        ("a\tX\n\nb\tY\n", "--tag-unit word --restore case", "--tag-unit"),
        ("", "", "has no examples"),
    ],
)
def test_unusable_input_error_names_cause(run_failing_command, content, flags, message):
    arguments = "train", write_file("a.conll", content), "--task", "tag", *flags.split()
    status = 2 if flags.count("--") == 2 else 1
    assert message in run_failing_command(*arguments, status=status)


def test_files_hold_no_word_or_tag_of_a_single_row(run_command):
    secret_row = ["login", "hunter2"], ["O", "B-SWORDFISH"]
    sentences = [secret_row, secret_row, *make_sentences(30)]
    model = charrnn.train(pairs=sentences, **ONE_STEP_OPTIONS | {"val_frac": 0}, output="m")
    word_keys = compute_feature_keys(["hunter2", "WITH"])[:, 0]
    assert [key in model.metadata.word_features for key in word_keys] == [False, True]
    pytest.importorskip("onnx")
    run_command("export", "m")
    for name in ("m", "model.onnx", "model.onnx.json"):
        content = Path(name).read_bytes()
        assert b"B-CITY" in content and b"hunter2" not in content and b"SWORDFISH" not in content


def test_resumed_run_with_overlong_sentences_is_bitwise_identical(run_command):
    sentences = [(words * 2, words * 2, tags * 2) for words, tags in make_sentences(60)]
    inputs = [str(write_file("a.conll", format_conll(sentences)))]
    options = SMALL_OPTIONS | {"steps": 20, "batch_size": 5, "seq_length": 24, "val_frac": 0.2}
    train_until_yield(inputs, options | {"output": "reference", "log": "reference.log"}, None)
    train_until_yield(inputs, options | {"output": "resumed", "log": "resumed.log"}, 9)
    run_command("train", "--resume", "resumed")
    assert Path("resumed").read_bytes() == Path("reference").read_bytes()
    assert read_log("resumed.log") == read_log("reference.log")


def test_fine_tuning_adds_a_label_and_keeps_the_old_ones():
    sentences = [
        (["since", str(1900 + index), "."], ["O", "B-YEAR", "O"]) for index in range(0, 120, 2)
    ]
    options = {"val_frac": 0.1, "threads": 1}
    model = charrnn.train(pairs=sentences, init_from=train_word_tagger(), **options)
    assert model.predict(["since 1951 ."]) == ["O B-YEAR O"]
    assert model.evaluate(TEST_SENTENCES)["span_f1"] > 0.95


def test_report_shows_tags_and_the_word_that_decides_a_label(tmp_path):
    sentences = [(["<img/src=x>", "at", "York", "."], ["O", "O", "B-PERSON", "O"])]
    html = train_word_tagger().report(write_file(tmp_path / "a.conll", format_conll(sentences)))
    assert parse_report_data(html)["mistakes"]["wrongCount"] == 1
    with open_browser() as browser:
        page = Page(browser, tmp_path)
        page.open(html, width=360)
        assert page.get_texts("#word-tags td:first-child") == sentences[0][0]
        assert page.get_texts("#word-tags td:nth-child(2)")[2].startswith("B-CITY")
        assert page.get_text("#word-tags tr:nth-child(4) code") == "at"
        page.assert_valid()
