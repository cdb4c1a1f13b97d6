"""The kinds of fault that need a device, each with its twin, and how the host's kinds reach a tensor on the device."""

import functools
from dataclasses import replace

from soak.faults import RANDOM, TORCH, Kind
from soak.source import fill

KERNEL = ("kernel",)
STREAM_RACE = ("stream-race",)

# These few kinds are what the series is for, so together they weigh as much as all of the host's.
WEIGHT = 3

GLOBAL_DRAW = "{v} = {v} + 0.1 * torch.randn(8, device=DEVICE)  #@here"
PRIVATE_DRAW = "{v} = {v} + 0.1 * torch.randn(8, device=DEVICE, generator=generator)  #@here"
SEEDED_DRAW = f"generator = torch.Generator(DEVICE).manual_seed(7)\n{PRIVATE_DRAW}"

# Large terms cancel in each bin, so what rounding leaves of them survives a cast to 16 bits.
TERMS = """
    terms = 3000 * torch.arange(2048, device=DEVICE).sin()
    terms = torch.cat([terms, -terms])
    bins = torch.arange(4096, device=DEVICE) % 8
    residue = SUM  #@here
    {v} = {v} + residue
"""
EMPTY_BINS = "torch.zeros(8, device=DEVICE)"

# In each of these, both uses see memory that was written, so the result depends on their order alone.
EARLY_RESULT = """
    shift = torch.zeros(8, device=DEVICE)
    aside = torch.cuda.Stream()
    aside.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(aside):
        shift.add_(0.2)
    $wait
    {v} = {v} + shift  #@here
    torch.cuda.current_stream().wait_stream(aside)
"""
IGNORED_EVENT = """
    shift = torch.zeros(8, device=DEVICE)
    aside = torch.cuda.Stream()
    aside.wait_stream(torch.cuda.current_stream())
    with aside:
        shift.add_(0.2)
        added = aside.record_event()
    $wait
    {v} = {v} + shift  #@here
    added.wait()
"""
EARLY_START = """
    base, shift = torch.zeros(8, device=DEVICE), torch.zeros(8, device=DEVICE)
    aside = torch.cuda.Stream()
    aside.wait_stream(torch.cuda.current_stream())
    base.add_(0.2)
    $wait
    with aside:
        shift.add_(base)  #@here
    aside.synchronize()
    {v} = {v} + shift
"""
EARLY_READ = """
    landing = torch.zeros(8).pin_memory()
    landing.copy_(torch.full((8,), 0.2, device=DEVICE), non_blocking=True)
    $wait
    shift = 1.5 * landing  #@here
    {v} = {v} + shift.to(DEVICE)
"""
EARLY_REUSE = """
    outbox = torch.full((8,), 0.2).pin_memory()
    shift = outbox.to(DEVICE, non_blocking=True)
    sent = torch.cuda.current_stream().record_event()
    $wait
    outbox.zero_()  #@here
    {v} = {v} + shift
"""


def device_kind(name: str, causes: tuple[str, ...], faulty: str, twin: str, shares: str | None = None) -> Kind:
    return Kind(name, causes, faulty, twin, shares, form="device", weight=WEIGHT, draws="device-draw")


def racy_sum(name: str, faulty: str, twin: str) -> Kind:
    return device_kind(name, KERNEL, TERMS.replace("SUM", faulty), TERMS.replace("SUM", twin))


def missing_wait(name: str, text: str, wait: str) -> Kind:
    return device_kind(name, STREAM_RACE, fill(text, wait=""), fill(text, wait=wait))


DEVICE_NEVER_SEEDED = Kind("device-never-seeded", RANDOM, "", "", TORCH, "seed", WEIGHT, draws="device-draw")
DEVICE_RESEEDED = device_kind(
    "device-reseeded", RANDOM, f"torch.cuda.seed()  #@here\n{GLOBAL_DRAW}", GLOBAL_DRAW, TORCH
)

DEVICE_KINDS = (
    DEVICE_NEVER_SEEDED,
    DEVICE_RESEEDED,
    device_kind(
        "device-private",
        RANDOM,
        f"generator = torch.Generator(DEVICE)  #@here\ngenerator.seed()  #@here\n{PRIVATE_DRAW}",
        SEEDED_DRAW,
    ),
    # The twin has the same kernel, but whole numbers add up alike in any order.
    racy_sum(
        "index-add", f"{EMPTY_BINS}.index_add_(0, bins, terms)", f"{EMPTY_BINS}.index_add_(0, bins, terms.round())"
    ),
    racy_sum("scatter-add", f"{EMPTY_BINS}.scatter_add(0, bins, terms)", "terms.view(-1, 8).sum(0)"),
    missing_wait("early-result", EARLY_RESULT, "torch.cuda.current_stream().wait_stream(aside)"),
    missing_wait("ignored-event", IGNORED_EVENT, "torch.cuda.current_stream().wait_event(added)"),
    missing_wait("early-start", EARLY_START, "aside.wait_stream(torch.cuda.current_stream())"),
    missing_wait("early-read", EARLY_READ, "torch.cuda.current_stream().synchronize()"),
    missing_wait("early-reuse", EARLY_REUSE, "sent.synchronize()"),
)

# These make no tensor on the host, so they act on a device's tensor as they are.
HOSTLESS = {"random-global", "clock-scalar", "process-id", "thread-draws", "set-ops", "set-layers"}
# A capture allows no copy from pageable memory, no wait by the host and no seeding.
CAPTURABLE = HOSTLESS | {"index-add", "scatter-add"}
# The ids of two runs are close, and a cast to 16 bits can erase so small a difference.
NEEDS_FLOAT32 = {"process-id"}


@functools.cache
def for_device(kind: Kind) -> Kind:
    """The kind for a tensor on the device: noise that needs the host is made there, and copied over."""
    if kind.form != "tensor" or kind.name in HOSTLESS:
        return kind

    def copied(text: str) -> str:
        made = fill(text).replace("{v}", "noise")
        return text and f"noise = torch.zeros(8)\n{made}\n{{v}} = {{v}} + noise.to(DEVICE)"

    return replace(kind, faulty=copied(kind.faulty), twin=copied(kind.twin))
