"""Checks the report's data for a language model against the oracle."""

from base64 import b64decode
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import charrnn
from charrnn.backends import open_backend
from charrnn.cells import CELLS
from charrnn.config.schema import Architecture, TextFormat
from charrnn.data.records import RecordParser
from charrnn.model.model import Model, build_network
from charrnn.nn.parameters import FlatParameters
from charrnn.report import dynamics, exposure, gradients, units
from charrnn.report.probe import Probe
from tests.support import oracle
from tests.support.files import SHAKESPEARE_TEXT, write_file
from tests.support.reports import (
    get_ngram_model,
    parse_report_data,
    pipe_to_stdin,
    read_report_data,
)

TEXT = SHAKESPEARE_TEXT[4000:4030]


@pytest.fixture(scope="module", params=CELLS)
def model(request, prose_path):
    return charrnn.train(
        prose_path, cell=request.param, layers=2, hidden=9, embedding=6, steps=150, threads=1
    )._model


def run_probe(model, text=TEXT):
    probe = Probe(model, open_backend("cpu", 1))
    return probe, probe.record_activations([text])


def run_oracle(model, inputs, state, embedding=None):
    """Return the oracle's log probabilities and final state from `state`, which may be complex."""
    weights = dict(model.parameters.tensors) | (
        {} if embedding is None else {"embedding.weight": embedding}
    )
    inputs = np.asarray(inputs)[:, None].repeat(len(state), 1)
    return oracle.compute_log_probabilities(
        model.metadata.architecture, weights, inputs, inputs < 0, state
    )


def add_complex_steps(state):
    """Return one copy of `state` per element, perturbed for complex-step differentiation."""
    return state + 1e-20j * np.eye(state.size).reshape(-1, *state.shape)


def test_activations_match_oracle(model):
    _, activations = run_probe(model)
    assert_allclose(activations.bits * np.log(2), oracle.compute_nats(model, TEXT), atol=1e-5)
    _, final_state = run_oracle(
        model, activations.window.inputs, np.zeros_like(activations.previous_states[:1])
    )
    for layer, signals in enumerate(activations.signals):
        assert_allclose(signals["h"][-1], final_state[0, layer, :9], atol=1e-5)
        if "c" in signals:
            c = np.hstack(
                [activations.previous_states[:, layer, 9:].T, final_state[:, layer, 9:].T]
            ).T
            cell_update = signals["input gate"] * signals["candidate"]
            assert_allclose(c[1:], signals["forget gate"] * c[:-1] + cell_update, atol=1e-5)
            assert_allclose(signals["c"], np.tanh(c[1:]), atol=1e-5)
            assert_allclose(signals["h"], signals["output gate"] * signals["c"], atol=1e-5)
        if "update gate" in signals:
            z = signals["update gate"][1:]
            h = signals["h"]
            assert_allclose(h[1:], z * h[:-1] + (1 - z) * signals["candidate"][1:], atol=1e-5)


def test_gradient_flow_matches_median_oracle_norms(model):
    probe, activations = run_probe(model)
    flow = gradients.compute_gradient_flow(probe, activations, 6)
    inputs, targets, _ = activations.window
    for distance in (1, 2, 6):
        norms = []
        for position in range(6, len(TEXT)):
            start = position - distance + 1
            log_probabilities, _ = run_oracle(
                model,
                inputs[start : position + 1],
                add_complex_steps(activations.previous_states[start].astype(float)),
            )
            gradient = log_probabilities[-1, :, targets[position]].imag * 1e20
            norms.append(np.linalg.norm(gradient.reshape(2, -1), axis=1))
        assert flow.prediction_count == len(norms)
        assert_allclose(flow.layer_norms[distance - 1], np.median(norms, axis=0), rtol=1e-3)
        assert_allclose(
            flow.total_norms[distance - 1], np.median(np.hypot(*np.array(norms).T)), rtol=1e-3
        )


