"""All settings, grouped into sections, and the sections that each command accepts."""

from collections import ChainMap
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from charrnn.cells import CELLS
from charrnn.config.options import Section, define_setting, make_conflict_error
from charrnn.errors import SettingError, format_option
from charrnn.tasks.registry import DEFAULT_TASK, SPEC_MODULES, get_spec

if TYPE_CHECKING:
    from charrnn.tasks.spec import TaskSpec

DEFAULT_MODEL_PATH = "model.safetensors"
_LESSONS_HEADING = "Lessons (see also --cell jordan)"
# Jordan's network is the vanilla cell with the previous output as its recurrent input.
_CELL_TYPES = ChainMap({"jordan": CELLS["vanilla"]}, CELLS)


@dataclass(frozen=True)
class Architecture(Section):
    """The network's cell type and sizes."""

    title = "Model"
    cell: str = define_setting("lstm", "The recurrent cell type.", choices=_CELL_TYPES.keys())
    layers: int = define_setting(2, "Recurrent layers.", minimum=1, maximum=256, is_planned=True)
    hidden: int = define_setting(128, "Hidden units in each layer.", minimum=1, is_planned=True)
    embedding: int = define_setting(
        64, "The character embedding's size.", minimum=1, is_planned=True
    )
    ngram_order: int = define_setting(
        0,
        "The longest context of an n-gram table that adds to a language model's logits; 0 is none.",
        minimum=0,
        maximum=8,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ngram_order and self.cell == "jordan":
            raise make_conflict_error("ngram_order", "cell")
        # The context is stored in a vector of the recurrent state.
        if self.ngram_order == 1 or self.ngram_order > self.hidden:
            raise SettingError(
                f"{format_option('ngram_order')} must be 0, or from 2 to the number of hidden "
                f"units ({self.hidden}), not {self.ngram_order}"
            )


RESTORABLE_FEATURES = ("accents", "case", "spaces", "punctuation")


@dataclass(frozen=True)
class TaskConfig(Section):
    """The task, and the options that define its targets and encoder."""

    title = "Task"
    task: str = define_setting(
        DEFAULT_TASK,
        "Generate text, tag characters or words, or map a line to labels, a number or other text.",
        choices=SPEC_MODULES.keys(),
    )
    restore: str | None = define_setting(
        None,
        f"Learn from clean text to restore any of {','.join(RESTORABLE_FEATURES)}.",
        metavar="FEATURES",
    )
    target_separator: str | None = define_setting(
        None, "Split targets into labels, tags or tokens at this delimiter.", metavar="STR"
    )
    class_weight: str = define_setting(
        "none",
        "balanced weights each label by the inverse of its frequency.",
        choices=("none", "balanced"),
    )
    tag_unit: str | None = define_setting(
        None,
        "Tag each character, each word, or spans of unsplit text. Default: as the targets suggest.",
        choices=("char", "word", "span"),
    )
    direction: str = define_setting(
        "both", "The encoder's directions.", choices=("both", "forward")
    )
    attention: str = define_setting(
        "dot", "none translates from the encoder's final state alone.", choices=("dot", "none")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if invalid_features := self.restored_features - set(RESTORABLE_FEATURES):
            raise SettingError(
                f"{format_option('restore')} takes {','.join(RESTORABLE_FEATURES)}, "
                f"not {min(invalid_features)!r}"
            )
        if self.restore and self.target_separator:
            raise make_conflict_error("restore", "target_separator")
        if self.restore and self.tag_unit not in (None, "char"):
            raise make_conflict_error("restore", "tag_unit")

    @property
    def spec(self) -> "TaskSpec":
        return get_spec(self.task).select_variant(self)

    @property
    def restored_features(self) -> frozenset[str]:
        return frozenset(map(str.strip, self.restore.lower().split(",")) if self.restore else ())


@dataclass(frozen=True)
class InputColumnConfig(Section):
    """The table columns that hold the input text."""

    title = "Tables"
    column: tuple[str, ...] = define_setting(
        (), "Read a table, and this column's text: a name, or a number from 1.", metavar="COLUMN"
    )


@dataclass(frozen=True)
class ColumnConfig(InputColumnConfig):
    """The table columns that hold the input text, the target and the conditioning label."""

    target_column: str | None = define_setting(
        None, "The target column. Default: column 2.", metavar="COLUMN"
    )
    label_column: str | None = define_setting(
        None, "Condition generation on this column's labels.", metavar="COLUMN"
    )


@dataclass(frozen=True)
class LabelStorageConfig(Section):
    """Which labels of a training table the model file may store."""

    title = "Tables"
    keep_unique_labels: bool = define_setting(
        False, "Learn and store labels that only one row has."
    )


@dataclass(frozen=True)
class TextFormat(Section):
    """How text is split into records and symbols. A model stores this for later inputs."""

    title = "Text"
    records: str = define_setting(
        "none",
        "Train on independent sequences, each from a zero state, not on one stream.",
        choices=("none", "line", "paragraph", "file"),
        excludes=("separator",),
    )
    separator: str | None = define_setting(
        None, "Split records at this delimiter.", metavar="STR", excludes=("records",)
    )
    bytes: bool = define_setting(False, "Train on raw bytes, without decoding or normalization.")
    ignore: str | None = define_setting(
        None, "Remove each line's matches before training and scoring.", metavar="REGEX"
    )

    @property
    def has_records(self) -> bool:
        return self.records != "none" or self.separator is not None

    def is_compatible_with(self, other: "TextFormat") -> bool:
        """Return whether `other` is the same format, apart from `ignore`."""
        return replace(self, ignore=other.ignore) == other


INPUT_FORMATS = (
    *("lines", "csv", "tsv", "tsv-quoted", "tsv-unquoted", "json", "jsonl", "parquet", "xlsx"),
    *("fasttext", "cmudict", "conll", "conllu"),
)


@dataclass(frozen=True)
class InputConfig(Section):
    """How input files are selected, decoded and parsed."""

    title = "Input"
    encoding: str = define_setting(
        "utf-8", "The encoding of files and standard input.", metavar="NAME"
    )
    input_format: str | None = define_setting(
        None,
        "The inputs' format, where no suffix names it. lines turns tables off.",
        choices=INPUT_FORMATS,
    )
    include: tuple[str, ...] = define_setting(
        (), "In directories, read only matching files.", metavar="GLOB"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError):
            raise SettingError(
                f"{format_option('encoding', self.encoding)} is unknown; "
                "common ones are cp1252, utf-16 and gb18030"
            ) from None


@dataclass(frozen=True)
class TrainingConfig(Section):
    """The training hyperparameters, and the choice of the validation set."""

    title = "Training"
    batch_size: int = define_setting(32, "Sequences in each batch.", minimum=1, is_planned=True)
    seq_length: int = define_setting(
        64, "The sequence length, at which gradients are truncated.", minimum=1, is_planned=True
    )
    optimizer: str = define_setting(
        "muon", "The update rule.", choices=("muon", "adamw", "rmsprop", "sgd")
    )
    learning_rate: float = define_setting(0.01, "The peak learning rate.", above=0, is_planned=True)
    weight_decay: float = define_setting(
        0.05, "Decoupled decay of matrices.", minimum=0, is_planned=True
    )
    grad_clip: float = define_setting(1.0, "The maximum gradient norm; 0 is no limit.", minimum=0)
    dropout: float = define_setting(
        0.0, "Dropout after each layer.", minimum=0, below=1, is_planned=True
    )
    weight_drop: float = define_setting(
        0.0, "Dropout on the recurrent matrices.", minimum=0, below=1, is_planned=True
    )
    ngram_dropout: float = define_setting(
        0.0, "Dropout on the n-gram table's contexts.", minimum=0, below=1, is_planned=True
    )
    precision: str = define_setting(
        "auto",
        "auto uses low-precision matrix multiplication where that is faster.",
        choices=("auto", "float32"),
    )
    val_frac: float | None = define_setting(
        None,
        "The validation set's fraction. Default: 0.05, or less of a large text.",
        minimum=0,
        below=1,
    )
    val_from: str = define_setting(
        "spread",
        "Take the validation set from throughout the input, or from each file's end (for logs).",
        choices=("spread", "end"),
    )
    rehearsal: float = define_setting(
        0.0,
        "In fine-tuning, the fraction of each batch sampled from the base model.",
        minimum=0,
        below=1,
        is_planned=True,
    )
    label_smoothing: float = define_setting(
        0.0,
        "The fraction of each target that is spread over all classes.",
        minimum=0,
        below=1,
        is_planned=True,
    )
    gradient: str = define_setting(
        "bptt",
        "Backpropagation through time, or real-time recurrent learning for small models.",
        choices=("bptt", "rtrl"),
        heading=_LESSONS_HEADING,
    )
    scheduled_sampling: float = define_setting(
        0.0,
        "The fraction of inputs sampled from the model, by the end of training.",
        minimum=0,
        maximum=1,
        metavar="P",
        heading=_LESSONS_HEADING,
    )
    min_count: int = define_setting(1, "Treat characters seen fewer times as unknown.", minimum=1)
    seed: int = define_setting(0, "Seeds the initial weights and all other randomness.", minimum=0)


@dataclass(frozen=True)
class DurationConfig(Section):
    """How long to train: by epochs, steps or wall-clock time."""

    title = "Duration"
    epochs: float | None = define_setting(
        None,
        "Passes over the text; may be fractional.",
        above=0,
        maximum=10**9,
        excludes=("steps", "time"),
    )
    steps: int | None = define_setting(
        None, "Optimizer steps.", minimum=1, is_planned=True, excludes=("epochs", "time")
    )
    time: float | None = define_setting(
        None,
        "Train the best model within this time budget, such as 90s, 20m or 2h.",
        above=0,
        maximum=10**9,
        metavar="DURATION",
        excludes=("epochs", "steps"),
    )


@dataclass(frozen=True)
class TrainingFileConfig(Section):
    """The files that a training run reads and writes, apart from its training text."""

    title = "Files"
    output: str | None = define_setting(
        None, f"The model to write. Default: {DEFAULT_MODEL_PATH}.", short="-o", metavar="MODEL"
    )
    force: bool = define_setting(False, "Replace an existing model or log.")
    log: str | None = define_setting(None, "Write progress as JSON lines.", metavar="FILE")
    val: str | None = define_setting(
        None, "Use this text as the only validation set.", metavar="FILE"
    )
    resume: str | None = define_setting(
        None, "Resume the run that wrote this model.", metavar="MODEL"
    )
    init_from: str | None = define_setting(
        None, "Fine-tune this model on the text.", metavar="MODEL"
    )


@dataclass(frozen=True)
class SamplingConfig(Section):
    """The prompt, filters and constraints of text generation."""

    title = "Sampling"
    length: int | None = define_setting(
        None,
        "New characters in each sample; -1 is endless. Default: 500, or whole records.",
        minimum=-1,
    )
    count: int | None = define_setting(
        None, "Samples to generate. Default: 1.", minimum=1, short="-n"
    )
    prime: str = define_setting("", "The prompt.", metavar="TEXT", excludes=("prime_file",))
    prime_file: str | None = define_setting(
        None,
        "Read the prompt from a file, or - for standard input.",
        metavar="FILE",
        excludes=("prime",),
    )
    no_echo: bool = define_setting(False, "Omit the prompt from the output.")
    temperature: float = define_setting(1.0, "Higher is more random; 0 is greedy.", minimum=0)
    top_k: int = define_setting(
        0, "Sample from this many most probable characters; 0 is all.", minimum=0
    )
    top_p: float = define_setting(
        1.0, "Nucleus sampling's cumulative probability.", above=0, maximum=1
    )
    min_p: float = define_setting(
        0.0, "Drop characters below this fraction of the top probability.", minimum=0, maximum=1
    )
    match: str | None = define_setting(
        None, "Write only samples that match this as a whole, with the prompt.", metavar="REGEX"
    )
    stop: tuple[str, ...] = define_setting((), "End a sample just before this text.", metavar="STR")
    seed: int | None = define_setting(
        None, "Makes the output reproducible. Default: random.", minimum=0
    )
    unique: bool = define_setting(False, "Write no sample twice.")
    exclude: tuple[str, ...] = define_setting(
        (), "Write no record, line or long span of this text, in any case.", metavar="FILE"
    )
    precision: str = define_setting(
        "auto",
        "int8 matrix multiplication is faster. auto uses it to sample, unless greedy.",
        choices=("auto", "float32", "int8"),
    )


@dataclass(frozen=True)
class PrecisionConfig(Section):
    """The number format of matrix multiplication in prediction and scoring."""

    title = "General"
    precision: str = define_setting(
        "float32",
        "int8 matrix multiplication is faster and slightly less accurate.",
        choices=("float32", "int8"),
    )


@dataclass(frozen=True)
class LabelConfig(Section):
    title = "Labels"
    label: str | None = define_setting(None, "The label to condition the model on.", metavar="NAME")


@dataclass(frozen=True)
class BeamConfig(Section):
    title = "Predictions"
    beam: int | None = define_setting(
        None,
        "The beam width; 1 is greedy. Default: 4 to translate, 16 to complete, 128 to fill in.",
        minimum=1,
        maximum=1000,
    )


@dataclass(frozen=True)
class CompletionConfig(Section):
    """What a language model predicts: a completion, or masked characters."""

    title = "Language models"
    until: str | None = define_setting(
        None,
        "Complete up to the end of this. Default: the word, or a record model's record.",
        choices=("word", "line"),
        excludes=("blank",),
    )
    blank: str | None = define_setting(
        None, "Fill in each of these characters instead.", metavar="CHAR", excludes=("until",)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.blank and (len(self.blank) > 1 or self.blank in "\0\n\r"):
            raise SettingError(
                f"{format_option('blank')} must be one character other than a line break or NUL, "
                f"not {self.blank!r:.60}"
            )


@dataclass(frozen=True)
class PredictionConfig(Section):
    title = "Predictions"
    top: int | None = define_setting(
        None,
        "Write up to this many rows of input, probability and prediction.",
        minimum=1,
        maximum=1000,
    )
    min_probability: float = define_setting(
        0.0, "Omit less probable predictions.", minimum=0, maximum=1
    )
    format: str = define_setting("text", "Plain text, or JSON lines.", choices=("text", "jsonl"))


@dataclass(frozen=True)
class AppendConfig(Section):
    title = "Tables"
    append: bool = define_setting(False, "Write each input row with the results as further fields.")


@dataclass(frozen=True)
class ErrorListConfig(Section):
    title = "Tables"
    errors: bool = define_setting(False, "Write the mispredicted rows, as CSV.")


@dataclass(frozen=True)
class SampleOutputConfig(Section):
    title = "Output"
    format: str = define_setting("text", "Plain text, or JSON lines.", choices=("text", "jsonl"))
    null: bool = define_setting(False, "End each sample with a NUL, for xargs -0.", short="-0")


@dataclass(frozen=True)
class ScoringConfig(Section):
    """The segments that get a score each, and the thresholds that select them."""

    title = "Scoring"
    per: str | None = define_setting(
        None,
        "Write a row for each of these, not a summary.",
        choices=("char", "word", "line", "record", "file", "row"),
    )
    by: str = define_setting(
        "mean",
        "A row's score: mean bits, total bits, or the mean of its worst 8 consecutive characters.",
        choices=("mean", "total", "peak"),
    )
    above: float | None = define_setting(
        None, "Write only rows that score above this.", excludes=("rarest",)
    )
    rarest: float | None = define_setting(
        None,
        "Write only lines that outscore all but this fraction of the validation set, such as 0.1%.",
        above=0,
        below=1,
        metavar="FRACTION",
        excludes=("above",),
    )
    below: float | None = define_setting(None, "Write only rows that score below this.")


@dataclass(frozen=True)
class AdaptationConfig(Section):
    title = "Scoring"
    adapt: bool = define_setting(
        False, "Dynamic evaluation: learn after scoring. The file is unchanged."
    )


@dataclass(frozen=True)
class AdaptedFileConfig(Section):
    title = "Files"
    output: str | None = define_setting(
        None, "With --adapt, write the adapted model.", short="-o", metavar="MODEL"
    )
    force: bool = define_setting(False, "Replace an existing model.")


@dataclass(frozen=True)
class ScoreOutputConfig(Section):
    title = "Output"
    format: str = define_setting(
        "text", "Plain text, JSON or CSV.", choices=("text", "json", "csv")
    )


@dataclass(frozen=True)
class ReportConfig(Section):
    """The content of the HTML report."""

    title = "Report"
    length: int = define_setting(2000, "The maximum characters to show.", minimum=1, maximum=20_000)
    units: tuple[str, ...] = define_setting(
        (), "Also show these hidden units, such as 0:17,1:4.", metavar="LAYER:UNIT"
    )
    compare: tuple[str, ...] = define_setting(
        (), "Also plot this model's training curves and gradient flow.", metavar="MODEL"
    )
    seed: int = define_setting(0, "Seeds the samples.", minimum=0)


@dataclass(frozen=True)
class ReportFileConfig(Section):
    title = "Files"
    output: str = define_setting("report.html", "The page to write.", short="-o", metavar="FILE")
    force: bool = define_setting(False, "Replace an existing file.")


@dataclass(frozen=True)
class OnnxFileConfig(ReportFileConfig):
    output: str = define_setting("model.onnx", "The file to write.", short="-o", metavar="FILE")


@dataclass(frozen=True)
class InfoOutputConfig(Section):
    title = "Output"
    format: str = define_setting("text", "Plain text or JSON.", choices=("text", "json"))


@dataclass(frozen=True)
class RuntimeConfig(Section):
    """The device, thread count and verbosity."""

    title = "General"
    threads: int | None = define_setting(
        None, "The maximum thread count. Default: the usable cores.", minimum=1, maximum=1024
    )
    device: str = define_setting(
        "cpu",
        "The back end: compiled kernels, plain and slow NumPy, or an NVIDIA GPU. "
        "cuda has not yet run on real hardware.",
        choices=("cpu", "numpy", "cuda"),
    )
    quiet: bool = define_setting(
        False, "Write only errors and warnings to standard error.", short="-q"
    )


TRAIN_SECTIONS = (
    TaskConfig,
    ColumnConfig,
    LabelStorageConfig,
    Architecture,
    TextFormat,
    InputConfig,
    TrainingConfig,
    DurationConfig,
    TrainingFileConfig,
    RuntimeConfig,
)
PREDICT_SECTIONS = (
    PredictionConfig,
    BeamConfig,
    CompletionConfig,
    LabelConfig,
    InputColumnConfig,
    AppendConfig,
    InputConfig,
    PrecisionConfig,
    RuntimeConfig,
)
SAMPLE_SECTIONS = (
    SamplingConfig,
    LabelConfig,
    InputColumnConfig,
    SampleOutputConfig,
    InputConfig,
    RuntimeConfig,
)
EVAL_SECTIONS = (
    ScoringConfig,
    AdaptationConfig,
    LabelConfig,
    ColumnConfig,
    AppendConfig,
    ErrorListConfig,
    BeamConfig,
    ScoreOutputConfig,
    AdaptedFileConfig,
    InputConfig,
    PrecisionConfig,
    RuntimeConfig,
)
INFO_SECTIONS = (InfoOutputConfig,)
INSPECT_SECTIONS = (
    ReportConfig,
    LabelConfig,
    ColumnConfig,
    ReportFileConfig,
    InputConfig,
    RuntimeConfig,
)
EXPORT_SECTIONS = (OnnxFileConfig, LabelConfig)
