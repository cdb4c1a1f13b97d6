"""Which runs and rewinds the variant's workload asks of the first side's."""

import pytest

from detaudit.errors import RunError
from detaudit.trace.plan import Plan, Run
from detaudit.trace.sides import SideRun, Variant
from detaudit.workloads.failures import CodeRaised
from detaudit.workloads.variant import VariantWorkload, plan_of_side
from detaudit.workloads.workload import FilesOfRun
from detaudit.written.record import LeftFile, Written


class Noting:
    """A workload that notes what is asked of it."""

    plan = Plan()
    leftover_state = ""
    restores_files = True

    def __init__(self, found=(), appends=False):
        self.files = FilesOfRun(found=found)
        self.written = Written(files={"log": LeftFile(is_whole=not appends)})
        self.calls = []
        self.error = None

    def rewind(self, keep=()):
        self.calls.append("rewind")

    def run(self, run, meanwhile):
        self.calls.append("variant" if run.plan.setup.variant else "first")
        if self.error:
            raise self.error


def variant_of(first, folder, key="args"):
    return VariantWorkload(first, Variant(text=key, key=key, value=0), folder / "before")


def calls_of_a_run(variant, first, *, alone=False):
    first.calls.clear()
    plan = variant.plan if alone else plan_of_side(variant, SideRun())
    variant.rewind()
    variant.run(Run(plan=plan, folder="", store=""))
    return first.calls


@pytest.mark.parametrize(
    ("use", "compared", "alone"),
    [
        ({}, ["rewind", "variant"], ["rewind", "variant"]),
        ({"found": ("last.pt",)}, ["rewind", "first", "variant"], ["rewind", "first", "variant"]),
        ({"appends": True}, ["rewind", "first", "variant"], ["rewind", "variant"]),
    ],
)
def test_the_first_side_runs_again_only_for_a_variant_that_needs_its_files(tmp_path, use, compared, alone):
    first = Noting(**use)
    variant = variant_of(first, tmp_path)
    variant.start_from_latest_run()
    assert calls_of_a_run(variant, first) == ["variant"]
    assert calls_of_a_run(variant, first) == compared
    assert calls_of_a_run(variant, first, alone=True) == alone
    assert not variant.files.found


def test_only_a_model_that_has_never_taken_one_sample_is_said_not_to(tmp_path):
    first = Noting()
    variant = variant_of(first, tmp_path, "batch")
    first.error = CodeRaised("it raised")
    with pytest.raises(RunError, match="does not take one sample alone"):
        calls_of_a_run(variant, first)
    first.error = None
    calls_of_a_run(variant, first)
    first.error = CodeRaised("it raised")
    with pytest.raises(RunError, match=r"it raised$"):
        calls_of_a_run(variant, first)
