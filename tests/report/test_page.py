"""Checks in a real browser that the page matches its data and that its controls work."""

import re
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

import charrnn
from charrnn.report.page import render_page as render_html
from tests.support.browser import Page, open_browser
from tests.support.files import SHAKESPEARE_TEXT, write_file
from tests.support.reports import get_ngram_model, parse_report_data, read_report_data
from tests.support.task_reports import TEXTS, decode_quantized, get_report_data, get_trained_model

INJECTION_TEXT = (
    "</script><img src=x onerror=\"document.title='owned'\"><!-- {{ style.css }} 春風\x1b\u202e😀\n"
)
TEXT = SHAKESPEARE_TEXT[5000:5600] + "é 春"
PHONE_WIDTH = 360


@pytest.fixture(scope="module")
def browser():
    with open_browser() as driver:
        yield driver


@pytest.fixture
def page(browser, tmp_path):
    yield (browser_page := Page(browser, tmp_path))
    browser_page.assert_valid()


@pytest.fixture(scope="module")
def report_data(prose_model):
    return parse_report_data(charrnn.load(prose_model).report(text=TEXT))


def render_section(report_data, section, model=None, **data_overrides):
    """Render only `section`, with `data_overrides` applied and the fields in `model` replaced."""
    models = [report_data["models"][0] | (model or {})]
    return render_html(report_data | {"sections": [section], "models": models} | data_overrides)


def extract_numbers(text):
    pattern = r"[-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?"
    return [float(match.replace(",", "")) for match in re.findall(pattern, text)]


def approx_two_decimals(*values):
    """Return `values` with the tolerance of the page's rounding to two decimals."""
    return pytest.approx(list(values), abs=0.006)


def format_glyph(character):
    return {" ": "␣", "\n": "↵", None: "∎"}.get(character, character)


def make_history(steps, val_losses, is_decreasing=True):
    return [
        {
            "step": n,
            "chars": 70 * n,
            "train_loss": 3 - n / 1000 if is_decreasing else 3,
            "val_loss": val_losses.get(n),
        }
        | {"learning_rate": 0.01, "grad_norm": 0.5 + n / 1e7}
        for n in range(5, steps + 1, 5)
    ]


def test_header_summarizes_model_and_input(page, report_data, words_model):
    page.open(render_html(report_data))
    assert extract_numbers(page.get_text("#about-text")) == pytest.approx(
        [603, np.mean(report_data["bits"])], abs=0.01
    )
    assert "of your text" in page.get_text("#about-text")
    assert "table" not in page.get_text("main")
    assert "keeps" not in page.get_text("#about")
    assert len(page.get_texts("nav a")) == 8
    assert "␣ a space" in page.get_text("#marks")
    for name in ("flow", "distance"):
        assert "log scale" in page.evaluate_plot(name, "plot.axes[1].label")
        assert "equal ratios" in page.get_text(f"#{name}-chart")
    assert "equal ratios" not in page.get_text("#loss-chart")

    model_overrides = {
        "name": "kept.m",
        "step": 100,
        "history": make_history(500, {100: 2, 500: 3}),
    }
    assert not page.get_texts(".truncation-note")
    models = [report_data["models"][0] | model_overrides]
    truncation = {"isTruncated": True, "truncationNote": "Only 603.", "lengthOption": "--length"}
    entropy = report_data["entropy"] | {"readLimit": 20_000}
    page.open(render_html(report_data | truncation | {"models": models, "entropy": entropy}))
    assert "trained for 500 steps. It keeps the weights of step 100" in page.get_text("#about")
    assert page.browser.title.startswith("kept.m: ")
    assert "longer" in page.get_text("#about-text")
    assert page.get_texts(".truncation-note") == ["Only 603."] * 6
    assert page.evaluate_all("section:not(:has(.truncation-note))", "e.id") == [
        "dynamics",
        "exposure",
        "training",
    ]
    assert "first 20,000 characters of the input, whatever --length" in page.get_text("#exposure")

    page.open(charrnn.load(words_model).report(length=100), PHONE_WIDTH)
    assert "∎" in page.get_text("#surprise-text")
    assert "∎ a record's end" in page.get_text("#marks")
    assert "own writing" in page.get_text("#about-text")
    # A record's end and the text's last character are predicted, but never read.
    *characters, last_character = page.get_texts("#unit-text span")
    expected = [character for character in characters if character == "∎\n"] + [last_character]
    assert page.get_texts("#unit-text .no-value") == expected
    assert "never read" in page.get_text("#unit-key")
    assert not any(
        re.search(r": \[|∎.", text)
        for text in page.get_texts("#prediction option")
        if "[∎]" not in text
    )


