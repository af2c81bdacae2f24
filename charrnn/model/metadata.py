"""The header of a model file. Its keys are documented in docs/files.md, so they must not change."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from charrnn.config.schema import Architecture, ColumnConfig, TaskConfig, TextFormat, TrainingConfig
from charrnn.data.normalization import Normalization
from charrnn.data.vocabulary import Vocabulary

if TYPE_CHECKING:
    from charrnn.tasks.spec import TaskSpec


@dataclass(frozen=True)
class LogEntry:
    """One entry of a run's history. Training statistics are means since the previous entry."""

    step: int
    chars: int
    train_loss: float
    learning_rate: float
    grad_norm: float
    val_loss: float | None


@dataclass(frozen=True)
class Labels:
    """A model's output classes (labels, tags, edits or target tokens) or conditioning labels."""

    names: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()  # each name's frequency in the training set
    characters: tuple[str, ...] = ()  # for each edit, the characters it applied to in training
    always_changed: str = ""  # characters that every training example edits
    never_doubled: str = ""  # characters that edits insert, but never twice in a row

    def __post_init__(self) -> None:
        sizes = {len(set(self.names)), len(self.counts), len(self.characters or self.names)}
        if sizes != {len(self.names)}:
            raise ValueError(
                f"labels has {len(self.names)} names ({len(set(self.names))} distinct), "
                f"{len(self.counts)} counts and {len(self.characters)} character sets"
            )
        # Encoding raises a UnicodeEncodeError, which is a ValueError, for a lone surrogate.
        "".join((*self.names, *self.characters, self.always_changed)).encode()

    def build_id_map(self) -> dict[str, int]:
        """Return each label's id by name."""
        return {name: label_id for label_id, name in enumerate(self.names)}


@dataclass(frozen=True)
class Quantiles:
    """Order statistics of the scores, in bits, of the validation set's `line_count` lines.

    At most `ranks[i]` lines score above `mean[i]`, and likewise for `total` and `peak`.
    """

    line_count: int = field(metadata={"key": "lines"})
    ranks: tuple[int, ...]  # ascending from 0
    mean: tuple[float, ...]
    total: tuple[float, ...]
    peak: tuple[float, ...]

    def __post_init__(self) -> None:
        sizes = {len(column) for column in (self.ranks, self.mean, self.total, self.peak)}
        if len(sizes) > 1:
            raise ValueError(f"the columns of quantiles differ in length: {sorted(sizes)}")
        if self.ranks[:1] != (0,) or list(self.ranks) != sorted(self.ranks):
            raise ValueError(f"quantiles.ranks must ascend from 0, got {self.ranks!r:.60}")


@dataclass(frozen=True)
class TargetScale:
    """A regressor predicts `mean + std * output`."""

    mean: float
    std: float

    def __post_init__(self) -> None:
        if not self.std > 0:
            raise ValueError(f"target_scale.std must be positive, got {self.std}")


@dataclass(frozen=True)
class ModelMetadata:
    """The content of a model file, apart from its tensors."""

    architecture: Architecture
    text_format: TextFormat = field(metadata={"key": "text"})
    vocabulary: Vocabulary
    training_config: TrainingConfig = field(metadata={"key": "learning"})
    longest_record: int
    run_id: str = field(metadata={"key": "run"})  # pairs a model with its resume file
    task_config: TaskConfig = field(default_factory=TaskConfig, metadata={"key": "problem"})
    columns: ColumnConfig = field(default_factory=ColumnConfig)
    labels: Labels = Labels()
    bigrams: tuple[int, ...] = ()  # each is first_code_point * 2**21 + second_code_point
    word_features: tuple[int, ...] = ()  # a word tagger's keys; see tasks/words/features.py
    step: int = 0  # the training step of the stored weights
    val_loss: float | None = None
    history: tuple[LogEntry, ...] = ()
    quantiles: Quantiles | None = None
    normalization: Normalization = field(default_factory=Normalization)
    has_version_2_ngrams: bool = False
    is_fine_tuned: bool = False  # if so, `step` and `history` exclude the base model's training
    label_type: str = "str"  # the labels' type in the training table, and in Python's results
    target_scale: TargetScale | None = None

    def __post_init__(self) -> None:
        if self.label_type not in ("str", "int", "float", "bool"):
            raise ValueError(f"label_type must be str, int, float or bool, got {self.label_type!r}")
        if not self.vocabulary.matches_format(self.text_format):
            raise ValueError("its vocabulary does not suit its text format")
        self.spec.validate_metadata(self)

    @property
    def spec(self) -> "TaskSpec":
        return self.task_config.spec
