"""The `charrnn sample` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from charrnn.cli import console
from charrnn.cli.options import PathType, define_command
from charrnn.cli.writers import write_json_lines
from charrnn.config import schema
from charrnn.config.options import Overrides
from charrnn.errors import SettingError

if TYPE_CHECKING:
    from charrnn.decoding.sampler import Sampler
    from charrnn.model.model import Model


@define_command("sample", schema.SAMPLE_SECTIONS)
@click.argument("model_path", metavar="MODEL", type=PathType())
def sample(model_path: str, overrides: Overrides) -> None:
    """Generate text with a language model.

    \b
    Examples:
      charrnn sample book.safetensors --prime 'It was' --temperature 0.7
      charrnn sample towns.safetensors -n 50 --unique --exclude towns.txt
      charrnn sample towns.safetensors -n 10 --match 'K.{2,6}ton'
      head -c 500 draft.md | charrnn sample me.safetensors --prime-file - --no-echo
    """
    runtime_config = schema.RuntimeConfig.from_overrides(overrides)
    output_config = schema.SampleOutputConfig.from_overrides(overrides)
    console.configure_logging(is_verbose=console.is_stderr_terminal() and not runtime_config.quiet)

    from charrnn.api.operations import open_sampler
    from charrnn.model.model import Model

    model = Model.load(model_path)
    metadata = model.metadata
    if metadata.spec.is_supervised:
        raise SettingError(
            f"{model_path} was trained to {metadata.task_config.task}, and sample needs a language "
            "model; use predict or eval"
        )
    with open_sampler(model, overrides) as sampler:
        if output_config.format == "text":
            _write_text_samples(sampler, output_config.null, metadata.text_format.bytes)
        elif sampler.is_endless:
            raise SettingError("--length -1 never ends, so --format jsonl needs --stop")
        else:
            _write_json_samples(model, sampler, overrides, output_config.null)
    if sampler.truncated_count and sampler.records.has_records:
        console.print_to_stderr(
            f"charrnn: warning: --length truncated {sampler.truncated_count:,} of the records"
        )


def _write_text_samples(sampler: Sampler, is_null_terminated: bool, is_bytes: bool) -> None:
    """Stream `sampler`'s text, with a terminator after each sample and a separator between two."""
    stdout = console.StdoutWriter(is_bytes)
    separator = ""
    if is_null_terminated:
        terminator = "\0"
    elif sampler.records.has_records:
        terminator = sampler.records.terminator
    elif is_bytes and not console.is_terminal(console.STDOUT_DESCRIPTOR):
        # In a pipe, a byte model writes exactly --length bytes, so no newline follows the last.
        terminator = ""
        separator = "\n\n"
    else:
        terminator = separator = "\n"
    prefix = ""
    for chunks in sampler.iter_chunks():
        parts = []
        for text, is_last, _ in chunks:
            parts.append(prefix + text + terminator if is_last else prefix + text)
            prefix = separator if is_last else ""
        stdout.write("".join(parts))


def _write_json_samples(
    model: Model, sampler: Sampler, overrides: Overrides, is_null_terminated: bool
) -> None:
    """Write each of `sampler`'s samples as a JSON object, with its score under `model`."""
    terminator = "\0" if is_null_terminated else "\n"
    metadata = model.metadata
    label_names = metadata.labels.names
    for samples in sampler.iter_samples():
        texts = [text for text, _, _ in samples]
        labels: list[Any] = [label_names[label_id] for label_id in sampler.labels]
        if not labels:
            labels = [overrides.get("label")] * len(samples)
        bits_per_char = _score_samples(model, texts, labels, overrides)
        rows = (
            {
                "text": console.decode_model_text(text, metadata.text_format.bytes),
                "bits_per_char": round(bits_per_char[index], 4),
                "finished": is_finished,
                **({"label": labels[index]} if label_names else {}),
            }
            for index, (text, _, is_finished) in enumerate(samples)
        )
        write_json_lines(rows, terminator)


def _score_samples(
    model: Model, texts: list[str], labels: list[Any], overrides: Overrides
) -> dict[int, float]:
    """Return the bits per character of `texts` by index, each conditioned on its label."""
    from charrnn.api.operations import open_evaluation

    bits_per_char: dict[int, float] = {}
    for label in set(labels):
        indices = [index for index, text_label in enumerate(labels) if text_label == label]
        with open_evaluation(model, {**overrides, "label": label}) as evaluation:
            scores = evaluation.compute_bits_per_char(texts[index] for index in indices)
            bits_per_char.update(zip(indices, scores, strict=True))
    return bits_per_char