def test_fine_tuning_and_label_are_named(page, report_data):
    model_overrides = {"name": "m", "isFineTuned": True, "label": "<b>Irish", "window": 5}
    sections = ["flow", "training"]
    page.open(render_section(report_data, "flow", model_overrides, sections=sections))
    assert page.get_text("h1") == "Inside m (<b>Irish)"
    assert "fine-tuned from another model for 300 steps" in page.get_text("#about")
    assert "label “<b>Irish”" in page.get_text("#about")
    assert "Fine-tuning had a window of 5 steps, and never" in page.get_text("#flow-note")
    assert "only the fine-tuning" in page.get_text("#training-about")
    assert "over all labels" in page.get_text("#training-about")


def test_chain_shows_unit_values_and_steps_at_phone_width(page, report_data):
    page.open(render_section(report_data, "chain"), PHONE_WIDTH)
    for name in ("next", "next", "next", "back"):
        page.find_element(f"#{name}").click()
    page.find_element("#step").send_keys(Keys.RIGHT)
    page.find_element("#next").send_keys(Keys.RIGHT)
    assert (page.get_text("#step-label"), page.get_text(".active .input")) == (
        "Step 5 of 603",
        format_glyph(TEXT[3]),
    )
    candidates = [format_glyph(report_data["symbols"][n]) for n in report_data["topIds"][4][:3]]
    assert page.get_texts(".active bdi") == candidates
    assert page.get_texts(".active .highlighted bdi") == [
        candidate for candidate in candidates if candidate == format_glyph(TEXT[4])
    ]
    assert set(page.evaluate_all(".column, .column *", "getComputedStyle(e).opacity")) == {"1"}

    layer = report_data["layers"][-1]
    h = decode_quantized(layer["signals"]["h"]["values"]).reshape(32, -1)[:, 4]
    assert_allclose(page.get_intensities(".active .squares i")[:32], h, atol=0.006)
    cells = page.evaluate_all(
        ".values div", "[...e.childNodes].map((node) => node.textContent.replace('−', '-'))"
    )
    expected = [(unit["index"], value) for unit, value in zip(layer["units"], h, strict=True)]
    assert_allclose(np.array(cells[-32:], float), expected, atol=0.006)
    assert "32 of a layer's 45 units" in page.get_text("#chain-note")

    page.move_pointer(".column:not(.active)", should_click=True)
    assert (page.get_text("#step-label"), page.get_text("#pin")) == ("Step 4 of 603", "Unpin")


def test_network_and_table_contributions_are_shown_apart(page):
    model = get_ngram_model()
    report_data = parse_report_data(model.report(text=TEXT[:80]))
    network, table = (report_data["contributions"][name] for name in ("network", "table"))
    bits = np.array([part["bits"] for part in (report_data, network, table)])
    page.open(render_html(report_data), PHONE_WIDTH)
    assert "last 2 to 4 characters" in page.get_text("#contributions")
    losses = extract_numbers(" ".join(page.get_texts("#part-losses td")))
    assert losses == approx_two_decimals(*bits.mean(axis=1))
    max_change = extract_numbers(page.get_text("#parts-key"))[0]
    for name, other_bits in (("table", bits[1]), ("network", bits[2])):
        expected = 0.85 * np.clip((bits[0] - other_bits) / max_change, -1, 1)
        assert_allclose(page.get_intensities(f"#{name}-part-text span"), expected, atol=0.006)
    page.move_pointer("#table-part-text span:nth-child(13)", should_click=True)
    assert extract_numbers(page.get_text("#part-costs")) == approx_two_decimals(*bits[:, 12])
    logits = network["topLogits"][12][0], table["topLogits"][12][0]
    row = extract_numbers(" ".join(page.get_texts("#part-logits tr:nth-child(2) td + td")))
    assert row[:3] == approx_two_decimals(*logits, sum(logits))
    for selector in ("#about", "#chain", "#flow", "#attribution", "#dynamics", "#training"):
        assert "table" in page.get_text(selector)


def test_jordan_chain_shows_output_feedback(page):
    model = charrnn.train(text=TEXT * 3, cell="jordan", hidden=8, steps=5)
    page.open(model.report(text=TEXT[:50]))
    assert "1×8 Jordan network" in page.get_text("#about")
    assert page.get_text("#chain-state") == "the prediction"
    assert page.get_texts(".arrow.falling")
    assert page.get_text("#memory-gate") == ""
    assert "8 of a layer's 8" in page.get_text("#chain-note")


def test_header_notes_ignored_text(page):
    model = charrnn.train(text=TEXT * 3, ignore="[0-9]+", hidden=8, steps=2)
    page.open(model.report(text="to 12 be"))
    assert page.get_text("#surprise-text") == "to  be"
    assert "ignore" in page.get_text("#about-text")


