"""The exported ES module in Node.js, checked against the Python API, and its page in a browser."""

import json
import re
import shutil
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys

import charrnn
from charrnn.backends.base import SamplingFilters
from charrnn.data.formats import HEAD_SIZE, detect_output_type
from charrnn.decoding.loop import filter_probabilities
from charrnn.export.javascript import arrays, regex, tracing
from tests.support.browser import Page, open_browser
from tests.support.files import ROOT, SHAKESPEARE_TEXT, write_file
from tests.support.processes import run_subprocess
from tests.support.tasks import WORDS, train_small_model

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")

SCORE_TOLERANCE = 0.005  # bits per character
MARKUP = "</script><!--<img src=x onerror=alert(1)>{{ script }}`${x}`\\\u2028😀"
PROSE = SHAKESPEARE_TEXT[2000:12000] + MARKUP + "é"
LABELS = ("lower", "UPPER", MARKUP)
SCORED_TEXTS = [
    "e",
    "😀",
    "🎻",
    "\ufeffTo be\r\nre\u0301el\r春 👩‍👩‍👧",
    " \n\t\nab \x1c\n \xa0\n\n\n  cd\n%\n\n%\n ef\x85\n12 gh\n# x\n#",
    SHAKESPEARE_TEXT[20000:20600],
]
MODEL_OPTIONS = {
    "lstm": {"cell": "lstm", "layers": 2},
    "gru": {"cell": "gru", "layers": 3},
    "vanilla": {"cell": "vanilla"},
    "lines": {"records": "line"},
    "paragraphs": {"records": "paragraph"},
    "files": {"records": "file"},
    "separator": {"separator": "\n%\n"},
    "bytes": {"bytes": True},
    "byte paragraphs": {"bytes": True, "records": "paragraph"},
    "ngrams": {"ngram_order": 6},
    "ngram lines": {"ngram_order": 3, "records": "line"},
    "ngram bytes": {"ngram_order": 8, "bytes": True},
    "ignore": {"ignore": r"^\d* ?|#.*"},
}


@cache
def get_model(name):
    """Return a small trained model. Its sizes are not multiples of the kernel's panel."""
    options = {"hidden": 21, "layers": 1, "embedding": 9, "steps": 60, "threads": 1}
    if name == "labels":
        pairs = [(word, "lower") for word in WORDS[:300]] + [("zz", MARKUP), ("zy", MARKUP)] * 10
        pairs += [(word.upper(), "UPPER") for word in WORDS[:100]]
        return charrnn.train(
            pairs=pairs, task="generate", ngram_order=3, **options | {"steps": 200}
        )
    text = PROSE.replace("\n\n", "\n%\n") if name == "separator" else PROSE
    return charrnn.train(text=text, **options | MODEL_OPTIONS[name])


@pytest.fixture
def evaluate_script(tmp_path):
    """Return a function that evaluates `expression` in Node.js, after the module `source`."""

    def evaluate_expression(source, expression, **variables):
        script = f"""{source}
            const getError = (call) => {{
                try {{ call(); }} catch (error) {{ return error.message; }}
            }};
            const range = (length) => Array.from({{length}}, (_, index) => index);
            const {{{", ".join(variables)}}} = {json.dumps(variables)};
            console.log(JSON.stringify({expression}));"""
        result = run_subprocess(write_file(tmp_path / "test.mjs", script), command=["node"])
        assert (result.status, result.err) == (0, "")
        return json.loads(result.out)

    return evaluate_expression


@pytest.mark.parametrize("name", MODEL_OPTIONS)
def test_scores_predictions_and_greedy_sample_match_python(evaluate_script, name):
    model = get_model(name)
    scores, predictions, sample = evaluate_script(
        model.to_javascript(),
        """[texts.map((text) => score(text)), predict("Thé 🎻 kin"),
            sample({prime: "Thé kin", temperature: 0, length: 8})]""",
        texts=SCORED_TEXTS,
    )
    expected_scores = [model.score(text).bits_per_char for text in SCORED_TEXTS]
    assert scores == pytest.approx(expected_scores, abs=SCORE_TOLERANCE)
    probabilities = {entry["text"]: entry["probability"] for entry in predictions}
    assert probabilities == pytest.approx(model.predict("Thé 🎻 kin"), rel=0.005)
    assert list(probabilities.values()) == sorted(probabilities.values(), reverse=True)
    assert sample == model.sample("Thé kin", temperature=0, length=8)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(3, 0, 1), (0.6, 0, 0.8), (1.5, 6, 0.9)]
)
def test_sample_frequencies_match_filtered_distribution(evaluate_script, temperature, top_k, top_p):
    model = get_model("lstm")
    sample_count = 4000
    samples = evaluate_script(
        model.to_javascript(),
        "range(count).map((seed) => sample({prime: 't', length: 1, seed, ...filters}).slice(1))",
        count=sample_count,
        filters={"temperature": temperature, "topK": top_k, "topP": top_p},
    )
    probabilities = model.predict("t")
    del probabilities[charrnn.UNKNOWN]
    filters = SamplingFilters(1 / temperature, top_k, top_p, 0, -1)
    (filtered,) = filter_probabilities(np.log([[*probabilities.values()]]), filters)
    counts = Counter(samples)
    actual = np.array([counts[symbol] for symbol in probabilities])
    expected = sample_count * filtered
    assert actual.sum() == sample_count
    assert (np.abs(actual - expected) <= 5 * np.sqrt(expected)).all()


