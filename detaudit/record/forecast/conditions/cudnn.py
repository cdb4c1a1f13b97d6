"""Conditions that rest on choices inside cuDNN, and so are never more than remarks."""

import inspect

import torch

from detaudit.record.forecast.conditions.call import Call, Condition, Risk

_ENGINE = "cuDNN chooses the engine, and some vary; `torch.backends.cudnn.deterministic = True` settles it"
_BENCHMARK = "each process may time its way to another engine; `torch.backends.cudnn.benchmark = False` settles it"
_RNN = "some versions of cuDNN are documented to vary here; `CUBLAS_WORKSPACE_CONFIG=:4096:8` settles it"
_RNN_FORWARDS = {kind.forward.__code__ for kind in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU)}


def _convolution(call: Call) -> Risk | None:
    cudnn = torch.backends.cudnn
    if not cudnn.enabled or not call.args[0].is_floating_point() or call.args[0].numel() == 0:
        return None
    backward = call.op == "aten.convolution_backward"
    op = call.op if backward else "aten.convolution"
    if not cudnn.deterministic and not torch.are_deterministic_algorithms_enabled():
        if backward and any(call["output_mask"][:2]):
            return Risk("cuda-conv-backward", _ENGINE, False, op)
        if not backward and call.get("transposed", "transpose" in call.op):
            return Risk("cuda-conv-transpose", _ENGINE, False, op)
    return Risk("cuda-conv-benchmark", _BENCHMARK, False, op) if cudnn.benchmark else None


def _rnn(call: Call) -> Risk | None:
    if not torch.backends.cudnn.enabled:
        return None
    return Risk("cuda-rnn", _RNN, False, "aten._cudnn_rnn_backward" if "backward" in call.op else "aten._cudnn_rnn")


def _unfused_rnn(call: Call) -> Risk | None:
    """The CPU runs most recurrent layers as plain ops, ending in a `stack` that only the caller gives away."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in _RNN_FORWARDS:
        frame = frame.f_back
    return _rnn(call) if frame is not None and call.args[0][0].is_cpu else None


CUDA: dict[str, Condition] = {
    "aten.convolution aten._convolution aten.convolution_backward aten.conv1d aten.conv2d aten.conv3d "
    "aten.conv_transpose1d aten.conv_transpose2d aten.conv_transpose3d": _convolution,
    "aten._cudnn_rnn aten._cudnn_rnn_backward aten.mkldnn_rnn_layer aten.lstm aten.gru aten.rnn_tanh "
    "aten.rnn_relu": _rnn,
    "aten.stack": _unfused_rnn,
}
