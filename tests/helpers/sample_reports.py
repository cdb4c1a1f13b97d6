"""Reports of every verdict, written out as data, for the tests of the formats and the gate."""

import dataclasses
from dataclasses import replace
from enum import Enum

from detaudit.causes.table import Cause
from detaudit.report.model import (
    Attack,
    Change,
    Coverage,
    Evidence,
    Failure,
    Finding,
    FixTrial,
    Growth,
    Layer,
    Proof,
    Related,
    Report,
    Result,
    Status,
    Stretch,
    Verdict,
)
from detaudit.terms import Edit, Fix, Frame, Phase, Size, SizeKind, Tolerance

HOSTILE = "<lambda> ]]> a|b `t` ``u *v* [bold]x[/] :key: 5%0A &amp; \"'</script><img src=x>"
HOSTILE += "\n::error::no ##[error]\x1b[2J\x00\udcff"
ENVIRONMENT = {"detaudit": "0.1.0", "python": "3.11.7", "torch": "2.13.0", "device": "cpu", "threads": "2", "seed": "0"}
ROUNDING = Size(
    tensor="f32[512,128]", kind=SizeKind.ROUNDING, elements=65536, differing=2031, max_abs=4.8e-7, max_rel=2.1e-6,
    max_ulp=18, grid=tuple(tuple((x * y % 7) / 20 * (2 < y < 9) for x in range(16)) for y in range(12)),
)  # fmt: skip
GROSS = Size(
    tensor="f32[8,3,32,32]", kind=SizeKind.GROSS, elements=24576, differing=10080, max_abs=0.0627, max_rel=1.9,
    max_ulp=2_013_265_920,
)  # fmt: skip
SEEDING = Fix(
    summary="seed NumPy's generator before the first draw",
    verified=True,
    edits=(Edit(where="train.py, before line 12", code="import numpy as np\nnp.random.seed(0)"),),
)
RACE = Finding(
    evidence=Evidence.OBSERVED,
    cause=Cause.KERNEL,
    headline="`index_put_` gave different outputs for identical inputs",
    why="threads add the rows that share an index in no fixed order, and rounding depends on that order",
    confirmed=True,
    module="blocks.4.pool",
    module_type="Pool",
    modules=("blocks.4.pool",),
    phase=Phase.FORWARD,
    step=2,
    op="aten.index_put",
    arguments=("f32[512,128]", "[i64[4096]]", "f32[4096,128]", "accumulate=True"),
    file="models/net.py",
    line=48,
    source="        pooled.index_put_((rows,), messages, accumulate=True)",
    stack=(
        Frame(file="train.py", line=31, function="main", source="loss = model(batch)"),
        Frame(file="/lib/torch/nn/module.py", line=1790, function="_call_impl", user=False),
        Frame(file="models/net.py", line=48, function="forward", source="pooled.index_put_((rows,), messages)"),
    ),
    size=ROUNDING,
    fix=Fix(summary="use `index_add_`, which sums in a fixed order", device="cpu"),
    repro="repro/index_put.py",
)
NOISE = Finding(
    evidence=Evidence.OBSERVED,
    cause=Cause.RANDOM_STATE,
    headline="NumPy's global generator was used before it was seeded",
    phase=Phase.DATA,
    step=2,
    rank=1,
    file="train.py",
    line=12,
    source="noise = np.random.rand(8)",
    related=(Related(label="seeded only here", frame=Frame(file="train.py", line=104, source="np.random.seed(0)")),),
    notes=("4 of 4 repeats differ from run 1",),
    fix=SEEDING,
)
FORECAST = Finding(
    evidence=Evidence.PREDICTED,
    cause=Cause.KERNEL,
    headline="`upsample_bilinear2d_backward` is expected to vary on CUDA",
    module="up.0",
    module_type="Upsample",
    modules=tuple(f"up.{index}" for index in range(8)),
    phase=Phase.BACKWARD,
    op="aten.upsample_bilinear2d_backward",
    fix=Fix(summary="use `detaudit.fixes.interpolate`", device="cuda"),
)
ALLOWED = replace(RACE, allowed=True, allowed_reason="known race, harmless here")


def _layers():
    names = [(f"blocks.{i}.{n}", kind) for i in range(8) for n, kind in (("conv", "Conv2d"), ("pool", "Pool"))]
    names.append(("", "Net"))
    start = names.index(("blocks.4.pool", "Pool"))
    for phase, order in ((Phase.FORWARD, names), (Phase.BACKWARD, names[::-1])):
        for index, (module, kind) in enumerate(order):
            layer = Layer(module=module, module_type=kind, phase=phase, status=Status.IDENTICAL, tensor="f32[512,128]")
            if phase is Phase.FORWARD and index < start:
                yield replace(layer, history=(Stretch(first=3, last=19, status=Status.INHERITED),))
                continue
            status = Status.ORIGIN if phase is Phase.FORWARD and index == start else Status.INHERITED
            history = (Stretch(first=2, last=2, status=status), Stretch(first=3, last=19, status=Status.INHERITED))
            yield replace(layer, status=status, runs_differing=3, size=ROUNDING, history=history)


