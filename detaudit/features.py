"""Lists the private names of torch that detaudit uses, and checks that the installed torch has them.

The names are grouped by the feature that needs them. So when a release of torch drops one, the report can say what
detaudit is unable to do.
"""

import functools
import importlib
import importlib.machinery
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from detaudit.errors import MissingFeature

# These modules take seconds to import, so their names are checked only once the program has imported them.
_SLOW_MODULES = ("torch._dynamo", "torch._inductor", "torch.utils.checkpoint", "triton")


@dataclass(frozen=True, eq=False)
class Feature:
    """Something that detaudit can do only if torch has certain private names."""

    # These words complete the sentence "detaudit cannot ...".
    does: str
    # This maps a module to names in it, separated by spaces. Each is evaluated, so one that ends in `()` is called.
    names: Mapping[str, str]
    # This is given the torch module, and returns false if this build or this run has no use for the feature.
    applies: Callable[[Any], object] = lambda torch: True
    # If this is false, missing names are reported only by the code that would have used them, and not by every run.
    always_named: bool = True

    def missing(self) -> list[str]:
        """Return the full names of those that the installed torch lacks."""
        found: list[str] = []
        for module, names in self.names.items():
            found.extend(_failing(module, names.split()))
        return found

    def lack(self) -> str | None:
        """Return a sentence for the report if the feature applies and a name is missing."""
        missing = self.missing()
        if missing and self.applies(sys.modules["torch"]):
            return self._sentence(missing)
        return None

    def require(self) -> None:
        if lack := self.lack():
            raise MissingFeature(lack)

    def find(self, module: str, name: str) -> Any:
        """Return one of the feature's names, so that a module can keep it in a global.

        A missing name must not break that module's import. It gives a class that raises MissingFeature when called.
        """

        def refuse(*args: object, **kwargs: object) -> None:
            raise MissingFeature(self._sentence([f"{module}.{name}"]))

        try:
            return _evaluate(module, name)
        except Exception:
            return type(name, (), {"__new__": refuse})

    def _sentence(self, names: list[str]) -> str:
        listed = ", ".join(f"`{name}`" for name in names)
        return f"torch {sys.modules['torch'].__version__} lacks {listed}, so detaudit cannot {self.does}"


def _evaluate(module: str, expression: str) -> Any:
    """Import the module, and evaluate `module.<expression>`."""
    return eval(_compiled(expression), {"module": importlib.import_module(module)})


@functools.cache
def _compiled(expression: str) -> CodeType:
    """Compile an expression once. Each run checks hundreds of names, and compiling takes longer than evaluating."""
    return compile(f"module.{expression}", "<string>", "eval")


def _failing(module: str, expressions: list[str]) -> Iterator[str]:
    """Yield the full name of each expression that cannot be evaluated in the module."""
    if module.startswith(_SLOW_MODULES) and module not in sys.modules:
        if not _has_file(module):
            yield module
        return
    for expression in expressions:
        try:
            _evaluate(module, expression)
        except Exception:
            yield f"{module}.{expression.removesuffix('()')}"


def _has_file(module: str) -> bool:
    """Return whether a module exists. Unlike `importlib.util.find_spec`, this does not import its parent packages."""
    top, *names = module.split(".")
    folders = getattr(sys.modules.get(top), "__path__", None)
    # Until the top package has been imported, the module is taken to exist.
    if not folders:
        return True
    for name in names:
        spec = importlib.machinery.PathFinder.find_spec(name, list(folders or ()))
        if spec is None:
            return False
        folders = spec.submodule_search_locations
    return True


def _has_device(torch: Any) -> bool:
    """Return whether CUDA is in use, or torch has an accelerator of another kind."""
    return torch.cuda.is_initialized() or torch.accelerator.current_accelerator() not in (None, torch.device("cuda"))


