import pytest

from detaudit.causes.origin import Origin, Symptom
from detaudit.findings.blame import blamed_code
from detaudit.terms import Frame, Phase
from detaudit.trace.sites import Kind, Site

CALLER = Frame(file="net.py", line=9, source="kernel(address(x))")
LIBRARY = Frame(file="launcher.py", line=50, user=False)


def helper(source, function="address"):
    return Frame(file="net.py", line=2, function=function, source=source)


@pytest.mark.parametrize(
    ("stack", "line"),
    [
        ((CALLER, helper("    return ctypes.c_void_p(t.data_ptr())")), 9),
        ((CALLER, helper("def address(t): return t.__dlpack__()")), 9),
        ((CALLER, helper("pointers = map(lambda t: t.data_ptr(), x)", "<lambda>")), 9),
        ((CALLER, helper("    returned = kernel(t.data_ptr())")), 2),
        ((CALLER, helper("    return launch(t)"), LIBRARY), 2),
        ((LIBRARY, helper("    return t.data_ptr()")), 2),
    ],
)
def test_a_write_is_blamed_where_the_memory_is_used_not_where_it_is_only_returned(stack, line):
    reader = Site(kind=Kind.OP, op="aten.sum", phase=Phase.FORWARD)
    handover = Site(kind=Kind.HANDOVER, op="data_ptr", phase=Phase.FORWARD, stack=stack)
    origin = Origin(symptom=Symptom.UNSEEN_WRITE, site=reader, step=0, position=1, process="main", handover=handover)
    assert blamed_code(origin).frame.line == line