PASSED = Report(
    verdict=Verdict.IDENTICAL,
    runs=5,
    name="steady.py",
    agreement=((1, 2, 3, 4, 5),),
    coverage=Coverage(loop="backward", steps=1, module_calls=34, results=9, phases_not_reached=(Phase.OPTIMIZER,)),
    environment=ENVIRONMENT,
    timings={"total": 1.5},
)
DIVERGED = Report(
    verdict=Verdict.DIVERGED,
    runs=5,
    explained=True,
    name="train.py",
    findings=(RACE, NOISE),
    layers=tuple(_layers()),
    first_step=2,
    results=(
        Result(role="output", name="['logits']", step=2, size=ROUNDING),
        Result(role="gradient", name="x", step=2),
    ),
    growth=tuple(
        Growth(step=step, role=role, max_abs=start * 1.8 ** (step - 2), fraction=step / 20)
        for role, start in (("output", 4.8e-7), ("gradient", 3e-9))
        for step in range(2, 20)
    ),
    agreement=((1, 3), (2,), (4,), (5,)),
    attack=Attack(method="pgd", gradient_step=2, input_step=7, final=GROSS),
    proof=Proof(held=2, runs=5, identical=5, rounds=2, max_rounds=8),
    fix_trial=FixTrial(
        verified=True, runs=5, remedies=(SEEDING,), rejected=("one thread: the runs still differ",), slowdown=1.04,
        values_changed=False,
    ),
    coverage=Coverage(loop="attack", steps=20, ops=18440, not_compared=("output['cache'] (Handle)",)),
    environment=ENVIRONMENT,
    changes=(Change(name="OMP_NUM_THREADS", first=None, second="2"),),
    remarks=("allow entry 2 (op `scatter_add`) matched no finding",),
    timings={"total": 12.5},
)  # fmt: skip
TOLERATED = replace(
    PASSED,
    verdict=Verdict.TOLERATED,
    name="sampler.py",
    explained=True,
    findings=(ALLOWED,),
    agreement=(),
    proof=Proof(held=1, runs=5, identical=5, rounds=1, max_rounds=8),
    tolerance=Tolerance(atol=1e-5),
    results=(Result(role="output", name="", step=0, size=ROUNDING, tolerated=True),),
)
AT_RISK = replace(PASSED, verdict=Verdict.AT_RISK, name="decoder.py", findings=(FORECAST,), forecast="cuda")
INCONCLUSIVE = Report(
    verdict=Verdict.INCONCLUSIVE,
    runs=5,
    name="broken.py",
    failure=Failure(
        message="run 1 raised ValueError: no such split",
        details='Traceback (most recent call last):\n  File "broken.py", line 3\nValueError: no such split\n',
    ),
)


def _deep_model():
    """One origin as a Hugging Face Trainer gives it: long names, every block hit, a deep stack and file caveats."""
    blocks = [f"base_model.model.bert.encoder.layer.{index}" for index in range(24)]
    hit = [f"{block}.attention.output.LayerNorm" for block in blocks]
    parts = ("attention.self.query", "attention.self.key", "attention.output.LayerNorm", "intermediate.dense")
    layers = [
        Layer(module=name, module_type="LayerNorm" if name in hit else "Linear", phase=phase, size=ROUNDING,
              status=Status.ORIGIN if name in hit and phase is Phase.BACKWARD else Status.INHERITED, runs_differing=2)
        for phase in (Phase.FORWARD, Phase.BACKWARD)
        for name in (f"{block}.{part}" for block in blocks for part in parts)
    ]  # fmt: skip
    library = [Frame(file="/lib/transformers/trainer.py", line=n, function="train", user=False) for n in range(30)]
    own = [Frame(file="train.py", line=line, function="main") for line in (80, 61, 44)]
    finding = replace(
        RACE,
        headline="`hardshrink_backward` gave different outputs for identical inputs",
        why="It is not among the ops known to vary on this device; most that do combine values in no fixed order.",
        module=hit[0],
        module_type="LayerNorm",
        modules=tuple(hit),
        phase=Phase.BACKWARD,
        stack=(*own, *library, RACE.stack[-1]),
        notes=("`torch.use_deterministic_algorithms(True)` switches it to a kernel that repeats",),
        fix=Fix(
            summary="Try `torch.use_deterministic_algorithms(True)`. `--repro DIR` writes a script for a bug report.",
            device="cpu",
        ),
        repro=None,
    )
    files = ", ".join(f"checkpoints/checkpoint-2/{name}" for name in ("model.safetensors", "optimizer.pt", "rng.pth"))
    return replace(
        DIVERGED,
        name="train.py --model_name_or_path bert-large-uncased --per_device_train_batch_size 4 --output_dir out",
        findings=(finding,),
        layers=tuple(layers),
        results=tuple(Result(role="gradient", name=f"{name}.weight", step=2) for name in hit),
        attack=None,
        proof=replace(DIVERGED.proof, held=1),
        fix_trial=None,
        coverage=Coverage(steps=4, ops=3609, fresh=True, not_compared=("12 outputs that nothing used",)),
        changes=(),
        remarks=(
            f"later runs read what earlier ones wrote ({files} and 11 more), since files were not put back",
            f"the program changed {files} and 14 more; the originals of 17 files are kept in "
            "/home/ada/.local/state/detaudit/originals/2026-01-02-030405-5f5782",
            "the program was stopped after step 4; what it does later was not audited",
        ),
    )


DEEP = _deep_model()
ALL = (DIVERGED, PASSED, TOLERATED, AT_RISK, INCONCLUSIVE)


def with_text(value, text=HOSTILE):
    """A copy in which every string that could come from a user is `text`."""
    if isinstance(value, Enum):
        return value
    if isinstance(value, str):
        return text
    if isinstance(value, tuple):
        return tuple(with_text(item, text) for item in value)
    if isinstance(value, dict):
        return {text: with_text(next(iter(value.values()), None), text) or 0.0} | value if value else value
    if dataclasses.is_dataclass(value):
        return replace(value, **{name: with_text(item, text) for name, item in vars(value).items()})
    return value