def test_seed_repeats_sample_with_and_without_webassembly(evaluate_script):
    source = get_model("lstm").to_javascript()
    expression = "[1, 1n, 2, undefined].map((seed) => sample({seed})).concat(score('To be'))"
    first, repeat, other, unseeded, score = evaluate_script(source, expression)
    assert first == repeat and len({first, other, unseeded}) == 3 and len(first) == 500
    fallback = evaluate_script(f"delete globalThis.WebAssembly;\n{source}", expression)
    assert fallback[0] == first and fallback[3] != unseeded and fallback[4] == score
    assert evaluate_script(source, "WebAssembly.validate(decodeBase64(MODEL.kernel))")


@pytest.mark.parametrize(("name", "terminator"), [("lines", "\n"), ("paragraphs", "\n\n")])
def test_sampled_records_are_whole_and_not_blank(evaluate_script, name, terminator):
    records, truncated = evaluate_script(
        get_model(name).to_javascript(),
        """[undefined, 3].map((length) =>
            range(150).map((seed) => sample({seed, length, temperature: 2})))""",
    )
    assert all(record.strip() and terminator not in record for record in records)
    assert len(set(map(len, records))) > 10 and max(map(len, truncated)) == 3


def test_stop_ends_sample_and_byte_model_scores_byte_array(evaluate_script):
    model = get_model("bytes")
    whole, stopped, score = evaluate_script(
        model.to_javascript(),
        """[sample({seed: 1, prime: "e "}), sample({seed: 1, prime: "e ", stop: "e "}),
            score(new Uint8Array([255, 0, 97]))]""",
    )
    assert stopped == whole[: whole.index("e ", 2)]
    assert score == pytest.approx(model.score(b"\xff\0a").bits_per_char, abs=SCORE_TOLERANCE)


def test_labels_condition_scores_and_are_sampled_by_frequency(evaluate_script):
    model = get_model("labels")
    labels, scores, upper_samples, samples, errors = evaluate_script(
        model.to_javascript(),
        """[labels, labels.map((label) => score("about", {label})),
            ...["upper", undefined].map((label) => range(300).map((seed) => sample({seed, label}))),
            [undefined, "x"].map((label) => getError(() => score("a", {label})))]""",
    )
    expected = [model.score("about", label=label).bits_per_char for label in labels]
    assert sorted(labels) == sorted(LABELS)
    assert scores == pytest.approx(expected, abs=SCORE_TOLERANCE)
    assert np.mean([text[0].isupper() for text in upper_samples]) > 0.8
    assert np.mean([text[0].isupper() for text in samples]) == pytest.approx(100 / 420, abs=0.1)
    assert all("label must be one of" in error for error in errors)
    assert evaluate_script(model.to_javascript(labels[1]), "[labels, score('about')]") == [
        [],
        pytest.approx(expected[1], abs=SCORE_TOLERANCE),
    ]


def test_empty_ngram_table_adds_nothing(evaluate_script):
    model = charrnn.train(text="abcdefghijklmnopqrstuvwxyz", ngram_order=4, hidden=8, steps=2)
    assert evaluate_script(
        model.to_javascript(), "[MODEL.contexts.key_gaps.length, score('abc')]"
    ) == [
        0,
        pytest.approx(model.score("abc").bits_per_char, abs=SCORE_TOLERANCE),
    ]


def test_invalid_arguments_throw_errors_that_name_them(evaluate_script):
    expected_errors = {
        "sample('To')": "options must be an object",
        "sample({top_p: 1})": "unknown option top_p",
        "sample({topP: 0})": "topP must be",
        "sample({temperature: '1'})": 'temperature must be a number of at least 0, got "1"',
        "sample({length: -1})": "length must be",
        "sample({seed: 0.5})": "seed must be",
        "sample({prime: 1})": "prime must be a string",
        "predict('a', {label: 'x'})": "without labels",
        "score(' \\n')": "no characters",
    }
    calls = ", ".join(f"() => {call}" for call in expected_errors)
    errors = evaluate_script(get_model("lines").to_javascript(), f"[{calls}].map(getError)")
    for error, expected in zip(errors, expected_errors.values(), strict=True):
        assert expected in error


