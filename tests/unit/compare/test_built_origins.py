"""Where the comparison says that a difference starts, on traces that are built by hand."""

import pytest
from built_traces import compare_built

from detaudit.causes.origin import Symptom
from detaudit.compare.account import Fate
from detaudit.terms import Role
from detaudit.trace.sites import Seeded


@pytest.fixture
def compared(tmp_path):
    return lambda program: compare_built(tmp_path, program)


def blamed(comparison):
    return [(origin.symptom, origin.site.op) for origin in comparison.origins if origin.relevant]


def seen(comparison):
    return [(origin.symptom, origin.site.op) for origin in comparison.origins]


def fates(comparison):
    return {fate for fate, _ in comparison.account.counts}


def test_equal_runs_have_no_origin(compared):
    comparison = compared(lambda run: run.main.result(run.main.op("aten.relu", run.main.from_python())))
    assert not comparison.differs and not comparison.origins and fates(comparison) == {Fate.EQUAL}


def test_a_kernel_is_blamed_and_not_the_ops_that_inherit_its_difference(compared):
    def program(run):
        main = run.main
        raced = main.op("aten.index_add", main.from_python(), noise=run.number)
        main.step = 1
        main.result(main.op("aten.sum", main.op("aten.relu", raced)))

    comparison = compared(program)
    assert seen(comparison) == blamed(comparison) == [(Symptom.KERNEL, "aten.index_add")]
    assert comparison.differs_for_sure and comparison.differences.first_step == 1


@pytest.mark.parametrize(("is_downstream", "ops"), [(False, ["aten.a", "aten.b"]), (True, ["aten.a"])])
def test_a_second_kernel_shows_only_while_its_inputs_are_equal(compared, is_downstream, ops):
    def program(run):
        main = run.main
        x = main.from_python()
        first = main.op("aten.a", x, noise=run.number)
        second = main.op("aten.b", first if is_downstream else x, noise=run.number)
        main.result(main.op("aten.add", first, second))

    assert blamed(compared(program)) == [(Symptom.KERNEL, op) for op in ops]


@pytest.mark.parametrize("way", ["dropped", "overwritten", "cancelled"])
def test_a_difference_that_dies_out_is_not_blamed_for_a_later_one(compared, way):
    def program(run):
        main = run.main
        x = main.from_python()
        dead = main.op("aten.dead", x, noise=run.number)
        if way == "overwritten":
            x = main.op("aten.zero_", into=dead)
        elif way == "cancelled":
            x = main.op("aten.argmax", dead, ignores_inputs=True)
        main.result(main.op("aten.live", x, noise=run.number))

    comparison = compared(program)
    assert blamed(comparison) == [(Symptom.KERNEL, "aten.live")]
    assert (Symptom.KERNEL, "aten.dead") in seen(comparison)


def written_unseen(main, number):
    tensor = main.from_python()
    tensor.fingerprint += number
    return main.op("aten.relu", tensor)


def chosen(main, number):
    tensors = [main.from_python(0), main.from_python(1)]
    return main.op("aten.relu", tensors[number])


FROM_OUTSIDE = {
    Symptom.ENTRY: lambda main, number: main.op("aten.relu", main.from_python(number)),
    Symptom.CONSTANT: lambda main, number: main.op("aten.mul", main.from_python(), constant=number),
    Symptom.OPAQUE: lambda main, number: main.op("custom.op", main.from_python(), noise=number),
    Symptom.UNTRACED: lambda main, number: main.op("aten.relu", main.unseen(number)),
    Symptom.UNSEEN_WRITE: written_unseen,
    Symptom.SWAP: chosen,
}


@pytest.mark.parametrize("symptom", FROM_OUTSIDE)
def test_a_difference_from_outside_torch_blames_no_kernel(compared, symptom):
    comparison = compared(lambda run: run.main.result(FROM_OUTSIDE[symptom](run.main, run.number)))
    assert [origin.symptom for origin in comparison.origins] == [symptom] and comparison.origins[0].relevant


@pytest.mark.parametrize(("seeded", "symptom"), [(Seeded.NEVER, Symptom.UNSEEDED), (Seeded.VALUE, Symptom.RESEEDED)])
def test_a_later_draw_leads_back_to_the_first_since_the_seeding(compared, seeded, symptom):
    def program(run):
        state = 100 * run.number
        run.main.draw("aten.rand", state, seeded)
        run.main.result(run.main.draw("aten.bernoulli", state + 1))

    (origin,) = [origin for origin in compared(program).origins if origin.relevant]
    assert (origin.symptom, origin.site.op, origin.first_draw.op) == (symptom, "aten.bernoulli", "aten.rand")