# An audit that needs one of the following features, and lacks it, is inconclusive.
RECORDING = Feature(
    "record a run",
    {
        "torch._C": """
            _storage_id _current_autograd_node() _autograd._get_sequence_nr() _len_torch_dispatch_stack()
            _push_on_torch_dispatch_stack _pop_torch_dispatch_stack _get_dispatch_mode _TorchDispatchModeKey.FAKE
            DispatchKey.CompositeImplicitAutograd _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key
            DisableTorchFunction _DisableFuncTorch _DisableAutocast _are_functorch_transforms_active()
            _functorch.is_functorch_wrapped_tensor _functorch.get_unwrapped _set_conj _set_neg
            TensorBase.data_ptr TensorBase.tolist TensorBase.is_contiguous TensorBase.is_conj TensorBase.numpy
            TensorBase.get_device _functions.AccumulateGrad._sequence_nr _functions.CopySlices
            PyTorchFileWriter.write_end_of_file PyTorchFileReader _functorch.is_legacy_batchedtensor
            _dispatch_tls_local_include_set() _dispatch_tls_local_exclude_set() _ForceDispatchKeyGuard
            _dispatch_tls_is_dispatch_key_excluded _dispatch_tls_set_dispatch_key_excluded _RestorePythonTLSSnapshot
        """,
        "torch": """
            Tensor._base Tensor._values Tensor._indices Generator._cdata _remove_batch_dim
            autograd._engine_run_backward nn.Module._call_impl nn.Module()._parameters nn.Module()._buffers
            nn.Module()._modules nn.Module()._forward_hooks nn.Module()._forward_pre_hooks
            nn.Module()._non_persistent_buffers_set _ops.OpOverload ops.aten.add.Tensor._schema
            ops.aten.add.Tensor._op ops.aten.add.Tensor._op_dk
        """,
        "torch.library": "_impls",
        "torch._guards": "_TLS",
        "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
    },
)
LOADERS = Feature(
    "follow a DataLoader",
    {
        "torch.utils.data.dataloader": "_BaseDataLoaderIter.__next__ _MultiProcessingDataLoaderIter",
        "torch.utils.data._utils.worker": "_worker_loop",
        "torch.utils.data._utils.fetch": "_MapDatasetFetcher.fetch _IterableDatasetFetcher.fetch",
    },
)
COMPILED = Feature(
    "record compiled code",
    {
        "torch._C": """
            _dynamo.eval_frame.set_code_exec_strategy _dynamo.eval_frame._FrameExecStrategy
            _dynamo.eval_frame._FrameAction.SKIP
        """,
        "torch._prims_common": "clone_preserve_strides",
        "torch._dynamo": "reset_code_caches config.recompile_limit config.accumulated_recompile_limit",
        "torch._inductor.output_code": """
            CompiledFxGraph.__call__ CompiledFxGraph.__dataclass_fields__["cache_key"]
            CompiledFxGraph.__dataclass_fields__["source_code"] CompiledFxGraph.__dataclass_fields__["device_types"]
            CompiledFxGraph.__dataclass_fields__["mutated_input_idxs"]
            CompiledFxGraph.__dataclass_fields__["cudagraph_info"]
        """,
    },
)
COLLECTIVES = Feature(
    "follow collectives",
    {
        "torch._C": "Future.wait Future.then Future.add_done_callback _distributed_c10d._resolve_process_group",
        "torch.distributed": """
            ProcessGroup._start_coalescing ProcessGroup._end_coalescing ProcessGroup.unbox ProcessGroup._get_backend
            _register_comm_hook
        """,
        "torch": "ops._c10d_functional.wait_tensor",
    },
    applies=lambda torch: torch.distributed.is_available(),
)
CUDA = Feature(
    "follow CUDA streams",
    {
        "torch._C": """
            _cuda_getDevice _cuda_getCurrentRawStream _cuda_setStream _cuda_synchronize _accelerator_setStream
            _accelerator_synchronizeDevice _cuda_get_sync_debug_mode _cuda_set_sync_debug_mode
        """,
        "torch": """
            UntypedStorage._cdata cuda._lazy_call cuda._sleep Event.event_id Stream.__enter__
            autograd.Variable._execution_engine.queue_callback
        """,
    },
    applies=lambda torch: torch.backends.cuda.is_built(),
)
FORECAST = Feature(
    "tell what CUDA would do with a call",
    {
        "torch._C": "_get_sdp_priority_order() _functions.AccumulateGrad._input_metadata",
        "torch": "nn.parameter.UninitializedTensorMixin._allowed_methods",
        "torch.utils._device": "DeviceContext _device_constructors",
    },
)
SIDES = Feature(
    "compare two setups",
    {
        "torch._C": "_is_fwd_grad_enabled()",
        "torch": "Tensor._version nn.functional._verify_batch_size amp.GradScaler._found_inf_per_device",
    },
)

