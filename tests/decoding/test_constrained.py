"""`sample --match`: the automaton against `re`, and samples against the exact distribution."""

import itertools
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import charrnn
from charrnn.decoding.constrained.pattern import START_STATE, build_automaton
from charrnn.model.model import Model
from tests.support import oracle
from tests.support.files import SHAKESPEARE_TEXT, write_file

ATOMS = st.sampled_from([*"abÉ.", "[^a]", r"\w", "[]b]", r"\n", "z", "(?i:é)", "(?s:.)", "()"])
QUANTIFIERS = st.sampled_from(["*", "+", "?", "*?", "{2}", "{,2}", "{2,}", "{0,}", "{1,3}"])
PATTERNS = st.recursive(
    ATOMS,
    lambda subpatterns: st.one_of(
        st.builds("{}{}".format, subpatterns, subpatterns),
        st.builds("({}|{})".format, subpatterns, subpatterns | st.just("")),
        st.builds("(?:{}){}".format, subpatterns, QUANTIFIERS),
    ),
    max_leaves=5,
)


def enumerate_strings(alphabet, max_length):
    return [
        "".join(characters)
        for length in range(max_length + 1)
        for characters in itertools.product(alphabet, repeat=length)
    ]


def is_accepted(automaton, symbols, text):
    state = START_STATE
    for character in text:
        state = automaton.transitions[state, automaton.symbol_classes[symbols.index(character)]]
    return automaton.is_accepting[state]


def compute_total_variation(samples, expected_weights):
    """Return the total variation distance of `samples` from the unnormalized `expected_weights`."""
    counts = Counter(samples)
    total_weight = sum(expected_weights.values())
    assert counts.keys() <= expected_weights.keys()
    return 0.5 * sum(
        abs(counts[text] / len(samples) - weight / total_weight)
        for text, weight in expected_weights.items()
    )


@given(st.sampled_from(["{}", "^{}$", "(?i){}|", r"\A{}|a{{\Z"]), PATTERNS)
def test_automaton_agrees_with_re_fullmatch(template, subpattern):
    pattern = re.compile(template.format(subpattern))
    symbols = [*"abÉ\n", None]
    automaton = build_automaton(pattern, symbols, "b")
    for text in enumerate_strings(symbols[:-1], 4):
        assert is_accepted(automaton, symbols, text) == bool(pattern.fullmatch(text)), text


@pytest.mark.parametrize(
    "source",
    ["a{٢}", "a{1,٢}", r"(?a:\W)", r"(?a:[^\d])+", r"(?a)(?u:\w)", r"(?#a\)b)a", "(?P<é>a)(?#)*"],
)
def test_automaton_handles_unicode_digits_scoped_flags_and_comments(source):
    pattern = re.compile(source)
    symbols = [*"a{}1,٢é"]
    automaton = build_automaton(pattern, symbols, "")
    for text in ("", "a", "aa", "a{٢}", "a{1,٢}", "é", "٢", "{"):
        assert is_accepted(automaton, symbols, text) == bool(pattern.fullmatch(text)), text


def test_samples_follow_exact_conditional_distribution(words_model):
    stored_model = Model.load(words_model)
    model = charrnn.load(words_model)
    texts = [f"s{infix}d" for infix in enumerate_strings("aeon", 3)]
    expected = {
        text: np.exp(-oracle.compute_nats(stored_model, text, end=True).sum()) for text in texts
    }
    for prompt in ("", "s"):
        samples = model.samples(4000, prompt, match="s[aeon]{,3}d", seed=1)
        assert compute_total_variation(samples, expected) < 0.02


@pytest.mark.parametrize("filters", [{}, {"temperature": 0.8, "top_k": 12, "top_p": 0.95}])
def test_mean_sample_loss_matches_rejection_sampling(words_model, filters):
    model = charrnn.load(words_model)
    pattern = ".*r.*ing"
    proposals = model.samples(100_000, seed=1, **filters)
    reference_samples = [text for text in proposals if re.fullmatch(pattern, text)]
    samples = model.samples(2000, match=pattern, seed=1, **filters)
    assert len(reference_samples) > 300
    assert all(re.fullmatch(pattern, text) for text in samples)
    expected_bits = np.mean([row.total for row in model.rows(reference_samples)])
    actual_bits = np.mean([row.total for row in model.rows(samples)])
    assert actual_bits == pytest.approx(expected_bits, rel=0.05)


def test_rare_pattern_respects_unique_seed_and_exclude(run_command, words_model):
    command = ["sample", words_model, "--match", "q.*zz.", "--unique", "--seed", 3]
    samples = run_command(*command, "-n", 100).out.split()
    assert len(set(samples)) == 100
    assert all(re.fullmatch("q.*zz.", text) for text in samples)
    assert run_command(*command, "-n", 5, "--threads", 1).out.split() == samples[:5]
    exclude_path = write_file("old", "\n".join(samples).upper())
    new_samples = run_command(*command, "-n", 50, "--exclude", exclude_path).out.split()
    assert len(set(new_samples) - set(samples)) == 50