def test_runs_that_take_different_branches_part_at_one_origin(compared):
    def program(run):
        main = run.main
        x = main.from_python()
        for name in [["aten.sin", "aten.exp"], ["aten.cos"]][run.number]:
            x = main.op(name, x)
        main.result(main.op("aten.sum", x))

    (origin,) = compared(program).origins
    assert (origin.symptom, origin.site.op, origin.counterpart.op) == (Symptom.PARTING, "aten.sin", "aten.cos")
    assert origin.relevant and origin.only_in_first


def test_independent_ops_in_another_order_do_not_differ(compared):
    def program(run):
        main = run.main
        x = main.from_python()
        names = sorted(["aten.sin", "aten.cos"], reverse=bool(run.number))
        made = {name: main.op(name, x) for name in names}
        main.result(main.op("aten.add", made["aten.sin"], made["aten.cos"]))

    comparison = compared(program)
    assert not comparison.differs and not comparison.origins


def test_an_edited_line_is_paired_by_its_values(compared):
    def program(run):
        main = run.main
        main.result(main.op("aten.relu", main.from_python(), line=f"y = x.relu()  # {run.number}"))

    assert not compared(program).origins


@pytest.mark.parametrize(("is_used", "fate"), [(False, Fate.UNUSED), (True, Fate.DIFFERS)])
def test_a_differing_output_counts_only_if_something_uses_it(compared, is_used, fate):
    def program(run):
        main = run.main
        warm_up = main.op("aten.a", main.from_python(), noise=run.number)
        main.result(warm_up, Role.OUTPUT)
        if is_used:
            main.op("aten.sum", warm_up)
        main.result(main.from_python(), Role.OUTPUT)
        main.result(main.from_python(), Role.PARAMETER)

    comparison = compared(program)
    assert comparison.differs == is_used and fates(comparison) == {Fate.EQUAL, fate}


def test_no_op_is_blamed_for_a_value_from_a_step_whose_ops_were_not_recorded(compared):
    def program(run):
        main = run.main
        weight = main.unseen(run.number)
        with main.without_ops():
            main.result(weight)
        main.step = 1
        main.result(main.op("aten.relu", weight))

    comparison = compared(program)
    assert comparison.differs and not comparison.origins and comparison.first_unlocated.step == 0


@pytest.mark.parametrize("races", [False, True])
def test_a_pool_may_do_its_tasks_in_any_order_but_not_with_other_values(compared, races):
    def program(run):
        main = run.main
        tasks = [main.from_python(task) for task in range(3)]
        with main.in_pool():
            for task in reversed(tasks) if run.number else tasks:
                noise = run.number if races else 0
                main.result(main.op("aten.relu", main.op("aten.index_add", task, noise=noise)), Role.READ)

    comparison = compared(program)
    kernels = [op for symptom, op in seen(comparison) if symptom is Symptom.KERNEL]
    assert comparison.differs == races
    assert kernels == (["aten.index_add"] if races else [])


def test_tasks_may_go_to_other_processes_of_a_pool(compared):
    def program(run):
        workers = [run.process(f"main.Worker-{number}") for number in (1, 2)]
        for task in range(4):
            worker = workers[(task + run.number) % 2]
            with worker.in_pool():
                worker.result(worker.op("aten.relu", worker.from_python(task)), Role.READ)

    comparison = compared(program)
    assert not comparison.differs and not comparison.origins and comparison.compared == 4


def test_an_origin_is_named_in_its_own_process(compared):
    def program(run):
        worker = run.process("main.Process-1")
        batch = worker.op("aten.index_add", worker.from_python(), noise=run.number)
        run.main.result(run.main.op("aten.relu", run.main.unseen(batch.fingerprint)))

    origins = [(origin.process, origin.symptom) for origin in compared(program).origins]
    assert origins == [("main", Symptom.UNTRACED), ("main.Process-1", Symptom.KERNEL)]


def test_the_results_of_a_process_that_only_one_run_has_are_accounted_for(compared):
    def program(run):
        run.main.result(run.main.from_python())
        if run.number:
            extra = run.process("main.Process-1")
            extra.result(extra.from_python())

    assert fates(compared(program)) == {Fate.EQUAL, Fate.OTHER_PROCESS}


@pytest.mark.parametrize(
    ("racing_rank", "expected"),
    [
        (None, [(0, Symptom.COLLECTIVE), (1, Symptom.COLLECTIVE)]),
        (1, [(0, Symptom.RECEIVED), (1, Symptom.KERNEL)]),
    ],
)
def test_a_collective_is_blamed_only_if_every_rank_sent_the_same(compared, racing_rank, expected):
    def program(run):
        for rank in (0, 1):
            process = run.process(f"rank{rank}", rank)
            noise = run.number if rank == racing_rank else 0
            gradient = process.op("aten.index_add", process.from_python(), noise=noise)
            process.all_reduce(gradient, ranks=2, delivered=run.number)
            process.result(gradient)

    assert [(origin.rank, origin.symptom) for origin in compared(program).origins] == expected
