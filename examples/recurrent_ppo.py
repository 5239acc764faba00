"""Trains sb3-contrib's RecurrentPPO on CartPole, with one LSTM call in place of its loop over steps.

    pip install sb3-contrib
    python examples/recurrent_ppo.py [--steps 5000]

A recurrent policy must clear its state wherever an episode starts. torch.nn's LSTM cannot do that within a sequence, so
sb3-contrib calls it once a step. A fused LSTM takes the starts as `resets=`, and runs the whole sequence at once.
`benchmarks/programs.py` checks this policy against the unchanged one, and times both.
"""

import argparse
import sys
from typing import Any

from torch import Tensor

import fusedrnn.torch

State = tuple[Tensor, Tensor]  # h and c, each (layers, sequences, hidden)


def process_sequence(features: Tensor, state: State, starts: Tensor, lstm: fusedrnn.torch.LSTM) -> tuple[Tensor, State]:
    """`features`, `starts` and the output have a row for each step: all of the first sequence, then all of the next."""
    sequences = state[0].shape[1]
    x = features.reshape(sequences, -1, lstm.input_size).transpose(0, 1)  # (steps, sequences, features)
    y, state = lstm(x, state, resets=starts.reshape(sequences, -1).T)
    return y.transpose(0, 1).flatten(0, 1), state


def use_resets(policy: Any) -> None:
    """Changes one of sb3-contrib's recurrent policies in place. Call it again after `RecurrentPPO.load`."""
    fusedrnn.torch.accelerate(policy)  # its LSTMs keep their parameters, and now take `resets=`
    policy._process_sequence = process_sequence


def main() -> None:
    parser = argparse.ArgumentParser(description="Train RecurrentPPO on CartPole, and print its mean reward.")
    parser.add_argument("--steps", type=int, default=5000, help="the number of steps to take in the environment")
    arguments = parser.parse_args()
    try:
        from sb3_contrib import RecurrentPPO
        from stable_baselines3.common.evaluation import evaluate_policy
    except ModuleNotFoundError as error:
        sys.exit(f"{parser.prog}: {error}: pip install sb3-contrib")

    agent = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu")
    use_resets(agent.policy)
    agent.learn(arguments.steps)
    reward, _ = evaluate_policy(agent, agent.get_env(), n_eval_episodes=20)
    print(f"The mean reward of 20 episodes is {reward:.0f}, of at most 500.")


if __name__ == "__main__":
    main()