def test_finite_pattern_is_exhausted_and_greedy_ranks_by_probability(run_command, words_model):
    result = run_command(
        "sample", words_model, "--match", "th[aeiou]", "-n", 9, "--unique", status=1
    )
    assert sorted(result.out.split()) == ["tha", "the", "thi", "tho", "thu"]
    assert "found only 5 of 9" in result.err
    model = charrnn.load(words_model)
    ranking = [row.text for row in sorted(model.rows(result.out), key=lambda row: row.total)]
    assert model.samples(5, match="th[aeiou]", temperature=0, unique=True) == ranking
    assert model.samples(2, match="th[aeiou]", temperature=0) == ranking[:1] * 2


def test_length_limits_records_without_truncating_them(run_command, words_model):
    command = ["sample", words_model, "--match", ".*", "--length", 3, "-n", 50, "--format", "jsonl"]
    result = run_command(*command)
    assert all(row["finished"] and 0 < len(row["text"]) <= 3 for row in result.rows)
    assert len(result.rows) == 50
    assert not result.err


def test_running_text_ends_at_length_stop_string_or_end_of_match(prose_model):
    model = charrnn.load(prose_model)
    for text in model.samples(3, "é", match="é[^e]*", length=80, seed=1):
        assert len(text) == 81
        assert "e" not in text
    for text in model.samples(30, match="[a-z]+ing", seed=1):
        assert re.fullmatch("[a-z]+ing", text)
        assert len(text) < 30
    for text in model.samples(20, match="(?s).*k", stop=[", ", "e,"], length=30, seed=1):
        assert text.endswith("k") and ", " not in text and "e," not in text
    excluded_lines = {line.strip().lower() for line in SHAKESPEARE_TEXT.splitlines()}
    samples = model.samples(
        20, match="[A-Z]{5,}:", exclude=charrnn.InMemory(SHAKESPEARE_TEXT), seed=1
    )
    assert not excluded_lines & {text.lower() for text in samples}


def test_sample_probability_includes_stop_string(prose_model):
    stored_model = Model.load(prose_model)
    model = charrnn.load(prose_model)
    texts = [f"Th{vowel}{suffix}" for vowel in "aeiou" for suffix in ("", "t", "s", "e")]
    expected = {
        text: np.exp(-oracle.compute_nats(stored_model, text + "e ").sum()) for text in texts
    }
    samples = model.samples(2000, match="Th[aeiou][tse]?", stop="e ", seed=1)
    assert compute_total_variation(samples, expected) < 0.02


def test_label_is_sampled_conditional_on_pattern(run_command, words_path):
    stems = words_path.read_text().split()[::4]
    label_by_suffix = {"ov": "R", "ez": "S"}
    pairs = [(stem + suffix, label) for stem in stems for suffix, label in label_by_suffix.items()]
    charrnn.train(pairs=pairs, hidden=32, steps=200, output="m")
    rows = run_command(
        "sample", "m", "--match", ".*ov", "-n", 100, "--format", "jsonl", "--seed", 1
    ).rows
    assert sum(row["label"] == "R" for row in rows) > 90
    assert run_command("sample", "m", "--match", ".*ov", "--label", "S").out.endswith("ov\n")


def test_byte_model_matches_pattern_against_bytes(run_command, bytes_model):
    stdout = run_command("sample", bytes_model, "--match", r"\xff+é", "--seed", 1).raw
    assert stdout.endswith(b"\xff\xc3\xa9")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["K.*"], "cannot generate K"),
        (["a\nb"], "cannot generate"),
        (["k.*", "--prime", "a"], "applies to the prompt"),
        (["a{9}", "--length", 8], "9 new characters, which exceeds --length 8"),
        (["(a"], "regular expression"),
        (["a(?=b)"], "support (?="),
        ([r"(a)\1"], r"support \1"),
        ([r"\ba"], r"support \b"),
        (["a$b"], "support $"),
        (["a{0}"], "support {0}"),
        (["a b", "--stop", "a"], "cannot generate"),
        (["ab", "--stop", "b"], "--stop"),
        ([".*a.{30}"], "too many states"),
        (["((a{99}){99}){99}"], "--match is too large"),
        (["(a?){2000}"], "too large"),
        ([".*", "--length", 10**9], "lower --length"),
    ],
)
def test_unusable_pattern_is_rejected_with_reason(
    run_failing_command, words_model, arguments, expected_message
):
    assert expected_message in run_failing_command(
        "sample", words_model, "--match", *arguments, status=2
    )


def test_pattern_errors_name_keywords_in_python(words_model):
    with pytest.raises(ValueError, match=r"^match= is too complex .* lower length="):
        charrnn.load(words_model).sample(match=".*", length=10**9)