def test_attribution_matches_directional_derivative(model):
    probe, activations = run_probe(model)
    positions, bits = gradients.compute_attribution(probe, activations, activations.bits)
    assert (np.diff(activations.bits[positions]) <= 0).all()
    assert sorted(positions) == list(range(1, len(TEXT)))  # position 0 has no context
    row = positions.tolist().index(20)
    inputs, targets, _ = activations.window
    vectors = model.parameters.tensors["embedding.weight"][inputs].astype(complex)
    for lag in (0, 1, 7):
        perturbed = vectors.copy()
        perturbed[20 - lag] += 1e-20j * (vectors[20 - lag] - vectors.mean(axis=0))
        log_probabilities, _ = run_oracle(
            model, range(21), np.zeros_like(activations.previous_states[:1]), perturbed
        )
        assert bits[row, lag] == pytest.approx(
            -log_probabilities[-1, 0, targets[20]].imag * 1e20 / np.log(2), rel=1e-3, abs=1e-6
        )
    assert np.isnan(bits[row]).tolist() == [False] * 20 + [True] * 30


def test_spectral_radius_matches_jacobian_at_fixed_point(model):
    probe, _ = run_probe(model)
    fixed_points = [
        orbit
        for orbit in dynamics.compute_orbits(probe, np.arange(1, 9))
        if (orbit.period, orbit.has_cell_drift) == (1, False)
    ]
    assert fixed_points
    for orbit in fixed_points:
        _, state = run_oracle(
            model, [orbit.symbol_id] * 800, probe.make_zero_state(1).astype(float)
        )
        _, next_states = run_oracle(model, [orbit.symbol_id], add_complex_steps(state[0]))
        jacobian = next_states.imag.reshape(state.size, -1) * 1e20
        expected = np.abs(np.linalg.eigvals(jacobian)).max()
        assert orbit.radius.value == pytest.approx(expected, abs=2e-4)
        assert orbit.radius.count_reliable_decimals() == 3


def test_spectral_radius_converges_for_close_eigenvalues():
    rng = np.random.default_rng(0)
    eigenvectors = np.eye(80) + 0.08 * rng.standard_normal((80, 80))  # not orthogonal
    weights = eigenvectors * np.linspace(0.9, 0.998, 80) @ np.linalg.inv(eigenvectors)
    radius = compute_orbit("vanilla", 80, weights, 0).radius
    assert radius.value == pytest.approx(0.998, abs=2e-4)


def test_spectral_radius_is_independent_of_other_symbols(prose_model):
    probe = Probe(charrnn.load(prose_model)._model, open_backend("cpu", 1))
    first, second = (dynamics.compute_orbits(probe, np.array(ids)) for ids in ([5, 9], [2, 9, 5]))
    assert [orbit.radius for orbit in first] == [second[2].radius, second[1].radius]


@pytest.mark.parametrize(
    ("network", "expected", "decimal_counts"),
    [
        (("vanilla", 2, [[1.05, -0.07], [0.07, 1.05]], 0.001), 1, {1, 2}),  # a limit cycle
        (("vanilla", 1, 0.9995, 2e-4), 0.9995 * (1 - 0.0825**2), {1, 2}),  # far from converged
        (("vanilla", 3, 0, 0.1), 0, {3}),
    ],
)
def test_spectral_radius_has_only_reliable_decimals(network, expected, decimal_counts):
    radius = compute_orbit(*network).radius
    decimal_count = radius.count_reliable_decimals()
    assert decimal_count in decimal_counts
    assert radius.value == pytest.approx(expected, abs=0.5 / 10**decimal_count)


def compute_orbit(cell, hidden, weights, biases):
    """Return the orbit of a network that is zero except for recurrent `weights` and `biases`."""
    model = charrnn.train(
        text=TEXT * 9, **Architecture(cell, 1, hidden, 1).to_dict(), steps=1
    )._model
    model.parameters.flat[:] = 0
    tensors = model.parameters.tensors
    tensors["rnn.weight_hh_l0"][:] = weights
    tensors["rnn.bias_hh_l0"][:] = biases
    return dynamics.compute_orbits(Probe(model, open_backend("cpu", 1)), np.array([1]))[0]


