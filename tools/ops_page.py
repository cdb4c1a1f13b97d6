"""The docs page of known ops."""

from detaudit.ops.gpus import DEFAULT_GPU, GPUS
from detaudit.ops.known import KnownOp
from detaudit.ops.rows_steady import STEADY
from detaudit.ops.seen import MACHINES
from detaudit.ops.table import DESCRIBED_TORCH, ROWS

_INTRODUCTION = """\
# Known ops

<!-- Generated from detaudit/ops by `make docs`. -->

These ops can give different results for identical inputs. `--forecast cuda` judges each call against this table, using
its real arguments, and `detaudit explain OP` prints an op's rows. The table describes eager mode in {described}. Under
another release, an op may race that is not listed, or the reverse, and a forecast says so in a remark. An ordinary
audit does not rely on this table. It only repeats the listed ops, so that their races show sooner. `torch.compile`
generates other kernels, in which even the [steady ops](#often-suspected-but-steady) can race.

## Reading a forecast

A forecast judges the first 32 calls of each op at each line. It does not look inside compiled graphs or extensions.

- **A predicted finding** fails the audit. It means that the arguments meet a row's condition, or that the deterministic
  flag is on and CUDA would raise an error.
- **A remark** does not fail it. It means that the outcome rests on a choice inside cuDNN or cuSPARSE, or that the call
  has a size at which the kernel often repeats.
- **Nothing** is said if the order of the updates cannot matter, or if a flag selects a deterministic kernel.

A sum depends on order only where three or more non-zero terms meet, counting the starting value, and they are neither
all equal nor small whole numbers. An overwrite depends on order only where the values differ. A forecast therefore
holds for the shapes and values of the audited run: use inputs of a realistic size.

Attention, recurrent layers and CTC run other kernels on the CPU, and are translated to what CUDA would run. Calls on
tensor subclasses with their own dispatch (such as `DTensor`) and calls during CUDA graph capture are not judged.

Convolutions under `cudnn.benchmark = True` make one finding, with the cause `autotuning`, at the first of them. Neither
`cudnn.deterministic` nor the deterministic flag clears it. It is only a risk, since the same kernel may win the
benchmark every time.

## Which GPU

`--forecast cuda:NAME` is for that GPU. Plain `cuda` is for the GPU that the runs use, or an {assumed} if they use none.
A remark in the report says which. The names are {names}.

The GPU decides the size at which an embedding's backward turns to atomic adds, and the backend of attention. Torch
takes the first backend that is switched on and accepts the call. The order is flash, efficient, math, cuDNN, unless
`sdpa_kernel(..., set_priority=True)` gives another. On an H100, H200 or B200, cuDNN comes first, except with
`TORCH_CUDNN_SDPA_DEPRIORITIZED=1`, or on a machine that has a GPU and cuDNN 9.15.0 or older.

In training, each backend accepts these calls:

| | cuDNN | flash | efficient |
|---|---|---|---|
| GPU | A100 or later | A100 or later | any; bfloat16 from the A100 |
| Precision | half | half | half and float32 |
| Head size | a multiple of 8, up to 128 | up to 256 | a multiple of 8, or of 4 in float32 |
| Mask | one that needs no gradient | none; `is_causal` with as many queries as keys | any |
| Dropout | from torch 2.12, only multiples of 1/16 | any | any |

On an A10, A40, L4, L40S or RTX, flash takes heads over 192 wide only if they are over 224 and there is no dropout.

For example, masked bfloat16 attention over 512 keys is a finding on an H100, and a remark on an A100. With a dropout of
0.1 it goes to the efficient backend on both, from torch 2.12. These rules come from torch's source, and were checked on
a GPU only for an H100 with torch 2.11. On that GPU, and with torch 2.12, cuDNN takes heads up to 256 wide. The forecast
assumes that attention's values are as wide as its queries.

## Programs that hard-code CUDA

With `--forecast cuda` and no GPU, `.cuda()`, `.to(0)`, `device="cuda"`, `torch.load(map_location="cuda")`, CUDA
generators, autocast, streams, events and the like go to the CPU. `torch.cuda.is_available()` stays false, so a program
that insists on it still stops, as does one that calls `torch.device(0)`, reads the GPU's properties or loads a CUDA
extension. A redirected `.cuda()` returns the tensor itself, not a copy.

## Work that stays on the CPU

Some ops would run on the CPU even on a machine with a GPU, so the forecast does not judge them. They are the ops inside
a DataLoader, and the ops on a tensor that was moved with `.cpu()`, until it is moved back or meets a parameter. Their
backward ops are left out too. In a program that names CUDA, `.to("cpu")` also counts as such a move. To follow these
moves, the forecast makes one extra run in which each move makes a copy; that run is not compared with the others. If
the program skips the move back because there is no GPU, the forecast cannot see it.

Any other op is taken to run on the GPU, so preprocessing on the CPU before the first `.cuda()` may be flagged;
[allow](gating.md#the-allow-list) it. Once a program uses a real GPU, only the ops that run there are judged.

## How the table was checked

`python benchmarks/forecast_check.py` makes calls that the forecast flags and calls that it clears, repeats each real
kernel 100 times, compares the bits, and tries the deterministic flag. The Seen column gives the outcome, and the Flag
column what `torch.use_deterministic_algorithms(True)` does. A row that was not run rests on the sources and binaries of
torch and of the library concerned.

On the GPU named below, the check made 162 calls, and none that the forecast clears varied. Four calls that meet a row's
condition did not vary there (efficient attention with 512 keys, with and without dropout; antialiased bilinear;
`AvgPool3d`), so such calls get only a remark. On an H100 with the same torch, it made 164 calls. None that the forecast
clears varied, and attention with 4,096 keys or a mask varied as forecast.

Each row was tried at only a few sizes. **The size thresholds are estimates**: a flagged call that is smaller than those
in `benchmarks/forecast_cases.py`, or of another shape, may repeat. "Repeated" does not prove a kernel steady.
"""


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _table(rows: list[KnownOp]) -> list[str]:
    lines = [_line("Call", "Pass", "Varies when", "Flag", "Seen", "Remedy"), "|---" * 6 + "|"]
    return lines + [
        _line(row.api, row.phase, row.when, row.flag + row.flag_detail, row.seen, row.advice) for row in rows
    ]


def ops_page() -> str:
    lines = [
        _INTRODUCTION.format(
            described=DESCRIBED_TORCH, assumed=DEFAULT_GPU.name, names=", ".join(f"`{name}`" for name in GPUS)
        )
    ]
    for title, device in (("CUDA", "cuda"), ("CPU", "cpu")):
        checked = f"Checked on {MACHINES[device]}." if device in MACHINES else "**Not yet checked on hardware.**"
        lines += [f"## {title}", "", checked, "", *_table([row for row in ROWS if row.device == device]), ""]
    lines += ["## Often suspected, but steady", "", "These are expected to repeat on CUDA.", ""]
    lines += [_line("Call", "Why", "Seen"), "|---|---|---|", *(_line(row.api, row.why, row.seen) for row in STEADY)]
    return "\n".join(lines) + "\n"