def test_click_pins_cursor(page, report_data):
    page.open(render_html(report_data | {"sections": ["chain", "surprise"]}))
    for position, should_click, step in [
        (3, 0, 3),
        (5, 1, 5),
        (8, 0, 5),
        (5, 1, 5),
        (8, 0, 8),
        (9, 1, 9),
    ]:
        page.move_pointer(f"#surprise-text span:nth-child({position})", should_click)
        assert page.get_text("#step-label") == f"Step {step} of 603"
    page.find_element("#surprise-text").send_keys(Keys.RIGHT, Keys.RIGHT, Keys.LEFT, Keys.ESCAPE)
    assert (page.get_text("#step-label"), page.get_text("#pin")) == ("Step 10 of 603", "Pin")
    assert extract_numbers(page.get_text("#expected"))[:1] == approx_two_decimals(
        report_data["bits"][9]
    )
    page.find_element("#surprise-text").send_keys(Keys.DOWN)
    assert page.get_text("#step-label") == f"Step {TEXT.index(chr(10), 9) + 2} of 603"


def test_unknown_and_high_loss_characters_are_listed(page, report_data):
    page.open(render_html(report_data | {"sections": ["surprise", "attribution"]}))
    assert page.get_texts("#surprise-text .unknown") == ["é", "春"]
    assert "does not know 2 of" in page.get_text("#unknown-note")
    assert page.get_text("#worst button").startswith("春 at 603,")
    for selector, first_position in (("#worst button", 0), ("#prediction option", 1)):
        sorted_bits = sorted(report_data["bits"][first_position:], reverse=True)
        entries = page.get_texts(selector)
        bits = [float(re.search(r"(\d+\.\d) bits", entry)[1]) for entry in entries]
        assert_allclose(bits, sorted_bits[: len(bits)], atol=0.051)
    page.find_element("#worst button").click()
    assert page.get_text("#surprise-text .current") == "春"
    assert "24 of those" in page.get_text("#expected")

    page.select_option("#prediction", 1)
    position, scores = (report_data["attribution"][key][1] for key in ("positions", "bits"))
    lag = np.abs(scores).argmax()
    assert page.get_text("#attribution-note code") == format_glyph(TEXT[position - 1 - lag])
    assert extract_numbers(page.get_text("#attribution-note .chip")) == approx_two_decimals(
        lag + 1, scores[lag]
    )
    assert_allclose(
        page.get_intensities("#attribution-text span")[-2::-1],
        0.85 * np.array(scores) / abs(scores[lag]),
        atol=0.006,
    )
    page.find_element("#attribution-text").send_keys(Keys.LEFT)
    assert extract_numbers(page.get_text("#attribution-value")) == approx_two_decimals(1, scores[0])


def test_loss_colour_scale_saturates_at_99th_percentile(page, report_data):
    bits = np.random.default_rng(0).gamma(4, 2.2, len(TEXT))  # as in Chinese
    page.open(render_section(report_data, "surprise", bits=bits.tolist(), unknownPenalties={}))
    intensities = np.array(page.get_intensities("#surprise-text span"))
    max_bits = extract_numbers(page.get_text("#surprise-key"))[1]
    assert (bits > 10).mean() > 0.25
    assert 0 < (intensities == 0.85).mean() < 0.015
    assert_allclose(intensities, 0.85 * np.minimum(bits / max_bits, 1), atol=0.006)
    assert page.get_text("#unknown-note") == ""


def test_right_to_left_text_keeps_label_order(page, report_data):
    hebrew = [symbol and chr(0x5D0 + n % 27) for n, symbol in enumerate(report_data["symbols"])]
    page.open(
        render_html(
            report_data
            | {
                "symbols": hebrew,
                "characters": ["ש", "ל", " "] * 201,
                "sections": ["chain", "surprise", "attribution"],
            }
        ),
        PHONE_WIDTH,
    )
    left_edges_script = """[...e.childNodes].map((node) => {
      const range = new Range();
      range.selectNode(node);
      return range.getBoundingClientRect().left;
    })"""
    pairs = page.evaluate_all(
        "#expected .chip, #worst .chip, #attribution-note .chip, .candidate", left_edges_script
    )
    assert len(pairs) > 15
    assert all(letter < number for letter, number in pairs)
    first, second = page.evaluate_all("#surprise-text span", "e.offsetLeft")[:2]
    assert first > second > PHONE_WIDTH / 2
    # The keys follow the text's direction from its section's buttons too.
    for selector, expected in (("#surprise-text", "Step 3 "), ("#worst button", "Step 5 ")):
        page.find_element(selector).send_keys(Keys.LEFT, Keys.LEFT, Keys.LEFT, Keys.RIGHT)
        assert page.get_text("#step-label").startswith(expected)


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("אב 12 ג\n\nab\nד", "ArrowLeft", [1, 2, 4, 3, 5, 6, 7, 8, 11, 10, 9, 12, 12]),
        ("abc אב d\ne", "ArrowRight", [1, 2, 3, 5, 4, 6, 7, 8, 9, 9]),
    ],
)
def test_arrow_key_traverses_mixed_text_in_display_order(page, report_data, text, key, expected):
    page.open(
        render_section(
            report_data,
            "surprise",
            characters=list(text),
            bits=[1] * len(text),
            unknownPenalties={},
        )
    )
    marks = page.trace_key_presses("#surprise-text", [key] * len(expected))
    assert [mark["index"] for mark in marks] == expected


