"""Builds the report's data for a language model."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from charrnn.arrays import Floats
from charrnn.backends.base import Backend
from charrnn.config.options import Overrides
from charrnn.config.schema import ColumnConfig, InputConfig, ReportConfig, SamplingConfig
from charrnn.data.reader import TextReader
from charrnn.data.records import RecordParser
from charrnn.data.sources import Source
from charrnn.data.vocabulary import to_code_points
from charrnn.decoding.sampler import Sampler
from charrnn.errors import SettingError, format_option
from charrnn.model.model import Model
from charrnn.report import contributions, dynamics, exposure, gradients, units
from charrnn.report.inputs import EmptyInputError, announce_truncation, format_count
from charrnn.report.json_values import Json, encode_quantized, round_to_list
from charrnn.report.probe import Activations, Probe

READ_AHEAD_LENGTH = 20_000  # characters, to give the exposure-bias estimate enough passages
MAX_ORBITS = 8  # one for each of the most frequent characters
SECTIONS = (
    "chain",
    "surprise",
    "contributions",
    "units",
    "flow",
    "attribution",
    "dynamics",
    "exposure",
    "training",
)


def build_report(
    model: Model,
    compared_models: Sequence[Model],
    sources: Sequence[Source],
    overrides: Overrides,
    backend: Backend,
) -> Json:
    """Return the report's data for the text in `sources`, or for a sample if there are none."""
    if ColumnConfig.from_overrides(overrides) != ColumnConfig():
        raise SettingError(
            f"{format_option('column')} is for models that classify, tag or translate"
        )
    report_config = ReportConfig.from_overrides(overrides)
    input_config = InputConfig.from_overrides(overrides)
    analyses = _run_analyses(model, compared_models, sources, report_config, input_config, backend)
    sections = [name for name in SECTIONS if name != "contributions" or analyses["contributions"]]
    return {"sections": sections, **analyses}


def _run_analyses(
    model: Model,
    compared_models: Sequence[Model],
    sources: Sequence[Source],
    report_config: ReportConfig,
    input_config: InputConfig,
    backend: Backend,
) -> Json:
    metadata = model.metadata
    vocabulary = metadata.vocabulary
    records = RecordParser(metadata.text_format)
    length = report_config.length
    seed = report_config.seed
    requested_units = units.parse_requested_units(report_config.units, metadata.architecture)
    if sources:
        texts = _read_texts(model, sources, input_config, max(READ_AHEAD_LENGTH, length) + 1)
    else:
        texts = [_sample_text(model, length, seed, backend)]
    displayed_texts = _truncate_texts(texts, length)
    text = "".join(displayed_texts)
    probe = Probe(model, backend)
    passage_texts = _truncate_texts(texts, READ_AHEAD_LENGTH) if sources else []
    passages = exposure.select_passages(passage_texts, records)
    samples = _draw_samples(
        model, exposure.MAX_PASSAGE_LENGTH, exposure.MAX_PASSAGES, seed, backend
    )
    activations = probe.record_activations(displayed_texts)
    _, targets, resets = activations.window
    penalty_bits = vocabulary.compute_unknown_penalty(to_code_points(text), targets) / math.log(2)
    losses = activations.bits + penalty_bits
    ids_by_frequency = np.argsort(-np.bincount(targets, minlength=len(vocabulary)), kind="stable")
    frequent_ids = [symbol_id for symbol_id in ids_by_frequency if vocabulary.symbols[symbol_id]]
    orbits, attribution, entropy, flows = _run_in_parallel(
        probe,
        lambda clone: dynamics.compute_orbits(clone, np.array(frequent_ids[:MAX_ORBITS])),
        lambda clone: gradients.compute_attribution(clone, activations, losses),
        lambda clone: _compare_entropies(clone, passages, samples),
        lambda clone: _compute_flows(clone, activations, displayed_texts, compared_models, backend),
    )
    # Step t reads character t - 1. For the text features, a reset counts as a newline.
    step_inputs = zip("\n" + text.replace(records.end_mark, "\n"), resets, strict=False)
    features = units.extract_text_features(
        "".join("\n" if is_reset else character for character, is_reset in step_inputs)
    )
    read_length = sum(map(len, texts)) if sources else 0
    unit = "byte" if metadata.text_format.bytes else "character"
    return {
        "symbols": vocabulary.symbols,
        "endId": vocabulary.end_id,
        "isSample": not sources,
        **announce_truncation(read_length > length, format_count(length, unit), length),
        "characters": [
            None if character == records.end_mark and records.has_records else character
            for character in text
        ],
        "resetSteps": np.flatnonzero(resets).tolist(),
        "bits": round_to_list(losses),
        "unknownPenalties": {int(t): round(penalty_bits[t]) for t in np.flatnonzero(penalty_bits)},
        "topIds": activations.top_ids.tolist(),
        "probabilities": round_to_list(activations.top_probabilities),
        "layers": [
            _summarize_layer(signals, features, requested_units[layer_index])
            for layer_index, signals in enumerate(activations.signals)
        ],
        "contributions": _summarize_contributions(probe, activations, penalty_bits),
        "flows": flows,
        "attribution": {
            "positions": attribution.positions.tolist(),
            "bits": [round_to_list(row[~np.isnan(row)]) for row in attribution.bits],
        },
        "orbits": list(map(_serialize_orbit, orbits)),
        "entropy": entropy
        | {"readLimit": READ_AHEAD_LENGTH if read_length > READ_AHEAD_LENGTH else None},
    }