# Without one of the following features, results are still compared, but a difference is located less exactly.
FUNCTIONS = Feature(
    "tell an autograd.Function's own writes from those of the module around it",
    {"torch.autograd.function": "_SingleLevelFunction InplaceFunction._backward_cls._forward_cls"},
)
REPLICAS = Feature(
    "name the modules of DataParallel's replicas",
    {"torch": "nn.Module._replicate_for_data_parallel fx.GraphModule._replicate_for_data_parallel"},
)
LEADERS = Feature(
    "tell apart backward passes that several threads run on a device at once",
    {"torch._C": "_stash_obj_in_tls _get_obj_in_tls _is_key_in_tls"},
)
# Torch lacks this name before 2.13, and before 2.12 it frees a stashed object that is still in use. The lack is
# reported only by a run in which several threads run backward passes, or else every audit on a GPU would mention it.
SAFE_LEADERS = Feature(LEADERS.does, {"torch._C": "_remove_obj_from_tls"}, applies=_has_device, always_named=False)
INSIDE = Feature(
    "name the op inside a compiled graph",
    {
        "torch._dynamo.utils": "orig_code_map",
        "torch._inductor.codecache": "FxGraphHashDetails",
        "torch._inductor.codegen.cpp": "CppScheduling.codegen_node CppScheduling._set_flush_status",
        "torch._inductor.debug": "set_kernel_post_grad_provenance_tracing",
        "torch._inductor.ir": "ComputedBuffer Pointwise Scatter",
        "torch._inductor.output_code": "CompiledFxGraph.post_compile",
        "torch._inductor.scheduler": "Scheduler.codegen_extern_call",
        "torch._inductor.virtualized": "V",
    },
)
TREES = Feature(
    'record a function that is compiled with `backend="cudagraphs"`',
    {"torch._inductor.cudagraph_trees": "CUDAGraphTreeManager._run WrappedFunction.__dataclass_fields__['model']"},
    applies=lambda torch: torch.cuda.is_initialized(),
)
TUNERS = Feature(
    "see or hold every choice of an autotuner",
    {
        "torch._inductor.runtime.triton_heuristics": """
            CachingAutotuner.bench CachingAutotuner.autotune_to_one_config CachingAutotuner.coordinate_descent_tuning
        """,
        "torch._inductor.select_algorithm": "AlgorithmSelectorCache.do_autotuning AlgorithmSelectorCache.log_results",
        "torch._inductor.runtime.autotune_cache": "AutotuneCache.read_best AutotuneCache.save",
        "torch._inductor.codecache": """
            CacheBase.get_local_cache CacheBase.update_local_cache FxGraphCache._lookup_graph FxGraphCache._save_graph
        """,
        "triton.runtime.autotuner": "Autotuner._bench Autotuner.run",
    },
)
TORCHSCRIPT = Feature(
    "follow all that TorchScript builds and saves",
    {
        "torch._C": "ScriptModule.save ScriptModule._save_for_mobile ScriptFunction.save _save_jit_module",
        "torch.jit": """
            optimized_execution RecursiveScriptModule._replicate_for_data_parallel
            RecursiveScriptModule._save_for_lite_interpreter
        """,
        "torch.jit._builtins": "_get_builtin_table _find_builtin _register_builtin",
    },
    applies=lambda torch: hasattr(torch.jit, "script"),
)
# Without this feature, each op whose bits a dispatch mode may change is reported where it is met.
PLAIN_PATHS = Feature(
    "keep the bits of every op that it watches",
    {
        "torch._C": """
            _dispatch_key_parse('Fake') _dispatch_has_backend_fallback _dispatch_keyset_full() _dispatch_keys
            _dispatch_keyset_full_after DispatchKeySet _IncludeDispatchKeyGuard _ExcludeDispatchKeyGuard
            _SetExcludeDispatchKeyGuard _dispatch_tls_set_dispatch_key_included _dispatch_tls_is_dispatch_key_included
            _get_dispatch_stack_at _autograd._top_saved_tensors_default_hooks(True)
        """,
        "torch.library": "get_kernel Library.fallback Library._destroy",
    },
    always_named=False,
)
FIXES = Feature(
    "run the drop-ins of `detaudit.fixes`",
    {
        "torch._C": "_nn _is_tracing() _are_functorch_transforms_active()",
        "torch.nn._reduction": "get_enum legacy_get_string",
        "torch.utils._python_dispatch": "_disable_current_modes",
        "torch.utils.checkpoint": "_checkpoint_without_reentrant_generator",
    },
)
FEATURES = (
    RECORDING,
    LOADERS,
    COMPILED,
    COLLECTIVES,
    CUDA,
    FORECAST,
    SIDES,
    FUNCTIONS,
    REPLICAS,
    LEADERS,
    SAFE_LEADERS,
    INSIDE,
    TREES,
    TUNERS,
    TORCHSCRIPT,
    PLAIN_PATHS,
    FIXES,
)