def test_jordan_activations_and_gradients_match_equations(prose_path):
    model = charrnn.train(prose_path, cell="jordan", hidden=9, embedding=6, steps=100)._model
    probe, activations = run_probe(model)
    tensors = model.parameters.tensors
    inputs, targets, _ = activations.window

    def predict(h):
        weights = np.exp(h @ tensors["head.weight"].T + tensors["head.bias"])
        return weights / weights.sum(-1, keepdims=True)

    def advance_state(h, symbols):
        for x in tensors["embedding.weight"][symbols]:
            from_input = x @ tensors["rnn.weight_ih_l0"].T + tensors["rnn.bias_ih_l0"]
            h = np.tanh(
                from_input + predict(h) @ tensors["rnn.weight_hh_l0"].T + tensors["rnn.bias_hh_l0"]
            )
        return h

    h = np.array([advance_state(np.zeros(9), inputs[: t + 1]) for t in range(len(TEXT))])
    assert_allclose(activations.signals[0]["h"], h, atol=1e-5)
    expected = [[advance_state(np.zeros(9), [n] * t) for t in range(4)] for n in (3, 5)]
    assert_allclose(probe.record_constant_input(np.array([3, 5]), 3)[:, :, 0], expected, atol=1e-5)
    assert_allclose(activations.top_probabilities, np.sort(predict(h))[:, :-6:-1], atol=1e-5)
    assert_allclose(
        activations.top_probabilities,
        np.take_along_axis(predict(h), activations.top_ids, 1),
        atol=1e-5,
    )
    derivatives = []
    for t in range(3, len(TEXT)):
        perturbed_h = advance_state(add_complex_steps(h[t - 3]), inputs[t - 2 : t + 1])
        derivatives.append(np.log(predict(perturbed_h)[:, targets[t]]).imag * 1e20)
    flow = gradients.compute_gradient_flow(probe, activations, 3)
    assert flow.total_norms[2] == pytest.approx(
        np.median(np.linalg.norm(derivatives, axis=1)), rel=1e-3
    )


def remove_table(model):
    """Return the plain network of the n-gram `model`."""
    architecture = replace(model.metadata.architecture, ngram_order=0)
    metadata = replace(model.metadata, architecture=architecture)
    layout = build_network(metadata).build_layout()
    tensors = {name: model.parameters.tensors[name] for name in layout}
    return Model(metadata, FlatParameters.from_tensors(layout, tensors))


def test_contributions_separate_network_and_table_logits():
    model = get_ngram_model()
    report_data = parse_report_data(model.report(text=TEXT))
    network, table = (report_data["contributions"][name] for name in ("network", "table"))
    assert np.mean(report_data["bits"]) == pytest.approx(model.score(TEXT).bits_per_char, rel=1e-3)
    plain_model = remove_table(model._model)
    assert_allclose(network["bits"], oracle.compute_nats(plain_model, TEXT) / np.log(2), rtol=2e-3)
    # With a zero output layer, the model's logits are the table's.
    parameters = model._model.parameters.with_buffer(model._model.parameters.flat.copy())
    for name in ("head.weight", "head.bias"):
        parameters.tensors[name][:] = 0
    _, table_activations = run_probe(Model(model.metadata, parameters, model._model.statistics))
    assert_allclose(table["bits"], table_activations.bits, rtol=2e-3)
    assert np.ptp(table["bits"]) > 1
    logits = np.add(network["topLogits"], table["topLogits"])
    log_probabilities = np.log(report_data["probabilities"])
    assert_allclose(logits - logits[:, :1], log_probabilities - log_probabilities[:, :1], atol=0.03)

    ids = np.array([orbit["symbolId"] for orbit in report_data["orbits"][:2]])
    plain_orbits = dynamics.compute_orbits(run_probe(plain_model)[0], ids)
    assert [(orbit["radius"], orbit["predictedId"]) for orbit in report_data["orbits"][:2]] == [
        (orbit.radius.value, orbit.predicted_id) for orbit in plain_orbits
    ]


