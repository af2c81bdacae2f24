"""Config files, and the validation of options from flags, YAML and Python."""

import pytest

import charrnn
from charrnn.config import schema
from charrnn.config.files import read_config
from charrnn.config.keywords import index_settings
from tests.support.files import ROOT, TINY_FLAGS, write_file

TRAIN_SETTINGS = list(index_settings(schema.TRAIN_SECTIONS).values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_config_parses_scalars_by_setting_type(tmp_path, encoding):
    lines = [
        "# a comment",
        "learning-rate: 1e-3",
        "batch_size: '8'",
        "Cell: GRU",
        "steps: 1e4",
        "bytes: no",
    ]
    lines += [
        "separator: no",
        "include: ['*.md', 2024]",
        "log:",
        "dropout: .1  # an inline comment",
    ]
    path = write_file(tmp_path / "c.yaml", "\r\n".join(lines).encode(encoding))
    assert read_config(str(path), TRAIN_SETTINGS) == {
        "learning_rate": 0.001,
        "batch_size": 8,
        "cell": "gru",
        "steps": 10_000,
        "bytes": False,
        "separator": "no",
        "include": ("*.md", "2024"),
        "dropout": 0.1,
    }


def test_flags_override_config_and_config_overrides_defaults(run_command, prose_path):
    write_file("c.yaml", "hidden: 99\ncell: gru\nepochs: 50\noutput: from-config\nquiet: true")
    assert (
        run_command("train", prose_path, "--config", "c.yaml", *TINY_FLAGS, "--steps", 3).err == ""
    )
    info = run_command("info", "from-config", "--format", "json").rows[0]
    assert (info["hidden"], info["cell"], info["step"]) == (24, "gru", 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            "cell: gru\nlerning_rate: 1",
            "line 2: unknown option 'lerning_rate'; did you mean 'learning_rate'",
        ),
        ("dropout: 2", "line 1: --dropout must be at least 0 and below 1"),
        ("hidden: 1.5", "--hidden must be an integer"),
        ("seq-length: 1\nseq_length: 2", "--seq-length is set twice"),
        ("hidden: [1, 2]", "must be a scalar"),
        ("include: &a [*a]", "must be a scalar"),
        ("hidden: !!python/object/apply:os.getcwd []", "must be a scalar"),
        ("- hidden", "key: value"),
        ("hidden: 1\n\tlayers: 2", "line 2: not valid YAML"),
        (b"separator: \xe9", "not UTF-8"),
        ("a: " + "[" * 3000, "nested too deeply"),
        ("#" * 70_000, "over 64 KiB"),
    ],
    ids=range(12),
)
def test_invalid_config_error_names_file_and_cause(run_failing_command, prose_path, content, cause):
    message = run_failing_command(
        "train", prose_path, "--config", write_file("c.yaml", content), status=2
    )
    assert "c.yaml" in message and cause in message


@pytest.mark.parametrize(
    "flags",
    [
        "--hidden 0",
        "--layers two",
        "--dropout 1",
        "--learning-rate nan",
        "--learning-rate inf",
        "--val-frac -0.1",
        "--epochs 0",
        "--seed -1",
        "--threads 0",
        "--cell transformer",
        "--encoding klingon",
        "--encoding rot13",
        "--epochs 1 --steps 1",
        "--records line --separator x",
        "--bytes --encoding cp1252",
        "--hiden 3",
    ],
)
def test_invalid_flag_is_usage_error_that_names_flag(run_failing_command, prose_path, flags):
    assert flags.split()[0] in run_failing_command("train", prose_path, *flags.split(), status=2)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name
)
def test_preset_trains_with_its_settings(run_command, prose_path, path):
    run_command("train", prose_path, "--config", path, "--steps", 2, "--hidden", 16)
    info = run_command("info", "model.safetensors", "--format", "json").rows[0]
    expected = read_config(str(path), TRAIN_SETTINGS) | {"hidden": 16}
    assert all(info[name] == value for name, value in expected.items() if name in info)


def test_config_error_names_keyword_in_python(tmp_path):
    path = write_file(tmp_path / "c.yaml", "seq-length: 0")
    with pytest.raises(charrnn.SettingError, match="line 1: seq_length= must be at least 1"):
        charrnn.train(text="abc", config=path)
