"""Audits a program's `main(rank)` on gloo ("cpu") or NCCL ("cuda"). `ranks.count` says how many ranks there are."""

from device_programs import timing
from support import script

START = """
    import ranks, torch.distributed as dist, torch.distributed._functional_collectives as functional
    device, faults = sys.argv[1], sys.argv[2:]
"""
END = """
    if __name__ == "__main__":
        ranks.launch(main, device)
"""


def audit(folder, program, device, *faults, late=None, **options):
    """Returns the program's path and the answer. `options` are those of `support.script`."""
    options = {"preloaded": True, "dynamo": True, **timing(late), **options}
    if device == "cpu":
        options["CUDA_VISIBLE_DEVICES"] = ""
    return script(folder, START + program + END, device, *faults, **options)


def assert_whole_pass(answer):
    assert (answer.status, answer.report["remarks"], answer.report["coverage"]["not_compared"]) == (0, [], []), answer


def assert_proven(answer, expected, *fields):
    assert sorted(answer.brief(*fields)) == sorted(expected), answer
    assert answer.report["explained"] and all(finding["confirmed"] for finding in answer.findings), answer
