"""Reading Inductor's generated Python. The sample is written after its code generator for CUDA."""

from types import SimpleNamespace

import pytest
import torch

from detaudit.record.compiled.annotations import Annotation, UserOp, Write
from detaudit.record.compiled.generated_code import OutputGroup, parse_generated_code
from detaudit.record.compiled.traits import traits_of

LOOKUP = UserOp("aten.embedding_dense_backward", (("it's.py", 3, "forward"),), ("L['self'].letters", "Embedding"))
PRODUCT = UserOp("aten.mm", (("it's.py", 4, "forward"),), None)
WRITES = Write("buf1", ("buf0", "arg0_1"), LOOKUP, True), Write("buf2", ("arg0_1",), None, False)
ANNOTATION = Annotation("triton_poi_0", WRITES).encode()
CODE = f"""empty_strided_p2p = torch._C._distributed_c10d._SymmetricMemory.empty_strided_p2p
triton_poi_0 = async_compile.triton('triton_poi_0', '''tl.atomic_add(out_ptr0, tmp0)''', device_str='cuda')
def partition_0(args):
    arg0_1, arg1_1, s7 = args
    with torch.cuda._DeviceGuard(0):
        # {Annotation(source=PRODUCT).encode()}
        extern_kernels.mm(arg1_1, arg1_1, out=buf0)
        # {Annotation().encode()}
        buf2 = reinterpret_tensor(arg1_1, (4, ), (1, ), 0); del arg1_1  # reuse
        # [Provenance debug handles] triton_poi_0:1 {ANNOTATION}
        triton_poi_0_xnumel = 4*s7
        raw_stream0 = get_raw_stream(0)
        triton_poi_0.run(arg0_1, buf0, buf1, buf2, s7, triton_poi_0_xnumel, stream=raw_stream0)
    return (buf1, buf2, )
"""


def traits(code):
    return traits_of(SimpleNamespace(source_code=code, mutated_input_idxs=[], cudagraph_info=None))


def test_each_output_of_a_kernel_goes_with_its_own_op_and_inputs():
    code = parse_generated_code(CODE)
    assert code.sources == {7: PRODUCT} and list(code.launches) == [13]
    assert code.launches[13].sizes == ("s7", "triton_poi_0_xnumel")
    assert code.launches[13].groups == (
        OutputGroup(LOOKUP, ("arg0_1", "buf0"), ("buf1",), True),
        OutputGroup(None, ("arg0_1",), ("buf2",), False),
    )


def test_a_kernel_may_be_defined_as_a_function():
    head = "@triton_heuristics.pointwise(size_hints={})\n@triton.jit\ndef triton_poi_0(out_ptr0): pass\n"
    [launch] = parse_generated_code(head + CODE[CODE.index("def partition_0") :]).launches.values()
    assert launch.groups == parse_generated_code(CODE).launches[13].groups


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(ANNOTATION, "", id="a kernel of the user's own"),
        pytest.param("buf2, s7", "buf2, buf9, s7", id="a tensor that no annotation explains"),
        pytest.param("triton_poi_0.run", "call_from_cpp", id="a kernel that Python does not call"),
        pytest.param("async_compile.triton", "new_way", id="a kernel that is defined in an unknown way"),
        pytest.param("detaudit-", "", id="compiled without annotations"),
    ],
)
def test_a_graph_with_a_write_that_cannot_be_followed_is_left_whole(old, new):
    assert parse_generated_code(CODE.replace(old, new)) is None


def test_a_graph_with_waits_of_its_own_is_no_single_piece_of_work():
    assert traits(CODE).worth_repeating and not traits(CODE).picks_streams
    assert not traits(CODE.replace("tl.atomic_add", "'atomic_add_found': False")).worth_repeating
    waiting = traits(CODE + "    torch.ops.streams.wait_stream.default(0, 1)")
    assert waiting.picks_streams and not waiting.worth_repeating


FORWARD = """
def call(self, args):
    primals_1, primals_2 = args
    with torch.cuda._DeviceGuard(0):
        buf0 = torch.ops.aten._scaled_dot_product_efficient_attention.default(
            primals_1, primals_2, primals_2, None, True)
        buf1 = buf0[0]
        buf2 = buf0[1]
        buf3 = buf0[2]
    return (buf1, primals_1, buf2, buf3, )
"""
BACKWARD = """
def call(self, args):
    q, out, sums, seed, offset, tangents_1 = args
    assert_size_stride(seed, (), ())
    with torch.cuda._DeviceGuard(0):
        # Original ATen: [aten.native_dropout_backward, aten.native_dropout]
        buf0 = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default(
            tangents_1, q, q, q, None, out, sums, seed, offset, 0.1, [True, True, True, False])
        buf1 = buf0[0]
    return (buf1, )
"""


def test_what_attention_leaves_unwritten_is_known_among_a_graphs_outputs_and_inputs():
    assert traits(FORWARD).called_ops.scratch_outputs == {2, 3}
    assert traits(BACKWARD).called_ops.scratch_inputs == {2, 3, 4}
    also_computed_with = BACKWARD.replace("buf1 = buf0[0]", "triton_poi_0.run(sums, buf1)")
    assert traits(also_computed_with).called_ops.scratch_inputs == {3, 4}


@pytest.mark.parametrize(
    ("dropout", "draws"), [("", False), (", 0.0", False), (", 0.1", True), (", dropout_p=0.1", True)]
)
def test_a_graph_whose_attention_drops_out_draws_and_is_not_repeated(dropout, draws):
    found = traits(CODE + FORWARD.replace("None, True", "None, True" + dropout))
    assert (found.draws, found.worth_repeating) == (draws, not draws)


def test_attentions_backward_is_worth_repeating_even_with_dropout():
    assert traits(BACKWARD).worth_repeating and not traits(FORWARD).worth_repeating


def test_a_graph_that_may_do_more_than_compute_is_not_repeated():
    library = torch.library.Library("generated_code", "DEF")
    library.define("count(Tensor x) -> Tensor")
    for call in ("torch.ops.generated_code.count.default", "torch.ops._c10d_functional.all_reduce_.default", "print"):
        assert not traits(f"{CODE}{call}(buf1)").worth_repeating, call
    assert traits(f"{CODE}torch.ops.aten.sort.default(buf1)").worth_repeating
    library._destroy()
