"""Checks the report's data for supervised models against the oracle and `top`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import charrnn
from charrnn.data.vocabulary import BigramVocabulary, to_code_points
from tests.support import oracle
from tests.support.files import write_file
from tests.support.reports import parse_report_data, pipe_to_stdin, read_report_data
from tests.support.task_reports import (
    TEXTS,
    TOKEN_TARGET_CASES,
    decode_quantized,
    get_report_data,
    get_trained_model,
)
from tests.support.tasks import TASK_VARIANTS, WORDS, make_pairs


def compute_log_probabilities(model, text, previous_ids=(), weight_overrides=None):
    """Return the oracle's log probabilities for `text`, with `weight_overrides` applied."""
    metadata = model.metadata
    code_points = to_code_points(text + "\0")
    weights = {
        name: tensor.astype(float) for name, tensor in model._model.parameters.tensors.items()
    }
    ids = metadata.vocabulary.encode(code_points)
    bigrams = BigramVocabulary(metadata.bigrams).encode(code_points)
    return oracle.compute_task_log_probabilities(
        metadata.architecture, weights | (weight_overrides or {}), ids, bigrams, list(previous_ids)
    )


def make_occluded_variants(text):
    return [text[:index] + "☃" + text[index + 1 :] for index in range(len(text))]


@pytest.fixture
def attention(monkeypatch):
    """Return a list that holds the weights of the oracle's most recent attention call."""
    recorded_weights = []
    attend = oracle._attend

    def record_attention(queries, memory):
        scores = np.exp(queries @ memory.T)
        recorded_weights[:] = scores / scores.sum(axis=1, keepdims=True)
        return attend(queries, memory)

    monkeypatch.setattr(oracle, "_attend", record_attention)
    return recorded_weights


@pytest.mark.parametrize("case_name", [*TASK_VARIANTS, *TOKEN_TARGET_CASES])
def test_report_answers_match_predict(case_name):
    examples = get_report_data(case_name)["examples"]
    expected = get_trained_model(case_name).predict(TEXTS)
    assert [example["answer"] for example in examples] == expected
    assert ["".join(example["characters"]) for example in examples] == TEXTS
    assert [example["unknown"] for example in examples] == [[], [0], [], [1]]


def test_label_margin_is_sum_of_network_and_ngram_margins(attention):
    model = get_trained_model("classify")
    for text, example in zip(TEXTS, get_report_data("classify")["examples"], strict=True):
        network, ngrams, labels = example["network"], example["ngrams"], example["labels"]
        texts = [text, *make_occluded_variants(text)]
        ids = model.metadata.labels.build_id_map()
        probabilities = [dict(answers) for answers in model.top(texts, 4)]
        assert labels == list(probabilities[0])
        assert_allclose(example["probabilities"], list(probabilities[0].values()), rtol=1e-3)
        margins = np.log([row[labels[0]] / row[labels[1]] for row in probabilities])
        assert_allclose(
            np.add(network["effects"], ngrams["effects"]), margins[0] - margins[1:], atol=0.01
        )
        total_logits = np.add(network["logits"], ngrams["logits"])
        assert_allclose(
            total_logits - total_logits[0],
            np.log(example["probabilities"] / np.max(example["probabilities"])),
            atol=0.02,
        )

        log_probabilities = np.array(
            [
                compute_log_probabilities(model, variant)[0, [ids[label] for label in labels]]
                for variant in texts
            ]
        )
        margins = log_probabilities[:, 0] - log_probabilities[:, 1]
        assert_allclose(
            network["logits"], log_probabilities[0] - log_probabilities[0].mean(), atol=2e-3
        )
        assert_allclose(network["effects"], margins[0] - margins[1:], atol=2e-3)
        for component in (network, ngrams):
            assert component["topLabel"] == labels[np.argmax(component["logits"])]
        compute_log_probabilities(model, text)
        assert_allclose(example["pooling"], attention[0], rtol=2e-3)


