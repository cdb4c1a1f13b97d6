"""Conditions that rest on choices inside cuDNN. Those cannot be seen, so only benchmarking is a certain risk."""

import inspect

import torch

from detaudit.record.forecast.conditions.call import Call, Condition, Risk

_ENGINE = "cuDNN chooses the engine, and some vary; `torch.backends.cudnn.deterministic = True` settles it"
_BENCHMARK = "`torch.backends.cudnn.benchmark` is on here, which `cudnn.deterministic` does not undo"
_RNN = "some versions of cuDNN are documented to vary here; `CUBLAS_WORKSPACE_CONFIG=:4096:8` settles it"
_RNN_FORWARDS = {kind.forward.__code__ for kind in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU)}


def _by_cudnn(call: Call) -> str | None:
    """Return the op that CUDA would run, if it can hand this convolution to cuDNN."""
    if not torch.backends.cudnn.enabled or not call.args[0].is_floating_point() or call.args[0].numel() == 0:
        return None
    if call.op == "aten.convolution_backward":
        return call.op if any(call["output_mask"][:2]) else None
    return "aten.convolution"


def _convolution(call: Call) -> Risk | None:
    op = _by_cudnn(call)
    if op is None or torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return None
    if op == "aten.convolution_backward":
        return Risk("cuda-conv-backward", _ENGINE, False, op)
    return Risk("cuda-conv-transpose", _ENGINE, False, op) if call.get("transposed", "transpose" in call.op) else None


def _benchmarked(call: Call) -> Risk | None:
    if torch.backends.cudnn.benchmark and (op := _by_cudnn(call)):
        return Risk("cuda-conv-benchmark", _BENCHMARK, op=op)
    return _convolution(call)


def _rnn(call: Call) -> Risk | None:
    if not torch.backends.cudnn.enabled:
        return None
    return Risk("cuda-rnn", _RNN, False, "aten._cudnn_rnn_backward" if "backward" in call.op else "aten._cudnn_rnn")


def _unfused_rnn(call: Call) -> Risk | None:
    """Judge a `stack` that is called inside a recurrent layer.

    The CPU runs most such layers as plain ops that end in a `stack`. Only the Python caller shows that it is one.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in _RNN_FORWARDS:
        frame = frame.f_back
    return _rnn(call) if frame is not None and call.args[0][0].is_cpu else None


_CONVOLUTIONS = (
    "aten.convolution aten._convolution aten.convolution_backward aten.conv1d aten.conv2d aten.conv3d "
    "aten.conv_transpose1d aten.conv_transpose2d aten.conv_transpose3d"
)
# A process keeps the engine that it has timed, so repeating a call cannot show this. Only the forecast uses it.
BETWEEN_PROCESSES: dict[str, Condition] = {_CONVOLUTIONS: _benchmarked}
CUDA: dict[str, Condition] = {
    _CONVOLUTIONS: _convolution,
    "aten._cudnn_rnn aten._cudnn_rnn_backward aten.mkldnn_rnn_layer aten.lstm aten.gru aten.rnn_tanh "
    "aten.rnn_relu": _rnn,
    "aten.stack": _unfused_rnn,
}