def _run_in_parallel(probe: Probe, *analyses: Callable[[Probe], Any]) -> list[Any]:
    """Return the results of `analyses`, each called with a separate clone of `probe`."""
    results: list[Any] = [None] * len(analyses)

    def run_analysis(index: int) -> None:
        results[index] = analyses[index](probe.clone_for_worker())

    probe.network.backend.run_tasks(partial(run_analysis, index) for index in range(len(analyses)))
    return results


def _read_texts(
    model: Model, sources: Sequence[Source], input_config: InputConfig, max_length: int
) -> list[str]:
    """Return the text of each of `sources`, up to `max_length` characters in total."""
    reader = TextReader(model.metadata.text_format, input_config)
    records = RecordParser(model.metadata.text_format)
    remaining_length = max_length
    texts = []
    for source in sources:
        texts.append("")
        for chunk in records.parse_chunks(reader.read_chunks(source)):
            texts[-1] += chunk[:remaining_length]
            remaining_length -= len(chunk)
            if remaining_length <= 0:
                return texts
    if not any(texts):
        raise EmptyInputError
    return texts


def _truncate_texts(texts: list[str], max_length: int) -> list[str]:
    """Return the first `max_length` characters of `texts`, keeping the boundaries between them."""
    offsets = np.cumsum([0, *map(len, texts)]).tolist()
    return [
        text[: max_length - offset]
        for text, offset in zip(texts, offsets, strict=False)
        if offset < max_length
    ]


def _draw_samples(model: Model, length: int, count: int, seed: int, backend: Backend) -> list[str]:
    """Return `count` samples of up to `length` characters. Finished records keep their end mark."""
    sampler = Sampler(model, SamplingConfig(length, count, seed=seed), InputConfig(), backend)
    end_mark = sampler.records.end_mark if sampler.records.has_records else ""
    return [
        text + end_mark if is_finished else text
        for batch in sampler.iter_samples()
        for text, _, is_finished in batch
    ]


def _sample_text(model: Model, length: int, seed: int, backend: Backend) -> str:
    """Return at least `length` sampled characters: one sample, or concatenated records."""
    text = ""
    count = 1
    while len(text) < length:  # sample n does not depend on `count`
        text = "".join(_draw_samples(model, length, count, seed, backend))
        count = math.ceil(1.2 * count * length / len(text))
    return text


