"""`fusedrnn lm`. PyTorch is imported only once a command runs."""

from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from fusedrnn.cli.errors import harmless, plain_errors
from fusedrnn.cli.output import plain_console
from fusedrnn.lm.settings import Impl, Mode, Optimiser, Sentences, Settings, UserError

if TYPE_CHECKING:
    from fusedrnn.lm.training import Trainer

app = typer.Typer(no_args_is_help=True, help="Train a word-level language model, and sample from it.")

_DEFAULT = Settings()


def _option(panel: str, help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, **more)


_plain_errors = partial(plain_errors, "lm", UserError, "--hidden, --embedding, --vocabulary or --batch-size")


@app.command()
def train(
    context: typer.Context,
    data: Annotated[
        Path | None,
        _option("Text", "A text file, or a folder with train, valid and test files. Default: Python's help."),
    ] = None,
    encoding: Annotated[str | None, _option("Text", "If it is neither UTF-8 nor UTF-16.")] = None,
    sentences: Annotated[Sentences, _option("Text", "What ends a sentence.")] = _DEFAULT.sentences,
    vocabulary: Annotated[int, _option("Text", "The most words to know.")] = _DEFAULT.vocabulary,
    min_count: Annotated[int, _option("Text", "A rarer word becomes <unk>.")] = _DEFAULT.min_count,
    mode: Annotated[Mode, _option("Model", "The cell.")] = _DEFAULT.mode,
    impl: Annotated[Impl, _option("Model", "fusedrnn, torch.nn's layer, or a loop of its cells.")] = _DEFAULT.impl,
    layers: Annotated[int, _option("Model", "Recurrent layers.")] = _DEFAULT.layers,
    embedding: Annotated[int, _option("Model", "The width of a word's vector.")] = _DEFAULT.embedding,
    hidden: Annotated[int, _option("Model", "The width of the state.")] = _DEFAULT.hidden,
    dropout: Annotated[float, _option("Model", "Before, between and after the layers.")] = _DEFAULT.dropout,
    batch_size: Annotated[int, _option("Training", "Sentences in a step, over all processes.")] = _DEFAULT.batch_size,
    buckets: Annotated[str, _option("Training", "The longest sentence of each bucket.")] = ",".join(
        map(str, _DEFAULT.buckets)
    ),
    epochs: Annotated[int, _option("Training", "Passes over the text.")] = _DEFAULT.epochs,
    optimiser: Annotated[Optimiser, typer.Option("--optimiser", "--optimizer", rich_help_panel="Training")] = "adam",
    learning_rate: Annotated[float | None, _option("Training", "Default: 0.002 for adam, 1 for sgd.")] = None,
    clip: Annotated[float, _option("Training", "The gradient's largest norm, or 0 for any.")] = _DEFAULT.clip,
    seed: Annotated[int, _option("Training", "Seeds the weights, the order and dropout.")] = _DEFAULT.seed,
    device: Annotated[str, _option("Training", "On any but the CPU, fused is torch.nn's layer.")] = "cpu",
    output: Annotated[Path | None, _option("Files", "The run's folder. Default: runs/MODE-IMPL.")] = None,
    save_every: Annotated[float, _option("Files", "Seconds between checkpoints within an epoch.", min=0)] = 300,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint.", rich_help_panel="Files")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a run.", rich_help_panel="Files")] = False,
) -> None:
    """Train, and save a checkpoint and the perplexities after each epoch. Under torchrun it is data-parallel."""
    values: dict[str, Any] = context.params | {
        "data": data and str(data.absolute()),
        "buckets": tuple(int(n) if n.strip().isdecimal() and len(n) < 20 else n for n in buckets.split(",")),
    }
    given = {field.name: values[field.name] for field in fields(Settings) if _was_given(context, field.name)}
    folder = output or Path("runs", f"{mode}-{impl}")
    with _plain_errors():
        Settings(**given)  # before the slow imports
        from fusedrnn.lm import runs, workers

        with workers.joined(workers.usable_device(device)) as processes:
            trainer = runs.prepare(folder, given, resume, overwrite, processes)
            try:
                _train(trainer, folder, save_every, resume)
            except KeyboardInterrupt:
                typer.echo(f"Stopped. To go on from the last checkpoint, give --resume --output {folder}", err=True)
                raise


def _was_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _train(trainer: "Trainer", folder: Path, save_every: float, resume: bool) -> None:
    run, text, settings, silent = trainer.run, trainer.corpus, trainer.run.settings, trainer.workers.rank > 0
    console = plain_console(soft_wrap=True, quiet=silent)
    console.print(
        f"{settings.mode}, {settings.impl}: {sum(p.numel() for p in trainer.model.parameters()):,} parameters, "
        f"{len(run.vocabulary):,} words, {sum(map(len, text.train)):,} training tokens"
    )
    if resume:
        done = f"{len(run.history)} epochs and {run.position.batches} batches"
        console.print(f"Resuming after {done}" if run.begun else "No checkpoint: starting anew")

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")

        def show(epoch: int, done: int, total: int) -> None:
            label = f"Epoch {epoch} of {settings.epochs}"
            (bar.update if done else bar.reset)(task, description=label, completed=done, total=total)

        for epoch in trainer.epochs(folder, save_every, show):
            console.print(
                f"Epoch {epoch.epoch}: train perplexity {epoch.train_perplexity:.2f}, "
                f"validation {epoch.valid_perplexity:.2f}, {epoch.tokens_per_second:,.0f} tokens/s"
            )
    if text.test:
        console.print(f"Test perplexity {trainer.perplexity(text.test):.2f}")
    console.print(f"Saved in {folder}")


@app.command()
def sample(
    run: Annotated[Path, typer.Argument(help="A run's folder, or its checkpoint.")] = Path("runs/gru-fused"),
    prompt: Annotated[str, typer.Option(help="How each sentence begins.")] = "",
    count: Annotated[int, typer.Option(min=1, help="Sentences to print.")] = 5,
    temperature: Annotated[float, typer.Option(help="Lower is more cautious; 0 takes the likeliest word.")] = 0.8,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
) -> None:
    """Print sentences from a trained model."""
    with _plain_errors():
        from fusedrnn.lm import sampling

        for sentence in sampling.sample(run, prompt, count, temperature, seed):
            typer.echo(harmless(sentence))


@app.command()
def plot(
    runs: Annotated[list[Path], typer.Argument(help="Runs' folders, or their checkpoints.")],
    output: Annotated[Path, typer.Option(help="A PNG, SVG or PDF file.")] = Path("convergence.png"),
) -> None:
    """Draw several runs' perplexities, by epoch and by time."""
    with _plain_errors():
        from fusedrnn.lm import plot

        plot.plot(runs, output)
    typer.echo(f"Saved {output}")
