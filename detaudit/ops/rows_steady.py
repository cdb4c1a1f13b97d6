"""The rows for ops that are often blamed, but are deterministic on CUDA in eager mode."""

from detaudit.ops.known import SteadyOp, aten

STEADY = (
    SteadyOp(
        id="steady-nearest",
        ops=aten(
            "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward "
            "_upsample_nearest_exact2d_backward"
        ),
        api="`interpolate` and `Upsample`: nearest, nearest-exact",
        names=("nearest", "UpsamplingNearest2d"),
        why="One thread sums the gradient of each input pixel. Reports of a race date from before mid-2019.",
    ),
    SteadyOp(
        id="steady-pool2d",
        ops=aten("max_pool2d_with_indices_backward avg_pool2d_backward"),
        api="`MaxPool1d`, `MaxPool2d`, `AvgPool1d`, `AvgPool2d`",
        why="One thread sums the gradient of each input pixel, even where windows overlap.",
    ),
    SteadyOp(
        id="steady-index",
        ops=aten("index index_put"),
        api="`index_put(accumulate=True)`; backward of `x[index]`",
        names=("getitem",),
        why="CUDA sorts the indices before it adds. The CPU does not, and can race.",
    ),
    SteadyOp(
        id="steady-embedding",
        ops=aten("embedding _embedding_bag"),
        api="`Embedding` with a large table or few lookups; `EmbeddingBag` by sum or mean",
        why="The lookups are sorted, and each row is summed in a fixed order.",
    ),
    SteadyOp(
        id="steady-nll-loss",
        ops=aten("nll_loss_forward nll_loss_backward nll_loss2d_backward"),
        api="`cross_entropy` and `nll_loss` on two-dimensional inputs",
        names=("CrossEntropyLoss",),
        why="One block sums the batch in a fixed order.",
    ),
    SteadyOp(
        id="steady-reduction",
        ops=aten("sum mean var std amax amin linalg_vector_norm"),
        api="reductions, and `AdaptiveAvgPool2d(1)`, which becomes a mean",
        names=("norm",),
        why="Partial results are combined in an order that the shape fixes.",
    ),
    SteadyOp(
        id="steady-normalization",
        ops=aten(
            "native_batch_norm_backward cudnn_batch_norm_backward native_layer_norm_backward "
            "native_group_norm_backward _softmax_backward_data _log_softmax_backward_data"
        ),
        api="`BatchNorm2d`, `LayerNorm`, `GroupNorm`, `InstanceNorm2d`, `softmax`, `log_softmax`",
        why="Their sums are ordinary reductions.",
    ),
    SteadyOp(
        id="steady-matmul",
        ops=aten("mm addmm bmm matmul linear"),
        api="dense matrix products",
        names=("cublas", "CUBLAS_WORKSPACE_CONFIG", "einsum"),
        why="cuBLAS repeats for the same GPU, version, shapes and alignment. `CUBLAS_WORKSPACE_CONFIG` is not needed "
        "from torch 2.10 on, but keep it equal between runs.",
    ),
    SteadyOp(
        id="steady-attention",
        ops=aten("scaled_dot_product_attention _scaled_dot_product_attention_math"),
        api="the forward pass of attention, and its math backend in both directions",
        names=("sdpa", "attention"),
        why="Each query's result is summed in a fixed order.",
    ),
    SteadyOp(
        id="steady-sort",
        ops=aten("sort argsort topk kthvalue"),
        api="`sort`, the built-in `topk`, `kthvalue`",
        why="The order of ties is unspecified, but does not depend on timing.",
    ),
    SteadyOp(
        id="steady-cumsum",
        ops=aten("cumsum"),
        api="`cumsum` of integers, or over several rows",
        why="Integer sums are exact, and several rows are each scanned in a fixed order.",
    ),
    SteadyOp(
        id="steady-scatter",
        ops=aten("scatter_reduce scatter_add index_add"),
        api="`scatter_reduce` (amax, amin); `scatter_add` and `index_add` of whole numbers or with distinct indices",
        why="The order of the updates cannot change the result.",
    ),
    SteadyOp(
        id="steady-windows",
        ops=aten("unfold_backward im2col col2im _cdist_backward _pdist_backward segment_reduce _coalesce"),
        api="`unfold`, `Fold`, `cdist`, `pdist`, `segment_reduce`, `coalesce`",
        why="Each element of the result is summed in a fixed order.",
    ),
    SteadyOp(
        id="steady-cudnn-ctc",
        ops=aten("_cudnn_ctc_loss"),
        api="`CTCLoss`, when cuDNN takes it",
        why="Torch always asks cuDNN for its deterministic algorithm.",
    ),
)
