"""Migrations that upgrade a model or resume file, one format version at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

Fields = dict[str, Any]
Tensors = dict[str, Any]

# The resume file's keys in version 2, and their names in version 3.
_TRAINER_STATE_KEYS = {
    "steps": "total_steps",
    "budget": "budget_seconds",
    "most_steps": "max_steps",
    "new_symbols": "added_symbol_count",
    "keeps_kind": "keeps_record_type",
    "may_end_early": "allows_early_stopping",
    "cut_at": "early_stop_step",
    "cut_share": "early_stop_rate_fraction",
    "updates": "update_count",
    "chars": "character_count",
    "seconds": "training_seconds",
    "spent": "elapsed_seconds",
    "rate": "learning_rate",
    "warm_from": "warmup_start_step",
    "averages_from": "optimizer_reset_step",
    "report_every": "log_interval",
    "validate_every": "validation_interval",
    "validated": "validation_size",
    "checkable": "max_check_characters",
    "reported_step": "last_log_step",
    "norm_sum": "gradient_norm_sum",
    "ignorant_loss": "baseline_loss",
    "good_step": "rollback_step",
    "good_chars": "rollback_character_count",
    "returns": "rollback_count",
}
_ORIGIN_KEYS = {
    "folder": "model_directory",
    "reading": "input_config",
    "replaces": "replaced_run_id",
}


def _migrate_version_1(file_type: str, fields: Fields, tensors: Tensors) -> None:
    """Add the keys of version 2: tasks, tables, labels and further training options."""
    metadata = fields if file_type == "model" else fields["description"]
    text_format = metadata["text"]
    text_format["ignore"] = None
    has_records = text_format["records"] != "none" or text_format["separator"] is not None
    # Version 1 validated on random records or, for text without records, on its end.
    metadata["learning"] |= {"val_from": "spread" if has_records else "end", "rehearsal": 0.0}
    metadata["learning"] |= dict.fromkeys(("label_smoothing", "scheduled_sampling"), 0.0)
    metadata["learning"]["gradient"] = "bptt"
    task_config = {"task": "generate", "direction": "both", "attention": "dot"}
    metadata |= {
        "problem": task_config | dict.fromkeys(("restore", "target_separator")),
        "columns": dict.fromkeys(("column", "target_column", "label_column")),
        "labels": {"names": [], "counts": [], "characters": []},
        "bigrams": [],
        "quantiles": None,
    }
    if file_type == "resume":
        fields["origin"] |= {"files": []}
        fields["progress"] |= {
            "most_steps": None,
            "validation_stride": 1.0,
            "checkable": 0,
            "trials": [],
            "new_symbols": 0,
            "keeps_kind": False,
        }


def _migrate_version_2(file_type: str, fields: Fields, tensors: Tensors) -> None:
    """Add and rename keys for version 3, and convert a classifier's n-gram model."""
    metadata = fields if file_type == "model" else fields["description"]
    task = metadata["problem"]["task"]
    columns = metadata["columns"]
    columns["column"] = [columns["column"]] if columns["column"] is not None else []
    metadata["label_type"] = "str"
    metadata["problem"]["tag_unit"] = "char" if task == "tag" else None
    metadata["word_features"] = []
    metadata["architecture"]["ngram_order"] = 0
    metadata["learning"]["ngram_dropout"] = 0.0
    # A version 2 model file shows that it was fine-tuned only if the run used rehearsal.
    metadata["is_fine_tuned"] = "base" in tensors or bool(metadata["learning"]["rehearsal"])
    metadata["problem"]["class_weight"] = "none"
    metadata["target_scale"] = None
    metadata["normalization"] = {"folds_case": False, "decomposes": False}
    metadata["labels"] |= {"always_changed": "", "never_doubled": " " if task == "tag" else ""}
    # Resuming fits new n-grams, unless they include a base model's, whose rows are unavailable.
    keeps_ngrams = file_type == "model" or "base" in tensors
    metadata["has_version_2_ngrams"] = task == "classify" and keeps_ngrams
    if task == "classify":
        _convert_naive_bayes(tensors, metadata["labels"]["counts"])
    if file_type == "resume":
        fields["progress"] |= {"cross_validation": None}
        fields["origin"]["infers_layout"] = False
        fields["origin"]["reading"]["input_format"] = None
        _rename_keys(fields["progress"], _TRAINER_STATE_KEYS)
        _rename_keys(fields["origin"], _ORIGIN_KEYS)
        _rename_keys(fields, {"description": "metadata", "progress": "trainer_state"})
        _rename_keys(tensors, {"averages": "optimizer_state", "good": "rollback"})


def _rename_keys(mapping: dict[str, Any], new_keys: dict[str, str]) -> None:
    for old_key, new_key in new_keys.items():
        mapping[new_key] = mapping.pop(old_key)


def _convert_naive_bayes(tensors: Tensors, label_counts: list[int]) -> None:
    """Replace version 2's n-gram counts and coefficients by a linear model with the same logits."""
    counts = tensors.pop("ngrams.counts")
    coefficients = tensors["ngrams.weights"]
    keys, labels, text_counts = np.ascontiguousarray(counts.T)
    priors = (np.array(label_counts, float) + 0.5) / (sum(label_counts) + 1)
    with np.errstate(all="ignore"):  # the caller rejects values that are not finite
        # One coefficient for each of three pseudo-counts and six orders, and one for the priors.
        weights = sum(
            np.log1p(text_counts / priors[labels] / pseudo_count) * row.take(keys & 7, mode="clip")
            for pseudo_count, row in zip((0.3, 3, 30), coefficients[:-1].reshape(3, 6), strict=True)
        )
        tensors["ngrams.weights"] = np.asarray(weights, np.float32)
        tensors["ngrams.bias"] = (coefficients[-1] * np.log(priors)).astype(np.float32)
    distinct_keys, starts = np.unique(keys, return_index=True)
    tensors |= {
        "ngrams.keys": distinct_keys,
        "ngrams.scales": np.ones(len(starts), np.float32),
        "ngrams.offsets": np.append(starts, len(keys)).astype(np.uint32),
        "ngrams.labels": labels,
        "inputs.counts": counts,
    }


_MIGRATIONS: list[Callable[[str, Fields, Tensors], None]] = [_migrate_version_1, _migrate_version_2]
FORMAT_VERSION = len(_MIGRATIONS) + 1


def migrate_file(version: Any, file_type: str, fields: Fields, tensors: Tensors) -> None:
    """Upgrade the header's `fields` and the `tensors` from `version` to `FORMAT_VERSION`, in place.

    `file_type` is "model" or "resume". Raise `ValueError` if `fields` do not match `version`.
    """
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(f"format_version must be from 1 to {FORMAT_VERSION}, got {version!r:.60}")
    try:
        for migration in _MIGRATIONS[version - 1 :]:
            migration(file_type, fields, tensors)
    except (LookupError, TypeError):
        raise ValueError(f"its header does not match format version {version}") from None