def test_translated_patterns_remove_what_python_removes(evaluate_script):
    line = "  Ab_é ٣4 ſK😀\r[x-y] aab\x1c# end."
    patterns = [
        r"^\s*|#.*",
        r"\b\d+\b|\B_",
        r"(?i)s|k(?-i:a)?|[^\W\d]{3,}?",
        r"(?a)\w(?=\W)|(?<!a)b",
        r"(?x) (?P<name> \[ [^]]* \] ) | \. \Z | .\r",
    ]
    translations = ["".join(regex.translate_pattern(re.compile(pattern))) for pattern in patterns]
    assert evaluate_script(
        "",
        "patterns.map((pattern) => line.replace(new RegExp(`(?:${pattern})?`, 'gu'), ''))",
        patterns=translations,
        line=line,
    ) == [re.sub(pattern, "", line) for pattern in patterns]


def test_untranslatable_ignore_pattern_disables_only_score(evaluate_script, caplog):
    model = get_model("ignore")._model
    text_format = replace(model.metadata.text_format, ignore=r"(a)\1")
    model = replace(model, metadata=replace(model.metadata, text_format=text_format))
    source = charrnn.LanguageModel(model).to_javascript()
    assert "back-reference" in caplog.text
    sample, error = evaluate_script(source, "[sample(), getError(() => score('a'))]")
    assert len(sample) == 500 and "back-reference" in error


def test_new_cell_is_traced(evaluate_script):
    def forward(from_input, from_state, state):
        gate = 1 / (1 + (-from_input[0]).exp())
        return (gate * state[0] - -0.5 * (1 + from_state[0] ** 2).sqrt() ** -3,), ()

    source = tracing.trace_cell(SimpleNamespace(forward=forward, gate_count=1, state_count=1))
    state = evaluate_script(source, "(updateState([0], [2], state, 1), state)", state=[4])
    assert state == pytest.approx([2 + 0.5 * 5**-1.5])


def test_integer_arrays_round_trip(evaluate_script):
    cases = [[], [0, 0], [2**32 - 1], [1] * 50 + [100_000], [*range(0, 2**32, 2**26 + 1)]]
    assert cases == evaluate_script(
        (ROOT / "charrnn/export/javascript/assets/arrays.js").read_text(),
        "encoded.map((array) => [...decodeIntegers(array)])",
        encoded=[arrays.encode_integers(np.array(values, np.int64)) for values in cases],
    )


def test_documented_snippet_imports_exported_module(run_command):
    get_model("lines").save("names.safetensors")
    run_command("export", "names.safetensors", "-o", "names.js")
    page = (ROOT / "docs/export.md").read_text("utf-8")
    snippet = re.findall(r"```js\n(.*?)```", page, re.DOTALL)[0]
    result = run_subprocess(write_file("main.mjs", snippet), command=["node"])
    assert (result.status, result.err) == (0, "") and result.out.startswith("ma")
    assert Path("names.js").read_text("ascii") == get_model("lines").to_javascript()


@pytest.mark.parametrize("name", ["m.JS", "m.mjs", "m.html"])
def test_command_writes_one_recognizable_file(run_command, name):
    get_model("labels").save("m")
    run_command("export", "m", "-o", name)
    assert {path.name for path in Path().iterdir()} == {"m", name}
    assert detect_output_type(Path(name).read_bytes()[:HEAD_SIZE]) == "export"
    assert "--force" in run_command("export", "m", "-o", name, status=1).err


def test_unsupported_models_and_suffixes_are_refused(run_command):
    train_small_model("classify").save("classifier")
    charrnn.train(text=PROSE, cell="jordan", hidden=4, steps=1).save("jordan")
    assert "language model" in run_command("export", "classifier", "-o", "m.js", status=1).err
    assert "cell jordan" in run_command("export", "jordan", "-o", "m.html", status=1).err
    assert "not .cjs" in run_command("export", "classifier", "-o", "m.cjs", status=1).err
    assert not list(Path().glob("m.*"))


def test_page_works_by_keyboard_at_phone_width_and_shows_markup_as_text(tmp_path):
    model = get_model("labels")
    labels = model.info()["labels"]
    with open_browser() as browser:
        page = Page(browser, tmp_path)
        page.open(model.to_html(title=MARKUP), width=320)
        assert page.get_text("h1") == MARKUP and page.get_texts("option") == ["Any", *labels]
        assert len(page.get_text("#samples").split("\n")) == 10
        keys = [Keys.TAB, "<b>A", Keys.TAB, Keys.HOME, Keys.TAB, "UP", Keys.TAB, Keys.SPACE]
        ActionChains(browser, 0).send_keys(*keys).perform()
        assert page.get_text("#temperature-value") == "0.0"
        assert page.get_text("#samples") == model.sample("<b>A", temperature=0, label="UPPER")
        assert not page.get_texts("img, b")
        assert min(page.evaluate_all("input, select, button", "e.offsetHeight")) >= 44
        page.open(get_model("bytes").to_html(), width=320)
        assert len(page.get_text("#samples")) > 400
        assert not page.find_element("#label").is_displayed()
        page.assert_valid()