def test_marked_character_stays_visible(page, report_data):
    page.open(render_section(report_data, "surprise"), PHONE_WIDTH)
    keys = ["ArrowDown"] * 20 + ["ArrowUp"] * 18 + ["End", "PageUp", "PageUp", "PageDown", "Home"]
    marks = page.trace_key_presses("#surprise-text", keys)
    assert all(mark["isVisible"] for mark in marks)
    assert (marks[-5]["index"], marks[-1]["index"]) == (602, 0)
    assert marks[-3]["index"] < marks[-2]["index"] == marks[-4]["index"]


def test_strongest_omits_characters_without_effect(page, report_data):
    attribution = {"positions": [9, 20], "bits": [[0.004, -0.3, 0], [0, 0.001]]}
    page.open(render_section(report_data, "attribution", attribution=attribution))
    assert page.get_texts("#attribution-note .chip") == [
        f"{format_glyph(TEXT[7])} 2 back, -0.30 bits"
    ]
    page.select_option("#prediction", 1)
    assert page.get_text("#attribution-note").startswith("No character")

    classifier_data = get_report_data("classify")
    example = classifier_data["examples"][0]
    example = example | {
        name: example[name] | {"effects": [0, 0.001, 0.25, 0.5]} for name in ("network", "ngrams")
    }
    page.open(render_html(classifier_data | {"examples": [example]}))
    assert page.get_texts("#effects-note .chip") == ["e at 4, +1.00", "e at 3, +0.50"]


def test_menu_selections_update_figures_and_survive_navigation(page, report_data):
    def get_page_state():
        figures = page.evaluate_all(
            "#unit-text, #saturation, #attribution-text, #orbit-note", "e.innerHTML"
        )
        charts = [page.evaluate_plot(name, "plot.data") for name in ("orbit", "loss")]
        return page.evaluate_all("select", "e.selectedIndex"), figures, charts

    page.open(render_html(report_data))
    initial_state = get_page_state()
    for name, index in [
        ("signal", 3),
        ("unit", 5),
        ("prediction", 4),
        ("repeated", 2),
        ("x-axis", 1),
    ]:
        page.select_option(f"#{name}", index)
    assert page.get_text("#signal :checked") == "forget gate"
    gate = report_data["layers"][0]["signals"]["forget gate"]
    values = decode_quantized(gate["values"]).reshape(32, -1)[5]
    assert_allclose(page.get_intensities("#unit-text span")[:-1], 0.85 * values[1:], atol=0.006)
    assert extract_numbers(page.get_text("#unit-value")) == approx_two_decimals(values[0])
    percentages = [
        extract_numbers(cell)[0] for cell in page.get_texts("#saturation tr:nth-child(5) td + td")
    ]
    assert_allclose(
        percentages, [100 * gate[end][n] for n in (5, -1) for end in ("low", "high")], atol=1
    )

    selected_state = get_page_state()
    page.find_element("nav a:last-child").click()
    WebDriverWait(page.browser, 30).until(
        lambda _: page.run_script("return location.hash && history.state")
    )
    page.browser.get(write_file(page.directory / "other.html", "").as_uri())
    page.browser.back()
    assert get_page_state() == selected_state != initial_state


@pytest.mark.parametrize(
    ("window", "expected", "is_shaded"),
    [
        (3, "From 1 step back to 3, the gradient goes to 0.01 times", True),
        (50, "to 5, the gradient goes to 1e-4", False),
        (None, "no window", False),
    ],
)
def test_gradient_flow_note_matches_chart(page, report_data, window, expected, is_shaded):
    norms = [2, 0.2, 0.02, 0.002, 0.0002]
    flows = [{"predictionCount": 17, "layers": [norms], "totalNorms": norms}]
    page.open(render_section(report_data, "flow", {"window": window}, flows=flows))
    note = page.get_text("#flow-note")
    assert expected in note
    assert "17 predictions" in note
    assert ("shaded" in note) == is_shaded
    assert page.evaluate_plot("flow", "plot.hooks.drawAxes.length") == is_shaded
    assert_allclose(page.evaluate_plot("flow", "plot.data[1]"), np.log10(norms))
    assert "ine-tun" not in note