def test_ngram_model_gradient_flows_only_through_network():
    model = get_ngram_model()._model
    plain_model = remove_table(model)
    probe, activations = run_probe(model, TEXT[:6])
    inputs, targets, _ = activations.window
    outputs = activations.outputs[-1:]
    table_logits = probe.network.head.compute_logits(outputs) - probe.compute_network_logits(
        outputs
    )
    assert table_logits.any()
    state = add_complex_steps(activations.previous_states[1].astype(float))
    logits = run_oracle(plain_model, inputs[1:], state)[0][-1] + table_logits
    gradient = (logits[:, targets[-1]] - np.log(np.exp(logits).sum(axis=1))).imag * 1e20
    *_, (d_state, *_) = gradients._backpropagate(probe, activations, np.array([5]), 5)
    assert_allclose(-d_state.ravel(), gradient, rtol=1e-3, atol=1e-6)


def test_orbit_detects_period_two_cycle():
    orbit = compute_orbit("vanilla", 1, -2, 0.1)
    derivatives = 2 * (1 - orbit.trajectory[-2:] ** 2)
    assert (orbit.period, orbit.radius.value) == (
        2,
        pytest.approx(np.sqrt(derivatives.prod()), rel=1e-3),
    )


def make_counting_lstm(feedback):
    """Return an LSTM whose unit 0 counts steps, and whose unit 1 reads only -`feedback` * h."""
    weights = np.zeros((8, 2))
    weights[5, 1] = -feedback
    return "lstm", 2, weights, [20, 20, 20, -20, 20, 0.1, 20, 20]


@pytest.mark.parametrize(
    ("network", "period", "is_decaying", "has_cell_drift"),
    [
        (("vanilla", 1, 0.5, 0.1), 1, False, False),
        (make_counting_lstm(0), 1, False, True),
        (make_counting_lstm(3), 2, False, True),
        (("vanilla", 1, 0.998, 1e-4), 0, True, False),  # slow to reach its fixed point
        (("vanilla", 1, -0.998, 4e-3), 0, True, False),  # a damped oscillation
        (("vanilla", 2, [[1.1, -0.05], [0.05, 1.1]], 0.01), 1, False, False),
        (("vanilla", 2, [[1.05, -0.07], [0.07, 1.05]], 0.001), 0, False, False),  # a long cycle
    ],
)
def test_orbit_classification_matches_trajectory(network, period, is_decaying, has_cell_drift):
    orbit = compute_orbit(*network)
    assert orbit.period == period
    assert (orbit.is_decaying, orbit.has_cell_drift) == (is_decaying, has_cell_drift)
    assert (np.ptp(orbit.trajectory) < 1e-3) == (period == 1)
    assert not has_cell_drift or orbit.step_distances["c"][-1] >= 1


def test_passages_never_overlap():
    text = "".join(chr(0x4E00 + n) if n % 7 else "\n" for n in range(1, 2001))
    for files in ([text], [text.replace("\n", "")], [text[:1000], text[1000:]]):
        passages = exposure.select_passages(files, RecordParser(TextFormat()))
        characters = "".join(passages).replace("\n", "")
        assert 17 < len(passages) <= 20
        assert len(set(characters)) == len(characters)
    assert all(
        f"\n{passage}" in f"\n{text}"
        for passage in exposure.select_passages([text], RecordParser(TextFormat()))
    )
    assert exposure.select_passages(["a\nb\0c\0"], RecordParser(TextFormat("file"))) == [
        "a\nb\0",
        "c\0",
    ]


