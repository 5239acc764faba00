"""Several runs' convergence in one picture."""

import io
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, MaxNLocator

from fusedrnn.lm import checkpoint
from fusedrnn.lm.settings import UserError
from fusedrnn.runtime.files import write_atomically

_FORMATS = (".png", ".svg", ".pdf")
_HIGHEST = 1e30  # the highest perplexity that is drawn, since a diverging run's would overflow the axis


def plot(paths: Sequence[Path], output: Path) -> None:
    if output.suffix.lower() not in _FORMATS:
        raise UserError(f"--output must end in one of {', '.join(_FORMATS)}, got {output}")
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_epoch, by_time = figure.subplots(1, 2, sharey=True)
    handles, labels = [], []
    for path in paths:
        run = checkpoint.read_run(path)
        if not run.history:
            raise UserError(f"the run in {path} has not finished an epoch")
        epochs, *perplexities, _, seconds = zip(*run.history, strict=True)
        train, valid = ([min(value, _HIGHEST) if value > 0 else _HIGHEST for value in curve] for curve in perplexities)
        minutes = [total / 60 for total in accumulate(seconds)]
        for axes, x in [(by_epoch, epochs), (by_time, minutes)]:
            (line,) = axes.plot(x, valid, marker="o", markersize=3)
            axes.plot(x, train, linestyle="--", color=line.get_color())
        handles.append(line)
        name = checkpoint.locate(path).resolve().parent.name
        labels.append(f"{name} ({run.settings.mode}, {run.settings.impl})")

    by_epoch.set(xlabel="Epoch", ylabel="Perplexity", yscale="log")
    by_epoch.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    by_epoch.yaxis.set_major_formatter(LogFormatter())
    by_epoch.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=False, minor_thresholds=(2, 0.5)))
    by_time.set(xlabel="Minutes of training", xlim=(0, None))
    for axes in (by_epoch, by_time):
        axes.grid(alpha=0.3, which="both")
    handles += [Line2D([], [], color="grey", linestyle=style) for style in ("-", "--")]
    for label in by_time.legend(handles, [*labels, "validation", "training"]).get_texts():
        label.set_parse_math(False)  # a folder's name stays text

    picture = io.BytesIO()
    figure.savefig(picture, format=output.suffix[1:].lower(), dpi=110)
    write_atomically(output, picture.getvalue())