@pytest.mark.parametrize("case_name", ["tag", "forward tag", "named tags"])
def test_tag_margin_is_sum_of_direction_contributions(case_name):
    model = get_trained_model(case_name)
    text = TEXTS[1]
    example = get_report_data(case_name)["examples"][1]
    head = model._model.parameters.tensors["head.weight"]
    tag_count = len(example["tags"])
    (best,) = model.top([text], 1)[0]
    separator = " " if case_name in TOKEN_TARGET_CASES else ""
    assert separator.join(tags[0] for tags in example["tags"]) == best.text
    assert np.prod([row[0] for row in example["probabilities"]]) == pytest.approx(
        best.probability, 1e-2
    )

    # Identify the top two tags by their margin, because the oracle includes forbidden edits.
    log_probabilities = compute_log_probabilities(model, text)
    position = 3
    margin = np.log(example["probabilities"][position][0] / example["probabilities"][position][1])
    gaps = log_probabilities[position][:, None] - log_probabilities[position]
    pair = np.unravel_index(np.abs(gaps - margin).argmin(), gaps.shape)

    def compute_margin(*arguments, **weight_overrides):
        return np.subtract(
            *compute_log_probabilities(model, *arguments, **weight_overrides)[position, list(pair)]
        )

    assert sum(example["contributions"][position]) + example["bias"][position] == pytest.approx(
        margin, abs=0.01
    )
    for direction, contribution in enumerate(example["contributions"][position]):
        ablated_head = head * (np.arange(head.shape[1]) // 12 != direction)
        assert contribution == pytest.approx(
            margin - compute_margin(text, weight_overrides={"head.weight": ablated_head}), abs=0.01
        )
    effects = [margin - compute_margin(variant) for variant in make_occluded_variants(text)]
    assert_allclose(example["effects"][position], effects, atol=0.02)
    assert any(example["effects"][position][position + 1 :]) == (case_name != "forward tag")

    # With an identity head, differences of log probabilities are differences of h.
    identity_head = {"head.weight": np.eye(head.shape[1]), "head.bias": 0}
    h = compute_log_probabilities(model, text, weight_overrides=identity_head)[:tag_count]
    states = decode_quantized(example["states"]).reshape(tag_count, -1)
    assert_allclose(states - states[:, :1], h - h[:, :1], atol=0.01)


@pytest.mark.parametrize("case_name", ["translate", "plain translate", "tokens"])
def test_attention_and_token_probabilities_match_oracle(case_name, attention):
    model = get_trained_model(case_name)
    for text, example in list(zip(TEXTS, get_report_data(case_name)["examples"], strict=True))[:3]:
        ids = [
            model.metadata.labels.build_id_map().get(token or "", 1) for token in example["tokens"]
        ]
        log_probabilities = compute_log_probabilities(model, text, np.roll(ids, 1))
        assert_allclose(
            example["probabilities"], np.exp(log_probabilities[np.arange(len(ids)), ids]), rtol=2e-3
        )
        assert_allclose(
            decode_quantized(example.get("attention", "")), np.ravel(attention), atol=0.005
        )


def test_inspect_selects_texts_from_lines_or_column(run_command, run_failing_command):
    get_trained_model("classify").save("m")

    def inspect_texts(*arguments):
        run_command("inspect", "m", *arguments, "--force")
        report_data = read_report_data("report.html")
        texts = ["".join(example["characters"]) for example in report_data["examples"]]
        return texts, report_data["isTruncated"]

    lines_path = write_file("lines", " one \n\ntwo\t\nthree\n")
    assert inspect_texts(lines_path) == (["one", "two", "three"], False)
    assert inspect_texts(lines_path, "--length", 7) == (["one", "two"], True)
    assert (
        "first 2 texts (6 characters) of the input; --length"
        in read_report_data("report.html")["truncationNote"]
    )
    with pipe_to_stdin("one\ntwo\n"):
        assert inspect_texts() == (["one", "two"], False)
    assert inspect_texts(lines_path, "--length", 1) == (["one"], True)
    assert inspect_texts(write_file("t.csv", 'id,Word\n1,"a, b"\n'), "--column", "word") == (
        ["a, b"],
        False,
    )

    for path in (write_file("blank", " \n\n"), write_file("none", "")):
        assert "empty" in run_failing_command("inspect", "m", path, "--force")
    for flag in ("--units", "--label"):
        assert flag in run_failing_command("inspect", "m", lines_path, flag, 1, "--force", status=2)
    get_trained_model("tag").save("tagger")
    assert "to tag" in run_failing_command(
        "inspect", "m", "--compare", "tagger", "--force", status=2
    )
    with pipe_to_stdin(""):
        assert "only the training" in run_command("inspect", "m", "--force").err
    result = run_command("inspect", "m", write_file("long", "a" * 300), "--force")
    assert "first 255 characters of 1 longer text, whatever --length" in result.err


@pytest.mark.parametrize("case_name", ["classify", "tag", "translate"])
def test_long_text_is_truncated_to_reported_length(case_name):
    model = get_trained_model(case_name)
    text = "-".join(WORDS[:100])
    (example,) = parse_report_data(model.report(text=text))["examples"]
    assert (len(example["characters"]), example["originalLength"]) == (255, len(text))
    assert example["inputLength"] == (len(text) if case_name == "classify" else 255)
    assert [example["answer"]] == model.predict([text[: example["inputLength"]]])


def test_labelled_language_models_are_compared_under_one_label(run_command, run_failing_command):
    pairs = make_pairs("classify")[:200]
    charrnn.train(pairs=pairs, label_column=2, hidden=8, layers=1, steps=5).save("m")
    run_command("inspect", "m", "--compare", "m", "--label", "LOUD", "--length", 50)
    summaries = read_report_data("report.html")["models"]
    expected = "loud", charrnn.load("m").info()["parameters"]
    assert [(summary["label"], summary["parameters"]) for summary in summaries] == [expected] * 2
    flow, compared_flow = read_report_data("report.html")["flows"]
    assert flow == compared_flow
    assert "--label" in run_failing_command("inspect", "m", "--compare", "m", "--force", status=2)