def test_orbit_descriptions_match_charts(page, report_data):
    steps = np.arange(120)
    cases = [
        ("a fixed point", (1, False, False), 0.5 + 1e-6 * (steps // 40)),
        ("h is steady, while a memory cell", (1, False, True), 0 * steps),
        ("a cycle of 3 steps", (3, False, False), steps % 3 / 4),
        ("h repeats every 2 steps, while", (2, False, True), steps % 2 / 4),
        ("still moving, but less and less", (0, True, False), 0.5 - 0.01 * 0.99**steps),
        ("swings every 30 steps on average", (0, False, False), np.sin(steps / 4.8 - 1)),
        ("still moving", (0, False, False), steps / 200),
    ]
    orbits = [
        report_data["orbits"][0]
        | dict(
            zip(("period", "isDecaying", "hasCellDrift"), classification, strict=True),
            trajectory=trajectory.tolist(),
            radius=0.9962,
            radiusDecimals=3 if classification[0] else 2,
        )
        for _, classification, trajectory in cases
    ]
    page.open(render_section(report_data, "dynamics", orbits=orbits))
    assert page.get_texts("#orbits td:nth-child(3)") == ["0.996"] * 4 + ["1.00"] * 3
    for n, (classification, (expected, _, trajectory)) in enumerate(
        zip(page.get_texts("#orbits td:nth-child(2)"), cases, strict=True)
    ):
        page.select_option("#repeated", n)
        assert classification.startswith(expected)
        assert page.evaluate_plot("orbit", "plot.data[1]") == pytest.approx(trajectory)
        assert extract_numbers(page.get_text("#orbit-note"))[1] == pytest.approx(
            max(np.ptp(trajectory), 1e-3), rel=0.05
        )
        labels, ticks = page.evaluate_plot("orbit", "[plot.axes[1]._values, plot.axes[1]._splits]")
        assert [float(label.replace("−", "-")) for label in labels] == pytest.approx(ticks)
        # Rounding is less than a pixel.
        assert len(ticks) > 1
        assert page.evaluate_plot("orbit", "plot.scales.y.max - plot.scales.y.min") >= 0.1


@pytest.mark.parametrize(
    ("real", "standard_error", "expected"),
    [
        ([2, 2.5], 0.1, "less sure on its own samples"),
        ([4, 3.5], 0.1, "surer on its own samples"),
        ([2.8, 2.9], 0.1, "could be chance"),
        ([2.957, 2.957], 0.0214, "0.043 bits, more than twice its standard error of 0.021:"),
        ([2.9576, 2.9576], 0.0206, "0.042 bits, at most twice its standard error of 0.021, so"),
        ([2, 2.5], None, "too few passages"),
        ([], None, "One line says nothing"),
    ],
)
def test_exposure_note_matches_entropy_gap(page, report_data, real, standard_error, expected):
    entropy = {
        "real": real,
        "sampled": [3.5, 2.5, 9],
        "passageCount": 16,
        "sampleCount": 96,
        "standardError": standard_error,
    }
    page.open(render_section(report_data, "exposure", entropy=entropy))
    note = page.get_text("#entropy-note")
    assert expected in note
    assert page.evaluate_plot("entropy", "plot.data.length") == 2 + bool(real)
    if real:
        gap = [abs(np.mean(real) - 3), standard_error] if standard_error else []
        assert extract_numbers(note) == pytest.approx([2, np.mean(real), 16, 3, 96, *gap], abs=5e-4)


@pytest.mark.parametrize(
    ("val_losses", "is_decreasing", "expected"),
    [
        ({100: 2, 500: 2.5}, True, [100, 2, 2.5, 500]),
        ({100: 2, 500: 2.5}, False, [100, 2, 2.5, 500]),
        ({100: 2, 500: 2.01}, True, [100, 2, 2.01, 500]),
        ({100: 2, 500: 1.5}, True, [500, 1.5]),
        ({}, True, []),
    ],
)
def test_training_note_matches_history(page, report_data, val_losses, is_decreasing, expected):
    page.open(
        render_section(
            report_data,
            "training",
            {"history": make_history(500, val_losses, is_decreasing), "hasDropout": is_decreasing},
        )
    )
    assert extract_numbers(page.get_text("#training-note")) == expected
    assert ("overfitting" in page.get_text("#training-note")) == (is_decreasing and 2.5 in expected)
    assert ("dropout" in page.get_text("#training-about")) == is_decreasing


def test_chart_values_are_readable_by_keyboard_and_pointer(page, report_data):
    model = report_data["models"][0] | {"history": make_history(500, {100: 2, 500: 2.5})}
    page.open(render_html(report_data | {"models": [model], "sections": ["chain", "training"]}))
    for keys, values in [
        ([Keys.RIGHT, Keys.RIGHT, Keys.LEFT], ["10", "2.99", "2 at 100"]),
        ([Keys.END], ["500", "2.5", "2.5"]),
        ([Keys.HOME, Keys.PAGE_DOWN], ["55", "2.945", "2 at 100"]),
    ]:
        page.find_element("#loss-chart .uplot").send_keys(*keys)
        assert page.get_texts("#loss-chart .u-value") == values
    assert page.get_text("#step-label") == "Step 1 of 603"
    for x_offset, value in ((-101, "2 at 100"), (307, "2.5 at 500")):
        page.move_pointer("#loss-chart .u-over", x_offset=x_offset)
        assert page.get_texts("#loss-chart .u-value")[2] == value
    labels = page.evaluate_plot("norm", "plot.axes[1]._values")  # of a nearly constant series
    assert len(set(labels)) == len(labels) > 1


def test_compared_models_share_their_axes(page, report_data):
    model = report_data["models"][0] | {
        "history": make_history(500, {100: 2, 500: 2.5}),
        "name": "a",
    }
    compared_model = model | {
        "history": make_history(250, {250: 1.25}),
        "name": "ב",
        "parameters": 123_456_789,
        "scheduledSampling": 0.2,
    }
    flows = [
        {"predictionCount": 9, "layers": [norms] * 3, "totalNorms": norms}
        for norms in ([4, 2, 1], [5, 0.5, 1e-30, 1e-30])
    ]
    page.open(
        render_html(report_data | {"models": [model, compared_model], "flows": flows}), PHONE_WIDTH
    )
    assert page.get_texts("#flows-chart .u-label")[1:] == ["a", "ב"]
    # The second model's colour is in no chart of the first model alone, whose lines still differ.
    get_styles = partial(
        page.evaluate_plot, expression="plot.series.slice(1).map((s) => [s.stroke(), `${s.dash}`])"
    )
    compared_colour = get_styles("flows")[1][0]
    for name in ("flow", "distance", "entropy"):
        colours, dashes = zip(*get_styles(name), strict=True)
        assert compared_colour not in colours
        assert len(set(dashes)) == len(dashes)
    assert page.get_texts("#runs-table.stacked")
    ratios = page.evaluate_plot("flows", "plot.data.slice(1).map((ys) => ys.map((y) => 10 ** y))")
    assert_allclose(ratios, [[1, 0.5, 0.25], [1, 0.1, 0]], atol=1e-9)
    assert page.get_texts("#flows-table td:nth-child(3)") == ["0.5", "0.1"]
    assert page.get_texts("#runs-table td:nth-child(2)") == [
        "2.000 at step 100",
        "1.250 at step 250",
    ]
    assert "For ב, the training loss is measured with some of" in page.get_text("#training-about")
    page.find_element("#loss-chart .uplot").send_keys(Keys.END)
    assert page.get_texts("#loss-chart .u-value") == [
        "500",
        "2.5",
        "2.75 at 250",
        "2.5",
        "1.25 at 250",
    ]


def test_user_text_and_file_names_are_escaped(page, run_command, prose_model):
    name = "<img src=x onerror=alert(1)>" + "m" * 60
    model = write_file(name, prose_model.read_bytes())
    run_command("inspect", model, write_file("text", INJECTION_TEXT * 3), "--compare", model)
    page.open(render_html(read_report_data("report.html")), PHONE_WIDTH)
    assert page.browser.title.startswith(name)
    assert page.get_text("h1") == f"Inside {name}"
    assert page.get_text("#surprise-text").startswith(INJECTION_TEXT.split("\x1b")[0] + "␛‹202e›😀")
    assert not page.get_texts("img")

    pairs = [(INJECTION_TEXT[n:-1], INJECTION_TEXT[: 50 + n % 2]) for n in range(20)]
    page.open(
        charrnn.train(pairs=pairs, task="classify", hidden=4, steps=2).report(text=INJECTION_TEXT),
        PHONE_WIDTH,
    )
    assert INJECTION_TEXT[:50] in page.get_text("#margin")
    assert not page.get_texts("img")


def test_background_follows_colour_scheme(page, report_data):
    if page.browser.name == "firefox":
        pytest.skip("only Chromium's colour scheme can be changed while it runs")
    page.open(render_section(report_data, "exposure"))
    for scheme, colour in (("dark", "rgba(20, 22, 26, 1)"), ("light", "rgba(250, 249, 246, 1)")):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert page.find_element("body").value_of_css_property("background-color") == colour


def test_page_renders_with_minimal_input(page, prose_model):
    model = charrnn.load(prose_model)
    for text in ("a", "春春"):
        page.open(model.report(text=text, compare=prose_model))
        assert "too short" in page.get_text("#flow-note")
        assert ("nothing to attribute" in page.get_text("#attribution-note")) == (text == "a")
    page.open(get_trained_model("tag").report())
    assert page.get_texts("nav a") == ["Training"]
    assert "texts to tag" in page.get_text("#about-text")


def test_example_note_reports_truncation_and_restoration(page):
    text = "thee " * 59 + "three"
    for case_name, expected in (
        ("classify", "the n-grams read them all"),
        ("tag", "reads only the first"),
    ):
        page.open(get_trained_model(case_name).report(text=text), PHONE_WIDTH)
        assert extract_numbers(page.get_text("#example-note"))[:2] == [
            300,
            254 + (case_name == "classify"),
        ]
        assert expected in page.get_text("#example-note")
        notes = page.get_texts("h2 + .truncation-note")
        assert len(notes) == len(page.get_texts("nav a")) - 1
        assert all("of the text's 300 characters" in note for note in notes)
    assert len(page.get_texts("#neighbours-text span:not(.no-value)")) <= 25
    restorer = charrnn.train(
        text=SHAKESPEARE_TEXT[:9000], task="tag", restore="case", hidden=4, steps=2
    )
    page.open(restorer.report(text="To Be"))
    assert page.get_text("#answer td") == "to be"
    assert "put back" in page.get_text("#example-note")


def test_label_section_shows_network_and_ngram_margins(page):
    page.open(render_html(get_report_data("classify")), PHONE_WIDTH)
    for text, example in zip(TEXTS, get_report_data("classify")["examples"], strict=True):
        network, ngrams, (label, runner_up, *_) = (
            example["network"],
            example["ngrams"],
            example["labels"],
        )
        assert page.get_texts("#answer td") == [text, label]
        margins = [
            component["logits"][0] - component["logits"][1] for component in (network, ngrams)
        ]
        assert page.get_text("#margin").startswith(f"{label} leads {runner_up} by")
        assert_allclose(
            extract_numbers(page.get_text("#margin")), [sum(margins), *margins], atol=0.006
        )
        component_labels = re.findall(r"(?:say|n-grams) ([et]+)[,.]", page.get_text("#margin"))
        assert component_labels == list(dict.fromkeys([network["topLabel"], ngrams["topLabel"]]))

        effects = np.array([network["effects"], ngrams["effects"]])
        position = np.abs(effects.sum(axis=0)).argmax()
        assert (
            page.get_text("#effect code") == page.get_text("#effects-note code") == text[position]
        )
        assert_allclose(
            extract_numbers(page.get_text("#effect")),
            [effects[:, position].sum(), *effects[:, position]],
            atol=0.006,
        )
        intensities = [
            page.get_intensities(f"#{component}-text span") for component in ("network", "ngrams")
        ]
        assert_allclose(intensities, 0.85 * effects / np.abs(effects).max(), atol=0.006)
        assert extract_numbers(page.get_text("#pooled")) == pytest.approx(
            [100 * example["pooling"][position]], abs=1
        )
        assert ("does not know 1" in page.get_text("#example-note")) == bool(example["unknown"])
        page.find_element("#next-example").click()


@pytest.mark.parametrize("case_name", ["tag", "forward tag", "named tags"])
def test_tagger_section_shows_each_direction(page, case_name):
    page.open(render_html(get_report_data(case_name)), PHONE_WIDTH)
    page.select_option("#example", 1)
    page.move_pointer("#neighbours-text span:nth-child(4)", should_click=True)
    example = get_report_data(case_name)["examples"][1]
    direction_count = 1 if case_name == "forward tag" else 2
    contributions, bias, effects = (example[key][3] for key in ("contributions", "bias", "effects"))
    assert page.get_texts("#contributions code") == ["h", *example["tags"][3][:2]]
    assert_allclose(
        extract_numbers(page.get_text("#contributions")),
        [sum(contributions) + bias, *contributions, bias],
        atol=0.006,
    )
    assert (
        page.find_element("#backward").is_displayed()
        == ("twice" in page.get_text("#directions-about"))
        == (direction_count == 2)
    )
    assert ("layer below" in page.get_text("#mixing")) == (case_name == "tag")
    states = decode_quantized(example["states"]).reshape(-1, 12 * direction_count)
    assert_allclose(page.get_intensities(".active .squares i"), states[3], atol=0.006)
    intensities = np.transpose(
        [
            page.get_intensities(f"#{direction}-text span")
            for direction in ("forward", "backward")[:direction_count]
        ]
    )
    assert_allclose(
        intensities,
        0.85 * np.array(example["contributions"]) / np.abs(example["contributions"]).max(),
        atol=0.006,
    )
    assert_allclose(
        page.get_intensities("#neighbours-text span")[:9],
        0.85 * np.array(effects) / np.abs(effects).max(),
        atol=0.006,
    )
    position = np.abs(effects).argmax()
    offset_text = (
        "itself"
        if position == 3
        else f"{abs(position - 3)} {'before' if position < 3 else 'after'}"
    )
    assert (
        page.get_text("#neighbours-note .chip")
        == f"{TEXTS[1][position]} {offset_text}, {effects[position]:+.2f}"
    )


def test_long_tags_fit_and_sticky_bar_never_covers_focus(page):
    report_data = get_report_data("named tags")
    examples = [
        example
        | {"tags": [[f"{tag}_SubaddressIdentifier" for tag in tags] for tags in example["tags"]]}
        for example in report_data["examples"]
    ]
    page.open(render_html(report_data | {"examples": examples}), PHONE_WIDTH)
    gaps = page.evaluate_all(
        ".candidate bdi",
        """{
          const range = new Range();
          range.selectNode(e.nextSibling);
          const gap = range.getBoundingClientRect().left - e.getBoundingClientRect().right;
          return e.scrollWidth > e.clientWidth ? 0 : gap;
        }""",
    )
    assert min(gaps) > 4
    # Shift+Tab moves to a control that is inside the viewport, but under the bar.
    page.find_element("#loss-range").send_keys(Keys.ESCAPE)
    page.evaluate_all("#x-axis", "scrollBy(0, e.getBoundingClientRect().top - 5)")
    webdriver.ActionChains(page.browser, 0).key_down(Keys.SHIFT).send_keys(Keys.TAB).key_up(
        Keys.SHIFT
    ).perform()
    assert page.evaluate_all("#x-axis:focus", "isVisible(e)") == [True]


def test_attention_map_is_navigable_by_keyboard(page):
    page.open(render_html(get_report_data("translate")), PHONE_WIDTH)
    page.select_option("#example", 1)
    example = get_report_data("translate")["examples"][1]
    characters = [*TEXTS[1], "∎"]
    weights = decode_quantized(example["attention"]).reshape(
        len(example["tokens"]), len(characters)
    )
    assert_allclose(
        page.get_intensities("#heat-map td:not(.probability)"), weights.ravel(), atol=0.006
    )
    assert page.get_texts("#heat-map tr:first-child th")[2:] == characters
    shifts = [np.sign(current - previous) for previous, current in pairwise(weights.argmax(axis=1))]
    assert extract_numbers(page.get_text("#attention-note")) == [
        shifts.count(sign) for sign in (1, 0, -1)
    ]

    page.move_pointer("#heat-map tr:nth-child(2) td:nth-child(3)", should_click=True)
    page.find_element("#heat-map").send_keys(Keys.DOWN, Keys.RIGHT, Keys.RIGHT)
    positions = list(dict.fromkeys([weights[1].argmax(), 2]))
    assert page.get_texts("#attended code") == [
        format_glyph(example["tokens"][1]),
        *(characters[n] for n in positions),
    ]
    expected = [
        100 * example["probabilities"][1],
        *(x for n in positions for x in (100 * weights[1, n], n + 1)),
    ]
    assert_allclose(extract_numbers(page.get_text("#attended")), expected, atol=1)

    long_example = example | {"characters": ["a"] * 14, "tokens": ["longtoken"] * 32}
    long_example |= {"probabilities": [1] * 32, "attention": "AQEB" * 160}
    page.open(render_html(get_report_data("translate") | {"examples": [long_example]}), PHONE_WIDTH)
    keys = ["ArrowRight"] * 14 + ["ArrowDown"] * 31 + ["ArrowLeft"] * 14 + ["ArrowUp"] * 31
    assert all(mark["isVisible"] for mark in page.trace_key_presses("#heat-map", keys))

    page.open(render_html(get_report_data("plain translate")))
    assert "no attention" in page.get_text("#attention-about")
    assert "weight" not in page.get_text("#attended")
    assert not page.get_texts("#heat-map td:not(.probability)")


@pytest.mark.parametrize("width", [1100, PHONE_WIDTH])
def test_mistakes_are_counted_and_link_to_examples(page, tmp_path, width):
    model = get_trained_model("classify")
    texts = [*TEXTS, INJECTION_TEXT.strip()]
    answers = model.predict(texts)
    targets = [answers[0], *(f"<b>{n}" for n in range(1, len(texts)))]
    rows = "".join(f"{text}\t{target}\n" for text, target in zip(texts, targets, strict=True))
    page.open(model.report(write_file(tmp_path / "rows.tsv", rows)), width)
    assert "gets 4 of 5 rows wrong" in page.get_text("#mistake-count")
    assert sum(int(cell or 0) for cell in page.get_texts("#confusion td")) == 5
    text, expected, answer = page.get_texts("#worst tr:nth-child(3) td")
    page.move_pointer("#worst tr:nth-child(3) button", should_click=True)
    assert page.get_texts("#answer td")[::2] == [text, expected]
    assert answer.startswith(page.get_texts("#answer td")[1])
