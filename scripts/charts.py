"""Plot the charts in docs/images/ from the Markdown tables in docs/."""

import matplotlib.pyplot as plt
from harness import ROOT

DOCS_DIRECTORY = ROOT / "docs"
BAR_HEIGHT = 0.28


def read_table(page_name: str, heading: str) -> list[dict[str, str]]:
    """Return the rows, keyed by column name, of the first table after `heading` in a page."""
    section = (DOCS_DIRECTORY / page_name).read_text().split(f"# {heading}\n")[1]
    lines = section[section.index("\n|") :].strip().split("\n\n")[0].splitlines()
    column_names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(column_names, cells, strict=True)) for cells in rows]


def parse_median(cell: str) -> float:
    """Return the first number of a `cell` such as "3.20× (2.99–3.36)"."""
    return float(cell.split()[0].strip("×"))


def plot_training_speed() -> None:
    rows = read_table("performance.md", "Training")
    shape_column, _, *ratio_columns = rows[0]
    _, axes = plt.subplots(figsize=(7, 0.8 + 0.45 * len(rows)), layout="constrained")
    for column_index, column in enumerate(ratio_columns):
        positions = [row_index + BAR_HEIGHT * (column_index - 1) for row_index in range(len(rows))]
        ratios = [parse_median(row[column]) for row in rows]
        bars = axes.barh(positions, ratios, BAR_HEIGHT, label=column)
        axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=7)
    axes.axvline(1, color="grey", linestyle=":")
    axes.set_yticks(range(len(rows)), [row[shape_column] for row in rows])
    axes.set(xlabel="Times PyTorch's speed", ylabel=shape_column, ylim=(len(rows) - 0.4, -0.6))
    axes.legend()
    plt.savefig(DOCS_DIRECTORY / "images/training-speed.svg", metadata={"Date": None})


def plot_loss_against_time() -> None:
    rows = read_table("results.md", "Loss against time")
    _, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
    seconds = [float(row["Seconds"]) for row in rows]
    for column in ("charrnn", "PyTorch"):
        axes.plot(seconds, [parse_median(row[column]) for row in rows], "o-", label=column)
    axes.set(xscale="log", xlabel="Seconds on two cores", ylabel="Test loss, nats per character")
    axes.set_xticks(seconds, [row["Seconds"] for row in rows])
    axes.legend()
    plt.savefig(DOCS_DIRECTORY / "images/loss-against-time.svg", metadata={"Date": None})


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "charrnn", "font.size": 9})
    plot_training_speed()
    plot_loss_against_time()
