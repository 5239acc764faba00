"""Fused GRU, LSTM and RNN layers for the CPU, generated from their equations."""

from fusedrnn.layers.gradients import Gradients
from fusedrnn.layers.live import GRU, LSTM, RNN
from fusedrnn.runtime.threads import get_num_threads, set_num_threads

__all__ = ["GRU", "LSTM", "RNN", "Gradients", "get_num_threads", "set_num_threads"]
__version__ = "0.1.0"
