"""Conditions that rest on choices inside cuDNN. Those cannot be seen, so only benchmarking is a certain risk."""

import inspect

import torch

from detaudit.record.forecast.conditions.call import Call, Condition, Risk

_ENGINE = "cuDNN chooses the engine, and some vary; `torch.backends.cudnn.deterministic = True` settles it"
_BENCHMARK = "`torch.backends.cudnn.benchmark` is on here, which `cudnn.deterministic` does not undo"
_RNN = "some versions of cuDNN are documented to vary here; `CUBLAS_WORKSPACE_CONFIG=:4096:8` settles it"
_RNN_FORWARDS = {kind.forward.__code__ for kind in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU)}


def _cudnn_op(call: Call) -> str | None:
    """Return the op that CUDA would run, if it can hand this convolution to cuDNN."""
    if not torch.backends.cudnn.enabled or not call.args[0].is_floating_point() or call.args[0].numel() == 0:
        return None
    if call.op == "aten.convolution_backward":
        # The mask says which gradients are wanted: the input's, the weight's and the bias's.
        wants_input_or_weight = any(call["output_mask"][:2])
        return call.op if wants_input_or_weight else None
    return "aten.convolution"


def _convolution(call: Call) -> Risk | None:
    op = _cudnn_op(call)
    if op is None or torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return None
    if op == "aten.convolution_backward":
        return Risk("cuda-conv-backward", _ENGINE, certain=False, op=op)
    # The general op has an argument for this, and the others say it in their name.
    is_transposed = call.get("transposed", "transpose" in call.op)
    if is_transposed:
        return Risk("cuda-conv-transpose", _ENGINE, certain=False, op=op)
    return None


def _benchmarked(call: Call) -> Risk | None:
    op = _cudnn_op(call)
    if op and torch.backends.cudnn.benchmark:
        return Risk("cuda-conv-benchmark", _BENCHMARK, op=op)
    return _convolution(call)


def _rnn(call: Call) -> Risk | None:
    if not torch.backends.cudnn.enabled:
        return None
    op = "aten._cudnn_rnn_backward" if "backward" in call.op else "aten._cudnn_rnn"
    return Risk("cuda-rnn", _RNN, certain=False, op=op)


def _unfused_rnn(call: Call) -> Risk | None:
    """Judge a `stack` that is called inside a recurrent layer.

    The CPU runs most such layers as plain ops that end in a `stack`. Only the Python caller shows that it is one.
    """
    if _is_inside_recurrent_layer() and call.args[0][0].is_cpu:
        return _rnn(call)
    return None


def _is_inside_recurrent_layer() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code in _RNN_FORWARDS:
            return True
        frame = frame.f_back
    return False


_CONVOLUTIONS = (
    "aten.convolution",
    "aten._convolution",
    "aten.convolution_backward",
    "aten.conv1d",
    "aten.conv2d",
    "aten.conv3d",
    "aten.conv_transpose1d",
    "aten.conv_transpose2d",
    "aten.conv_transpose3d",
)
# A process keeps the engine that it has timed, so repeating a call cannot show this. Only the forecast uses it.
BETWEEN_PROCESSES: dict[str, Condition] = dict.fromkeys(_CONVOLUTIONS, _benchmarked)
CUDA: dict[str, Condition] = {
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    "aten._cudnn_rnn": _rnn,
    "aten._cudnn_rnn_backward": _rnn,
    "aten.mkldnn_rnn_layer": _rnn,
    "aten.lstm": _rnn,
    "aten.gru": _rnn,
    "aten.rnn_tanh": _rnn,
    "aten.rnn_relu": _rnn,
    "aten.stack": _unfused_rnn,
}
