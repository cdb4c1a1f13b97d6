import io
import pickle
import threading
import traceback

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from detaudit.ops.cuda_errors import needs_cuda
from detaudit.record.forecast.redirect import cuda_on_cpu

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the redirect is for machines without a GPU"),
    pytest.mark.filterwarnings("ignore"),
]


def saved():
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    file.seek(0)
    return file


def in_context(context):
    with context:
        return torch.ones(2)


def after(call):
    call()
    return torch.ones(2)


def with_default(setter, value, reset):
    try:
        setter(value)
        return torch.ones(2)
    finally:
        setter(reset)


def timed():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(torch.cuda.Stream()):
        result = torch.ones(2)
    torch.cuda.current_stream().wait_stream(torch.cuda.Stream())
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) >= 0
    return result


CALLS = {
    "cuda": lambda: torch.ones(2).cuda(),
    "cuda with arguments": lambda: torch.ones(2).cuda(1, non_blocking=True),
    "to an index": lambda: torch.ones(2).to(0),
    "to a string": lambda: torch.ones(2).to("cuda:0", torch.float64),
    "to by keyword": lambda: torch.ones(2).to(device=torch.device("cuda", 1)),
    "factory": lambda: torch.ones(2, device="cuda"),
    "tensor": lambda: torch.tensor([1.0, 1.0], device=0),
    "like": lambda: torch.ones_like(torch.zeros(2), device="cuda"),
    "new_ones": lambda: torch.zeros(1).new_ones(2, device="cuda"),
    "generator": lambda: torch.rand(2, generator=torch.Generator("cuda").manual_seed(1)) * 0 + 1,
    "module.cuda": lambda: nn.LayerNorm(2).cuda().weight,
    "module.to": lambda: nn.LayerNorm(2).to(0).weight,
    "module built there": lambda: nn.LayerNorm(2, device="cuda").weight,
    "load": lambda: torch.load(saved(), map_location="cuda"),
    "default device": lambda: with_default(torch.set_default_device, "cuda", None),
    "device context": lambda: in_context(torch.device("cuda")),
    "cuda.device context": lambda: in_context(torch.cuda.device(0)),
    "synchronize": lambda: after(torch.cuda.synchronize),
    "set_device": lambda: after(lambda: torch.cuda.set_device(0)),
    "current_device": lambda: torch.ones(2).to(torch.cuda.current_device()),
    "pin_memory": lambda: torch.ones(2).pin_memory(),
    "pinned factory": lambda: torch.ones(2, pin_memory=True),
    "legacy type": lambda: torch.cuda.FloatTensor([1, 1]),
    "cast to a legacy type": lambda: torch.ones(2).type(torch.cuda.DoubleTensor),
    "cast by name": lambda: torch.ones(2).type("torch.cuda.LongTensor"),
    "events and streams": timed,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_cuda_call_runs_on_the_cpu_and_afterwards_fails_recognisably(call):
    with cuda_on_cpu() as redirect:
        result = call()
        assert not torch.cuda.is_available()
    assert result.is_cpu
    assert result.tolist() == [1, 1]
    assert redirect.count >= 1
    with pytest.raises(Exception) as failure:
        call()
    assert needs_cuda("".join(traceback.format_exception_only(failure.value)))


def test_a_checkpoint_may_be_moved_by_a_function():
    with cuda_on_cpu() as redirect:
        assert torch.load(saved(), map_location=lambda storage, _: storage.cuda(0)).tolist() == [1, 1]
    assert redirect.count == 1


def test_cpu_calls_are_neither_changed_nor_counted():
    with cuda_on_cpu() as redirect:
        assert torch.ones(2, device="meta").is_meta
        assert torch.ones(2).to(torch.int8).dtype == torch.int8
        assert torch.ones(2).type() == "torch.FloatTensor"
        assert nn.Linear(2, 2).to("cpu", torch.float64).weight.dtype == torch.float64
        assert torch.load(saved()).tolist() == [1, 1]
        with torch.device("meta"):
            assert torch.zeros(1).is_meta
        generator = pickle.loads(pickle.dumps(torch.Generator().manual_seed(3)))
        assert isinstance(generator, torch.Generator)
        assert isinstance(torch.default_generator, torch.Generator | None)
    assert redirect.count == 0


def test_autocast_keeps_the_dtype_that_cuda_would_use():
    x = torch.ones(2, 2)
    with cuda_on_cpu():
        with torch.autocast("cuda"):
            assert (x @ x).dtype == torch.float16
            with torch.autocast("cuda", enabled=False):
                assert (x @ x).dtype == torch.float32
        with torch.cuda.amp.autocast(dtype=torch.bfloat16):
            assert (x @ x).dtype == torch.bfloat16


def test_every_thread_is_redirected():
    results = []
    with cuda_on_cpu() as redirect:
        threads = [threading.Thread(target=lambda: results.append(torch.ones(1, device="cuda"))) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(results) == redirect.count == 3


def test_everything_is_put_back_after_an_error():
    owners = [torch, torch.cuda, torch.fft, torch.Tensor, nn.Module, torch.autocast, torch.serialization]
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), cuda_on_cpu():
        kept = torch.ones
        raise KeyError
    for owner, old in zip(owners, before, strict=True):
        assert vars(owner).keys() == old.keys()
        assert all(vars(owner)[name] is value for name, value in old.items())
    with pytest.raises((AssertionError, RuntimeError)):
        kept(1, device="cuda")


def test_fused_paths_stay_on():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(str(func.overloadpacket))
            return func(*args, **kwargs or {})

    seen = set()
    with cuda_on_cpu(), torch.no_grad():
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).cuda().eval()
        with Ops():
            layer(torch.ones(1, 3, 8).cuda())
    assert "aten._transformer_encoder_layer_fwd" in seen


def test_lazy_modules_still_work():
    with cuda_on_cpu():
        assert nn.LazyLinear(3).to("cuda").cuda()(torch.ones(2)).shape == (3,)


@pytest.mark.needs("TorchScript")
def test_torchscript_still_works():
    def padded(x):
        return x + torch.ones(2).to(x.device)

    with cuda_on_cpu():
        assert torch.jit.script(padded)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "text",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "    x = x.cuda()\nNameError: name 'x' is not defined",
        "a.py:1: UserWarning: CUDA initialization: Found no NVIDIA driver on your system.\nValueError: bad rate",
    ],
)
def test_other_errors_are_not_taken_for_a_missing_gpu(text):
    assert not needs_cuda(text)
