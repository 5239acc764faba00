"""Cells: functions from the input and the states to the new states. The first state is also the output."""

from fusedrnn.cells import gru, lstm, rnn

EQUATIONS = {
    equations.__name__: equations
    for equations in (gru.gru, gru.gru_reset_before, lstm.lstm, lstm.lstm_projected, rnn.rnn_tanh, rnn.rnn_relu)
}
