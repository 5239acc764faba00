"""Times other people's unchanged programs, end to end, with and without `fusedrnn.torch.enable()`.

python benchmarks/programs.py [NAME...] [--wav speech.wav] [--explain]

The names are ppo, deepar, neuralforecast, silero and speechbrain. Install their libraries in an environment of their
own, beside PyTorch and this package. speechbrain imports torchaudio, which must suit that build of PyTorch.

    pip install sb3-contrib pytorch-forecasting neuralforecast silero-vad speechbrain

Each contender first takes one turn from the same seed, and its results are checked against PyTorch's. Then each gets a
copy of the program on one thread and another on two, and all take turns in interleaved rounds. A contender's faster
copy counts. A speed-up is PyTorch's time over the contender's, as the median of the rounds' ratios, with its quartiles.
`Recurrent` is the share of one more turn that `explain` finds in recurrent calls; `--explain` prints its whole report.
"""

import argparse
import logging
import random
import runpy
import statistics
import sys
import time
import warnings
import wave
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import fusedrnn.torch

_EXAMPLE = Path(__file__).parents[1] / "examples" / "recurrent_ppo.py"
PYTORCH, ENABLED, RESETS = "PyTorch", "enable()", "resets="
_THREADS = (1, 2)
_RATE, _SAMPLES = 16_000, 160_000  # of Silero's audio
_TOLERANCE = 1e-3  # for the norm of a difference, over the norm of PyTorch's result


class Setting(NamedTuple):
    contender: str
    checking: bool = False  # dropout within a recurrent layer must then be off, since our masks are not PyTorch's


class Instance(NamedTuple):
    """One copy of a program."""

    turn: Callable[[], object]
    results: Callable[[], dict[str, Tensor]]  # what to compare after a turn
    reward: Callable[[], float] | None = None  # an agent's mean over its latest episodes


class Program(NamedTuple):
    start: Callable[[Setting], Instance]
    package: str
    turn: str  # says what is timed
    turns: int  # of each copy; the first is not timed
    contenders: tuple[str, ...] = (PYTORCH, ENABLED)


def joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradients(model: torch.nn.Module) -> Tensor:
    return joined(parameter.grad for parameter in model.parameters() if parameter.grad is not None)


def ppo(setting: Setting) -> Instance:
    """The example in sb3-contrib's docs, with every default. Its `learn(5000)` is 40 turns; we take the first 16.

    The actor and the critic each have an LSTM of 256 units. `resets=` is the policy in examples/recurrent_ppo.py.
    """
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.logger import Logger

    agent = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu")
    agent.set_logger(Logger(None, []))
    if setting.contender == RESETS:
        runpy.run_path(str(_EXAMPLE))["use_resets"](agent.policy)
    initial = joined(agent.policy.parameters())
    return Instance(
        lambda: agent.learn(agent.n_steps, reset_num_timesteps=False),
        lambda: {
            "values": torch.tensor(agent.rollout_buffer.values),
            "update": joined(agent.policy.parameters()) - initial,
        },
        lambda: statistics.fmean(episode["r"] for episode in agent.ep_info_buffer),
    )


def deepar(setting: Setting) -> Instance:
    """The sizes of examples/ar.py in pytorch-forecasting's repository.

    Two LSTM layers of 32 units, with dropout, read 60 steps and predict 20, in batches of 64.
    """
    from pytorch_forecasting import DeepAR, GroupNormalizer, TimeSeriesDataSet
    from pytorch_forecasting.data.examples import generate_ar_data

    dataset = TimeSeriesDataSet(
        generate_ar_data(n_series=100, timesteps=400, seasonality=10.0).assign(static="2"),
        time_idx="time_idx",
        target="value",
        group_ids=["series"],
        max_encoder_length=60,
        max_prediction_length=20,
        static_categoricals=["static"],
        time_varying_known_reals=["time_idx"],
        time_varying_unknown_reals=["value"],
        target_normalizer=GroupNormalizer(groups=["series"]),
        add_target_scales=True,
    )
    x, y = next(iter(dataset.to_dataloader(batch_size=64)))
    model = DeepAR.from_dataset(dataset, hidden_size=32, dropout=0.0 if setting.checking else 0.1)
    optimiser, losses = torch.optim.Adam(model.parameters()), list[Tensor]()

    def turn() -> None:
        for _ in range(10):
            optimiser.zero_grad()
            loss = model.loss(model(x)["prediction"], y)
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())

    return Instance(turn, lambda: {"losses": joined(losses), "gradients": gradients(model)})


