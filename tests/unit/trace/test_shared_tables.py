"""Traces share their sites only as far as they are the same."""

from built_traces import build_runs

from detaudit.trace.reader import open_run


def sites_of(folder, second_line):
    def program(run):
        run.main.save(run.main.from_python(0), 0, second_line if run.number else "save(state)")

    traces = [open_run(run)["main"] for run in build_runs(folder, program)]
    return [[event.site for event in trace.events()][-1] for trace in traces]


def test_runs_of_one_program_have_the_very_same_sites(tmp_path):
    first, second = sites_of(tmp_path, "save(state)")
    assert first is second


def test_a_site_is_not_shared_if_only_its_frame_differs(tmp_path):
    first, second = sites_of(tmp_path, "save(other)")
    assert (first.frame.source, second.frame.source) == ("save(state)", "save(other)")