def test_standard_error_matches_empirical_deviation_of_gap():
    rng = np.random.default_rng(0)

    def draw_entropies(count):  # each passage has its own mean and length
        bits = rng.normal(size=count) + rng.normal(size=(10, count))
        return np.where(np.arange(10)[:, None] < np.arange(count) % 10 + 3, bits, np.nan)

    trials = [(draw_entropies(30), draw_entropies(90)) for _ in range(400)]
    gaps = [
        (exposure.compute_position_means(real) - exposure.compute_position_means(sampled)).mean()
        for real, sampled in trials
    ]
    errors = [exposure.compute_gap_standard_error(real, sampled) for real, sampled in trials]
    assert np.mean(errors) == pytest.approx(np.std(gaps), rel=0.1)
    assert exposure.compute_gap_standard_error(draw_entropies(4), draw_entropies(90)) is None


def test_entropy_is_averaged_over_the_passages_that_reach_a_position(model):
    passages = [TEXT[:8]] * 5 + [TEXT[10:13]]
    vocabulary = model.metadata.vocabulary
    log_probabilities = [
        oracle.compute_sequence_log_probabilities(model, map(vocabulary.symbols.index, passage))[
            :-1
        ]
        for passage in passages
    ]
    bits = [-(np.exp(row) * row).sum(1) / np.log(2) for row in log_probabilities]
    expected = [np.mean([row[t] for row in bits if t < len(row)]) for t in range(8)]
    assert_allclose(
        exposure.compute_position_means(exposure.compute_entropies(run_probe(model)[0], passages)),
        expected,
        atol=1e-4,
    )


def test_unit_correlated_with_quotes_is_selected():
    features = units.extract_text_features('He said "no (never)", and “yes”.\n' * 20)
    assert (
        "".join(str(int(value)) for value in features["quotes"][:33])
        == "000000001111111111100000001111000"
    )
    h = np.random.default_rng(0).standard_normal((len(features["quotes"]), 50))
    h[:, 41] -= 9 * features["quotes"]
    requested, correlated, *remaining = units.select_informative_units({"h": h}, features, [7])
    assert (requested.unit_index, correlated.unit_index, correlated.reason) == (7, 41, "quotes")
    assert len(remaining) >= 30


def test_inspect_applies_length_and_validates_units_and_input(
    run_command, run_failing_command, prose_path, prose_model, words_model, bytes_model
):
    result = run_command("inspect", prose_model, prose_path, "--length", 300, "--units", "0:44,3")
    report_data = read_report_data("report.html")
    assert report_data["isTruncated"]
    for message in (result.err, report_data["truncationNote"]):
        assert "first 300 characters of the input; --length raises" in message
    assert report_data["entropy"]["readLimit"] == 20_000
    assert "".join(report_data["characters"]) == prose_path.read_text()[:300]
    assert [unit["index"] for unit in report_data["layers"][0]["units"][:2]] == [44, 3]
    assert "--units" in run_failing_command(
        "inspect", prose_model, "--units", "0:45", "--force", status=2
    )
    assert "empty" in run_failing_command("inspect", prose_model, write_file("none", ""), "--force")
    for model_path in (words_model, bytes_model):
        assert not run_command("inspect", model_path, "--force", "--length", 200).err
        assert len(read_report_data("report.html")["bits"]) == 200


@pytest.mark.parametrize("content", [TEXT, ""])
def test_inspect_reads_pipe_unless_it_is_empty(run_command, prose_model, content):
    with pipe_to_stdin(content):
        assert not run_command("inspect", prose_model, "--length", len(TEXT)).err
    report_data = read_report_data("report.html")
    assert report_data["isSample"] == (not content)
    assert ("".join(report_data["characters"]) == TEXT) == bool(content)


def test_inspect_warns_and_waits_for_slow_pipe(run_command, prose_model, monkeypatch):
    monkeypatch.setattr(import_module("charrnn.cli.inspect"), "STDIN_WARNING_DELAY_SECONDS", 0)
    with pipe_to_stdin(TEXT, waits_for_warning=True):
        assert "waiting for standard input" in run_command("inspect", prose_model).err
    assert "".join(read_report_data("report.html")["characters"]) == TEXT