def neuralforecast(setting: Setting) -> Instance:
    """The data and horizon of neuralforecast's quickstart, and the model's default sizes.

    Two LSTM layers of 128 units read 36 steps, in batches of up to 128 windows.
    """
    from neuralforecast import NeuralForecast
    from neuralforecast.models import LSTM
    from neuralforecast.utils import AirPassengersDF

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    forecaster = NeuralForecast([LSTM(h=12, max_steps=25, accelerator="cpu", **quiet)], freq="ME")
    return Instance(
        lambda: forecaster.fit(AirPassengersDF),
        lambda: {
            "losses": torch.tensor([loss for _, loss in forecaster.models[0].train_trajectories]),
            "forecast": torch.tensor(forecaster.predict()["LSTM"].to_numpy()),
        },
    )


def silero(audio: Tensor, setting: Setting) -> Instance:
    """The TorchScript model in the package. Its LSTM cell of 128 units takes one step for each 32 ms."""
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad()
    return Instance(
        lambda: get_speech_timestamps(audio, model), lambda: {"probabilities": model.audio_forward(audio, _RATE)}
    )


def speechbrain(setting: Setting) -> Instance:
    """The decoder, batch size and optimiser of templates/speech_recognition/ASR in speechbrain's repository.

    A GRU cell of 1,024 units has location-aware attention. Random inputs stand for 4 s of speech and its 16 tokens.
    """
    from speechbrain.nnet.RNN import AttentionalRNNDecoder

    sizes = {"hidden_size": 1024, "attn_dim": 1024, "num_layers": 1, "enc_dim": 512, "input_size": 128}
    decoder = AttentionalRNNDecoder("gru", "location", **sizes, channels=10, kernel_size=100, dropout=0.15)
    optimiser, outputs = torch.optim.Adadelta(decoder.parameters(), rho=0.95, eps=1e-8), dict[str, Tensor]()
    tokens, encoded = torch.randn(8, 16, 128, requires_grad=True), torch.randn(8, 100, 512, requires_grad=True)
    relative_lengths, target = torch.linspace(0.7, 1, 8), torch.randn(8, 16, 1024)

    def turn() -> None:
        optimiser.zero_grad()
        y, _ = decoder(tokens, encoded, relative_lengths)
        torch.nn.functional.mse_loss(y, target).backward()
        optimiser.step()
        outputs["outputs"] = y.detach()

    return Instance(turn, lambda: outputs | {"gradients": gradients(decoder)})


def read_audio(path: Path) -> Tensor:
    with wave.open(str(path)) as file:
        if file.getparams()[:3] != (1, 2, _RATE) or file.getnframes() < _SAMPLES:
            raise wave.Error("it must have at least 10 s of one channel, with 16 bits at 16 kHz")
        return torch.tensor(np.frombuffer(file.readframes(_SAMPLES), np.int16)) / 2**15


def programs(audio: Tensor) -> dict[str, Program]:
    return {
        "ppo": Program(ppo, "sb3-contrib", "a rollout of 128 steps and its update", 16, (PYTORCH, ENABLED, RESETS)),
        "deepar": Program(deepar, "pytorch-forecasting", "10 training steps", 15),
        "neuralforecast": Program(neuralforecast, "neuralforecast", "fit, for 25 steps", 8),
        "silero": Program(partial(silero, audio), "silero-vad", "get_speech_timestamps on 10 s of audio", 41),
        "speechbrain": Program(speechbrain, "speechbrain", "a training step", 12),
    }