def _summarize_layer(
    signals: dict[str, Floats], features: dict[str, Floats], requested_indices: list[int]
) -> Json:
    """Return a layer's selected units, with their values and saturation for each of `signals`."""
    selected_units = units.select_informative_units(signals, features, requested_indices)
    indices = [unit.unit_index for unit in selected_units]
    summaries = {}
    for name, values in signals.items():
        is_sigmoid = name.endswith("gate")
        low, high = units.compute_saturation(values, is_sigmoid)
        summaries[name] = {
            "isSigmoid": is_sigmoid,
            "values": encode_quantized(values[:, indices].T),
            # One fraction for each selected unit, then the layer's mean.
            "low": round_to_list(np.append(low[indices], low.mean())),
            "high": round_to_list(np.append(high[indices], high.mean())),
        }
    return {
        "units": [
            {"index": index, "reason": reason, "signal": signal, "correlation": correlation}
            for index, reason, signal, correlation in selected_units
        ],
        "signals": summaries,
    }


def _summarize_contributions(
    probe: Probe, activations: Activations, penalty_bits: Floats
) -> Json | None:
    """Return the network's and the n-gram table's logits and losses, or None without a table."""
    if not probe.architecture.ngram_order:
        return None
    return {
        name: {
            "topLogits": top_logits.astype(float).round(2).tolist(),
            "bits": round_to_list(bits + penalty_bits),
        }
        for name, (top_logits, bits) in contributions.compute_contributions(
            probe, activations
        ).items()
    }


def _compute_flows(
    probe: Probe,
    activations: Activations,
    texts: list[str],
    compared_models: Sequence[Model],
    backend: Backend,
) -> list[Json]:
    """Return the gradient flow of every model, on the same `texts` and to the same depth."""
    models = (probe.model, *compared_models)
    max_seq_length = max(model.metadata.training_config.seq_length for model in models)
    depth = int(np.clip(2 * max_seq_length, 100, 250))
    text_format = probe.model.metadata.text_format
    records = RecordParser(text_format)
    flows = [gradients.compute_gradient_flow(probe, activations, depth)]
    for model in compared_models:
        model_texts = texts
        if (
            model.metadata.text_format != text_format
        ):  # parse again, with this model's record format
            if records.has_records:
                model_texts = [text.replace(records.end_mark, records.terminator) for text in texts]
            parser = RecordParser(model.metadata.text_format)
            model_texts = [
                "".join(parser.parse_chunks([text])) or parser.end_mark for text in model_texts
            ]
        model_probe = Probe(model, backend)
        model_activations = model_probe.record_activations(model_texts)
        flows.append(gradients.compute_gradient_flow(model_probe, model_activations, depth))
    return [
        {
            "predictionCount": flow.prediction_count,
            "layers": round_to_list(flow.layer_norms.T),
            "totalNorms": round_to_list(flow.total_norms),
        }
        for flow in flows
    ]


def _serialize_orbit(orbit: dynamics.Orbit) -> Json:
    return {
        "symbolId": orbit.symbol_id,
        "period": orbit.period,
        "isDecaying": orbit.is_decaying,
        "hasCellDrift": orbit.has_cell_drift,
        "radius": orbit.radius.value,
        "radiusDecimals": orbit.radius.count_reliable_decimals(),
        "stepDistances": {
            name: round_to_list(distances) for name, distances in orbit.step_distances.items()
        },
        "trajectory": round_to_list(orbit.trajectory, 6),
        "predictedId": orbit.predicted_id,
    }


def _compare_entropies(probe: Probe, passages: list[str], samples: list[str]) -> Json:
    """Return the mean entropy by position on the real `passages` and on the model's `samples`."""
    real = exposure.compute_entropies(probe, passages)
    sampled = exposure.compute_entropies(probe, samples)
    common_length = min(len(real), len(sampled))
    return {
        "real": round_to_list(exposure.compute_position_means(real)),
        "sampled": round_to_list(exposure.compute_position_means(sampled)),
        "passageCount": len(passages),
        "sampleCount": len(samples),
        "standardError": exposure.compute_gap_standard_error(
            real[:common_length], sampled[:common_length]
        ),
    }
