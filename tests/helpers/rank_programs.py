"""Audits a program's `main(rank)` on gloo ("cpu"), the test accelerator ("toy", "toy-early") or NCCL ("cuda")."""

from support import script

START = """
    import ranks, torch.distributed as dist, torch.distributed._functional_collectives as functional
    (device, _, early), faults = sys.argv[1].partition("-"), sys.argv[2:]
"""
END = """
    if __name__ == "__main__":
        ranks.launch(main, device, late=not early)
"""


def audit(folder, program, device, *faults, **options):
    if device != "cuda":
        options |= {"preloaded": True, "dynamo": True, "CUDA_VISIBLE_DEVICES": ""}
    return script(folder, START + program + END, device, *faults, **options)


def assert_whole_pass(answer):
    assert (answer.status, answer.report["remarks"], answer.report["coverage"]["not_compared"]) == (0, [], []), answer


def assert_proven(answer, expected, *fields):
    assert sorted(answer.brief(*fields)) == sorted(expected), answer
    assert answer.report["explained"] and all(finding["confirmed"] for finding in answer.findings), answer