@contextmanager
def running(contender: str, threads: int, seed: int) -> Iterator[None]:
    """The copies share the global generators, so each turn seeds them."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    if contender == ENABLED:
        fusedrnn.torch.enable()
    try:
        yield
    finally:
        fusedrnn.torch.disable()


def differences(program: Program) -> dict[str, float]:
    """Returns the relative difference from PyTorch of each result of each other contender."""
    results = {}
    for contender in program.contenders:
        with running(contender, 1, 0):
            instance = program.start(Setting(contender, checking=True))
            instance.turn()
            results[contender] = instance.results()
    expected = results.pop(PYTORCH)
    return {
        f"{contender} {name}": float((found[name] - expected[name]).norm() / expected[name].norm())
        for contender, found in results.items()
        for name in expected
    }


class Copy:
    """A contender's instance on one number of threads, and its measurements."""

    def __init__(self, program: Program, contender: str, threads: int) -> None:
        self.contender, self.threads = contender, threads
        self.seconds, self.rewards = list[float](), list[float]()
        with running(contender, threads, 0):
            self.instance = program.start(Setting(contender))
            self.instance.turn()  # which compiles or loads kernels

    def take_turn(self, seed: int) -> None:
        with running(self.contender, self.threads, seed):
            start = time.perf_counter()
            self.instance.turn()
            self.seconds.append(time.perf_counter() - start)
        if self.instance.reward:
            self.rewards.append(self.instance.reward())

    def speed_ups(self, baseline: "Copy") -> list[float]:
        return [theirs / ours for theirs, ours in zip(baseline.seconds, self.seconds, strict=True)]


def compare(program: Program, explain: bool) -> None:
    copies = [[Copy(program, contender, threads) for threads in _THREADS] for contender in program.contenders]
    order, shuffler = [copy for pair in copies for copy in pair], random.Random(0)
    for seed in range(1, program.turns):
        shuffler.shuffle(order)
        for copy in order:
            copy.take_turn(seed)

    best = [max(pair, key=lambda copy: statistics.median(copy.speed_ups(pair[0]))) for pair in copies]
    print(f"  {'':9}{'1 thread':>11}{'2 threads':>11}  {'Speed-up':22}Recurrent")
    reports = []
    for pair, copy in zip(copies, best, strict=True):
        medians = (f"{statistics.median(each.seconds) * 1e3:.1f} ms{'*' if each is copy else ' '}" for each in pair)
        line = f"  {copy.contender:10}" + "".join(f"{median:>11}" for median in medians)
        if copy.contender != PYTORCH:
            low, middle, high = statistics.quantiles(copy.speed_ups(best[0]))
            with running(copy.contender, copy.threads, 0), fusedrnn.torch.explain() as report:
                copy.instance.turn()
            reports.append(report)
            line += f" {middle:.2f} ({low:.2f} to {high:.2f})   {sum(row.share for row in report.rows):.0%}"
        print(line)
    for copy in best:
        if copy.rewards:
            curve = " ".join(f"{reward:.1f}" for reward in copy.rewards[::2])
            print(f"  {copy.contender:10}mean reward after every second turn: {curve}")
    if explain:
        print(*reports, sep="\n")


def main(chosen: dict[str, Program], explain: bool) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")  # the libraries warn of their own deprecations, at every turn
    print(f"PyTorch {torch.__version__}. Times are medians of a turn, and * marks the copy that counts.")
    disagreeing = []
    for name, program in chosen.items():
        try:
            found = differences(program)
        except ModuleNotFoundError as error:
            print(f"\n{name}: skipped. {error}: pip install {program.package}")
            continue
        except OSError as error:  # as from a torchaudio that was built for another PyTorch
            print(f"\n{name}: skipped. {error}")
            continue
        print(f"\n{name}, {program.package} {version(program.package)}: a turn is {program.turn}")
        print("  Differences from PyTorch:", ", ".join(f"{what} {size:.0e}" for what, size in found.items()))
        if all(size < _TOLERANCE for size in found.values()):
            compare(program, explain)
        else:
            disagreeing.append(name)
    if disagreeing:
        sys.exit(f"These were not timed, since their results differ from PyTorch's: {', '.join(disagreeing)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--wav", type=Path, help="audio for Silero, in 16-bit mono at 16 kHz; the default is noise")
    parser.add_argument("--explain", action="store_true")
    arguments = parser.parse_args()
    try:
        audio = (
            read_audio(arguments.wav) if arguments.wav else torch.randn(_SAMPLES, generator=torch.manual_seed(0)) / 8
        )
    except (OSError, EOFError, wave.Error) as error:
        parser.error(f"cannot read {arguments.wav}: {error}")
    known = programs(audio)
    if unknown := set(arguments.names) - set(known):
        parser.error(f"there is no program named {', '.join(sorted(unknown))}")
    main({name: known[name] for name in arguments.names or known}, arguments.explain)
