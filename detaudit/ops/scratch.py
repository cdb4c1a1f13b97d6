"""Lists the ops whose schema is no guide to which of their tensors should be compared.

Some ops return or take scratch memory, which may differ between runs without harm, and some write arguments without
declaring it. The tables err on the side of listing a return, since a real difference in one also shows in the op's main
result. `benchmarks/scratch_check.py` tests them.
"""

# These are the positions of returns that are workspaces or partly unwritten.
SCRATCH_OUTPUTS: dict[str, tuple[int, ...]] = {
    "aten.cudnn_batch_norm": (3,),
    "aten._batch_norm_impl_index": (3,),
    "aten._batch_norm_with_update": (3,),
    "aten._batch_norm_with_update_functional": (3,),
    "aten._batch_norm_no_update": (3,),
    "aten._cudnn_rnn": (3, 4),
    "aten._cudnn_init_dropout_state": (0,),
    "aten.mkldnn_rnn_layer": (3,),
    "aten._scaled_dot_product_flash_attention": (1, 6, 7, 8),
    "aten._flash_attention_forward": (1, 2, 3, 4),
    "aten._scaled_dot_product_efficient_attention": (1, 2, 3),
    "aten._efficient_attention_forward": (1, 2, 3),
    "aten._scaled_dot_product_cudnn_attention": (1, 6, 7, 8),
    "aten._cudnn_attention_forward": (1, 6, 7, 8),
    "aten._ctc_loss": (1,),
    "aten._embedding_bag": (1, 2, 3),
    "aten._embedding_bag_forward_only": (1, 2, 3),
    "aten.embedding_bag": (1, 2, 3),
    "flash_attn._flash_attn_forward": (1, 2, 3),
    "flash_attn._flash_attn_varlen_forward": (1, 2, 3),
}

_ATTENTION_SCRATCH = ("logsumexp", "philox_seed", "philox_offset")

# These are the arguments through which ops take such memory.
SCRATCH_INPUTS: dict[str, tuple[str, ...]] = {
    "aten.cudnn_batch_norm_backward": ("reserveSpace",),
    "aten._batch_norm_impl_index_backward": ("reservedSpace",),
    "aten.batch_norm_backward": ("reserve",),
    "aten._cudnn_rnn": ("weight_buf", "dropout_state"),
    "aten._cudnn_rnn_backward": ("weight_buf", "dropout_state", "reserve"),
    "aten.mkldnn_rnn_layer_backward": ("workspace",),
    "aten._scaled_dot_product_flash_attention_backward": _ATTENTION_SCRATCH,
    "aten._flash_attention_backward": ("logsumexp", "rng_state", "unused"),
    "aten._scaled_dot_product_efficient_attention_backward": _ATTENTION_SCRATCH,
    "aten._efficient_attention_backward": _ATTENTION_SCRATCH,
    "aten._scaled_dot_product_cudnn_attention_backward": _ATTENTION_SCRATCH,
    "aten._cudnn_attention_backward": _ATTENTION_SCRATCH,
    "aten._ctc_loss_backward": ("log_alpha",),
    "aten._embedding_bag_backward": ("offset2bag", "bag_size", "maximum_indices"),
    "aten._embedding_bag_dense_backward": ("offset2bag", "bag_size", "maximum_indices"),
    "aten._embedding_bag_per_sample_weights_backward": ("offset2bag",),
    "aten.rrelu_with_noise": ("noise",),
    "aten.rrelu_with_noise_": ("noise",),
    "aten.rrelu_with_noise_backward": ("noise",),
    "flash_attn._flash_attn_backward": ("dq", "dk", "dv", "softmax_lse", "rng_state"),
    "flash_attn._flash_attn_varlen_backward": ("dq", "dk", "dv", "softmax_lse", "rng_state"),
}

_RUNNING_STATISTICS = ("running_mean", "running_var")

# An op may write these arguments, although its schema does not say so.
UNDECLARED_WRITES: dict[str, tuple[str, ...]] = {
    "aten.native_batch_norm": _RUNNING_STATISTICS,
    "aten.cudnn_batch_norm": _RUNNING_STATISTICS,
    "aten.miopen_batch_norm": _RUNNING_STATISTICS,
    "aten.batch_norm": _RUNNING_STATISTICS,
    "aten._batch_norm_impl_index": _RUNNING_STATISTICS,
    "aten.instance_norm": _RUNNING_STATISTICS,
    "aten.batch_norm_update_stats": _RUNNING_STATISTICS,
    "aten.batch_norm_gather_stats": _RUNNING_STATISTICS,
    "aten.batch_norm_gather_stats_with_counts": _RUNNING_STATISTICS,
}

# An op writes this scratch memory, also without saying so. A repeat of the op needs a copy of it.
SCRATCH_WRITES: dict[str, tuple[str, ...]] = {
    "aten._cudnn_rnn": ("dropout_state",),
    "aten._cudnn_rnn_backward": ("reserve",),
    "aten.mkldnn_rnn_layer_backward": ("workspace",),
}

# cuDNN keeps a generator of its own in scratch memory. One op makes that state from a seed, and another draws from it.
STATE_MAKERS = frozenset({"aten._cudnn_init_dropout_state"})
STATE_INPUTS: dict[str, str] = {"aten._cudnn_rnn": "dropout_state"}
