"""The rows for ops that other libraries register with torch's dispatcher."""

from detaudit.ops.known import EVEN_IF_STEADY, USE_FLAG, Flag, KnownOp

CUDA = (
    KnownOp(
        id="cuda-roi-align",
        ops=("torchvision._roi_align_backward",),
        api="torchvision's `roi_align`",
        names=("MultiScaleRoIAlign",),
        phase="backward",
        when="three or more bins touch one pixel",
        why="CUDA adds each bin's gradient into the pixels it was read from, in no fixed order.",
        flag=Flag.SWITCHES,
        flag_detail=", where `torch.compile` works",
        advice=f"{USE_FLAG}.",
    ),
    KnownOp(
        id="cuda-roi-pool",
        ops=(
            "torchvision._roi_pool_backward",
            "torchvision._ps_roi_align_backward",
            "torchvision._ps_roi_pool_backward",
        ),
        api="torchvision's `roi_pool`, `ps_roi_align` and `ps_roi_pool`",
        phase="backward",
        when="three or more bins touch one pixel",
        why="CUDA adds each bin's gradient into the pixels it was read from, in no fixed order.",
        flag=Flag.RAISES,
        flag_detail=EVEN_IF_STEADY,
        advice="Run this op on the CPU, or use `roi_align` under `torch.use_deterministic_algorithms(True)`.",
    ),
    KnownOp(
        id="cuda-deform-conv",
        ops=("torchvision._deform_conv2d_backward",),
        api="torchvision's `deform_conv2d`",
        phase="backward",
        when="the input needs a gradient",
        why="CUDA adds each tap's gradient into the pixels it was read from, in no fixed order.",
        flag=Flag.RAISES,
        flag_detail=EVEN_IF_STEADY,
        advice="Run this op on the CPU, or read the taps with `detaudit.fixes.grid_sample` and multiply by the weight.",
    ),
    KnownOp(
        id="cuda-flash-attn",
        ops=("flash_attn._flash_attn_backward", "flash_attn._flash_attn_varlen_backward"),
        api="flash-attn's `flash_attn_func` and `flash_attn_varlen_func`",
        phase="backward",
        when="`deterministic` is not set, and the keys span three or more blocks",
        why="Each block of keys adds its share of the query's gradient in no fixed order.",
        flag=Flag.SILENT,
        advice="Pass `deterministic=True` to the flash-attn call.",
    ),
)