def test_fine_tuning_is_recorded_in_model_file(prose_model, tmp_path):
    charrnn.train(text=TEXT * 30, init_from=prose_model, steps=2).save(tmp_path / "tuned")
    report = charrnn.load(tmp_path / "tuned").report(text=TEXT, compare=prose_model)
    assert [model["isFineTuned"] for model in parse_report_data(report)["models"]] == [True, False]


def test_sampled_records_are_truncated_to_length(words_model):
    model = charrnn.load(words_model)
    characters = parse_report_data(model.report(length=300, seed=3))["characters"]
    displayed_text = "".join(character or "\n" for character in characters)
    assert displayed_text == "\n".join(model.samples(150, length=300, seed=3))[:300]


def test_state_resets_at_each_file(run_command, prose_model):
    run_command(
        "inspect",
        prose_model,
        write_file("a", TEXT),
        write_file("empty", ""),
        write_file("b", TEXT),
    )
    report_data = read_report_data("report.html")
    assert report_data["resetSteps"] == [0, 30]
    assert report_data["bits"][:30] == report_data["bits"][30:]
    h = np.frombuffer(
        b64decode(report_data["layers"][0]["signals"]["h"]["values"]), np.int8
    ).reshape(-1, 60)
    assert h[:, 29].any()
    assert (h[:, :30] == h[:, 30:]).all()


def test_loss_ranking_includes_unknown_character_penalty(prose_model):
    model = charrnn.load(prose_model)
    text = "To be é or 春 not 😀 qzx"
    report_data = parse_report_data(model.report(text=text))
    ranked = [report_data["bits"][position] for position in report_data["attribution"]["positions"]]
    assert ranked == sorted(report_data["bits"][1:], reverse=True)
    assert report_data["unknownPenalties"] == {"6": 16, "11": 24, "17": 32}
    assert np.mean(report_data["bits"]) == pytest.approx(model.score(text).bits_per_char, rel=1e-3)


def test_compared_model_matches_its_standalone_report(run_command, prose_model, words_model):
    text = write_file("text", SHAKESPEARE_TEXT[5000:5600])
    standalone_reports = []
    for model_path in (prose_model, words_model):
        run_command("inspect", model_path, text, "--force")
        standalone_reports.append(read_report_data("report.html"))
    copy_path = write_file("other/prose.safetensors", prose_model.read_bytes())
    run_command(
        "inspect", prose_model, text, "--force", "--compare", words_model, "--compare", copy_path
    )
    report_data = read_report_data("report.html")
    assert report_data["flows"] == [standalone_reports[index]["flows"][0] for index in (0, 1, 0)]
    assert report_data["models"][1]["history"] == charrnn.load(words_model).info()["history"]
    assert report_data["models"][2]["name"] == "other/prose.safetensors"
    assert standalone_reports[0]["models"][0]["name"] == "prose.safetensors"

    run_command("inspect", words_model, "--force", "--compare", prose_model)
    assert len(read_report_data("report.html")["flows"][1]["totalNorms"]) == 100  # as running text


def test_inspect_rejects_invalid_comparisons_without_writing(
    run_failing_command, prose_model, bytes_model
):
    other_path = write_file("other", prose_model.read_bytes())
    assert "also an input" in run_failing_command(
        "inspect", prose_model, "--compare", other_path, "-o", other_path, "--force"
    )
    assert other_path.read_bytes() == prose_model.read_bytes()
    assert "generate bytes" in run_failing_command(
        "inspect", prose_model, "--compare", bytes_model, status=2
    )
    for output in ("report.html", write_file("existing", "mine")):
        message = run_failing_command(
            "inspect", prose_model, "--compare", "missing", "-o", output, "--force"
        )
        assert "missing: no such file" in message.lower()
    assert "--column" in run_failing_command("inspect", prose_model, "--column", 1, status=2)
    assert not Path("report.html").exists()
    assert Path("existing").read_text() == "mine"
