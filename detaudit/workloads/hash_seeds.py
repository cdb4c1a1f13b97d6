"""Chooses hash seeds under which the small sets of a first run have another order.

Left to chance, a set of two strings has the same order in every second pair of runs. So the first run notes the sets
that it iterates over. For each candidate seed, a bare interpreter hashes their members, which predicts their order.

A set is *visible* if its order may show in a result, as that of the user's own sets may. It is *unmoved* if no run has
reordered it yet. `diagnose/follower.py` gives each later run its seed, through `with_chosen_seed`.
"""

import functools
import itertools
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from detaudit.trace.names import HASH_SEED_VARIABLE, is_fixed_hash_seed
from detaudit.trace.plan import ChosenSeed, Hold, HoldKind, Run
from detaudit.trace.walks import SetWalk, read_walks, walks_file
from detaudit.written.record import Written

# The search sets fixed seeds of its own, which are all below this.
LOWEST_CHOSEN_SEED = 2**16
# Each try starts a bare interpreter, which takes some milliseconds.
TRIES_FOR_VISIBLE_SETS = 64
TRIES_FOR_OTHER_SETS = 12
# Files of more bytes than this are not searched for the members of a set.
_LARGEST_LISTING = 1 << 17
_MOST_FILES = 100
_PRINT_HASHES = "print(*map(hash, eval(input())))"


class _Score(NamedTuple):
    """How many sets a seed reorders. The fields are in the order of their importance."""

    visible_and_unmoved: int
    visible: int
    # A tie between two members, as in `max`, comes out otherwise only if those two change places.
    visible_pairs: int
    unmoved: int
    all: int


def with_chosen_seed(run: Run) -> Run:
    """Give a later run of a round a seed that reorders the first run's sets, unless a seed is set or held."""
    is_first_run = run.number == 0
    is_held = bool(run.plan.holds_of(HoldKind.HASH_SEED))
    if is_first_run or is_held or run.plan.chosen_seed or is_fixed_hash_seed(os.environ):
        return run
    seeds = _unused_seeds(run.store)
    number = _best_seed(read_walks(run.store, 0), unmoved_sets(run.store, run.number), seeds)
    if number is None:
        return run
    seeds.remove(number)
    seeds.append(_random_seed())
    chosen = ChosenSeed(number, shown=os.environ.get(HASH_SEED_VARIABLE))
    return replace(run, plan=replace(run.plan, chosen_seed=chosen))


def seed_for_first_run(run: Run) -> int | None:
    """Return a random seed for a program's first run, which a later run can have too. A set or held one stays."""
    is_held = any(hold not in run.added for hold in run.plan.holds_of(HoldKind.HASH_SEED))
    if not run.keeps or not run.plan.owns_process or is_held or is_fixed_hash_seed(os.environ):
        return None
    return _random_seed()


def with_first_seed(run: Run, number: int | None) -> Run:
    """Give a first run its seed, and a later run the same one if a hold on the hash seed has been added."""
    hold = Hold(HoldKind.HASH_SEED)
    repeats_first_run = hold in run.plan.holds and hold in run.added
    if number is None or (run.number and not repeats_first_run):
        return run
    chosen = ChosenSeed(number, shown=os.environ.get(HASH_SEED_VARIABLE), is_inherited=False)
    return replace(run, plan=replace(run.plan, holds=run.plan.holds - {hold}, chosen_seed=chosen))


@functools.lru_cache(maxsize=1)
def _unused_seeds(store: str) -> list[int]:
    """Return the candidates of the round with this store. Its runs share them, so that each is tried only once."""
    return [_random_seed() for _ in range(TRIES_FOR_VISIBLE_SETS)]


def _random_seed() -> int:
    return LOWEST_CHOSEN_SEED + secrets.randbits(31)


def mark_listed_sets_visible(store: str, written: Written) -> None:
    """Mark a library's set as visible if the first run has printed or written its members in a row."""
    walks = read_walks(store, 0)
    if all(walk.may_show for walk in walks):
        return
    files = [left.content for left in written.files.values() if left.content]
    small = [file for file in files if file.stat().st_size <= _LARGEST_LISTING][:_MOST_FILES]
    texts = [*(line.text for line in written.lines), *(file.read_text(errors="replace") for file in small)]
    output = " ".join(texts)
    listed = (walk._replace(may_show=walk.may_show or _is_listed(walk, output)) for walk in walks)
    walks_file(store, 0).write_bytes(b"".join(walk.encoded() for walk in listed))


def _is_listed(walk: SetWalk, output: str) -> bool:
    """Return whether the output has the words of the set's members in their order, with no other word between."""
    words = re.findall(r"\w+", " ".join(walk.members))
    if len(words) < 2 or not all(word in output for word in words):
        return False
    # A pattern that begins with plain text is searched for fastest, so the test for the word's start comes after it.
    first = rf"{words[0]}(?<!\w{words[0]})"
    return re.search(r"\W+".join([first, *words[1:]]) + r"\b", output) is not None


def seed_against(store: Path, candidates: Iterable[int]) -> int | None:
    """Return the candidate seed that best reorders the sets of a round's first run, if that has walked any."""
    return _best_seed(read_walks(store, 0), [], candidates)


def unmoved_sets(store: str | Path, runs: int) -> list[SetWalk]:
    """Return the first run's sets that later runs have walked too, and that began with the same member each time."""
    firsts: dict[object, set[str]] = {}
    for number in range(1, runs):
        for walk in read_walks(store, number):
            firsts.setdefault(walk.key, set()).add(walk.members[0])
    return [walk for walk in read_walks(store, 0) if firsts.get(walk.key) == {walk.members[0]}]


def _best_seed(walks: Sequence[SetWalk], unmoved: Sequence[SetWalk], seeds: Iterable[int]) -> int | None:
    """Return the seed that reorders the most sets.

    Visible sets count most. Among those and among the others, the unmoved ones come first.
    """
    if not walks:
        return None
    visible = [walk for walk in walks if walk.may_show]
    python = (visible or walks)[0].python or sys.executable
    texts = tuple(dict.fromkeys(itertools.chain.from_iterable(walk.members for walk in walks)))
    all_pairs = sum(_pairs(walk) for walk in visible)
    scores: dict[int, _Score] = {}
    for seed in itertools.islice(seeds, TRIES_FOR_VISIBLE_SETS):
        hashes = _hashes(python, texts, seed)
        if not hashes:
            break
        scores[seed] = _Score(
            visible_and_unmoved=_count_reordered([walk for walk in visible if walk in unmoved], hashes),
            visible=_count_reordered(visible, hashes),
            visible_pairs=sum(_swapped_pairs(walk, hashes) for walk in visible),
            unmoved=_count_reordered(unmoved, hashes),
            all=_count_reordered(walks, hashes),
        )
        best = max(scores.values())
        is_perfect = best.all == len(walks) and best.visible_pairs == all_pairs
        is_good_enough = best.visible == len(visible) and len(scores) >= TRIES_FOR_OTHER_SETS
        if is_perfect or is_good_enough:
            break
    return max(scores, key=scores.__getitem__, default=None)


def _count_reordered(walks: Sequence[SetWalk], hashes: dict[str, int]) -> int:
    return len([walk for walk in walks if _begins_otherwise(walk, hashes)])


def _begins_otherwise(walk: SetWalk, hashes: dict[str, int]) -> bool:
    """Return whether the set would surely begin with another member under these hashes.

    A set is walked in the order of its slots. If two members want one slot, the outcome depends on how it was filled.
    """
    first, *others = (hashes[text] % walk.slots for text in walk.members)
    return first not in others and min(others) < first


def _swapped_pairs(walk: SetWalk, hashes: dict[str, int]) -> int:
    slots = [hashes[text] % walk.slots for text in walk.members]
    return sum(1 for earlier, later in itertools.combinations(slots, 2) if earlier > later)


def _pairs(walk: SetWalk) -> int:
    return len(walk.members) * (len(walk.members) - 1) // 2


@functools.lru_cache(maxsize=2 * TRIES_FOR_VISIBLE_SETS)
def _hashes(python: str, texts: tuple[str, ...], seed: int) -> dict[str, int]:
    """Return that interpreter's hash of each text under the seed, or nothing if it cannot be started from here."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONINSPECT"}
    environment[HASH_SEED_VARIABLE] = str(seed)
    try:
        done = subprocess.run(
            [python, "-S", "-c", _PRINT_HASHES], input=ascii(texts).encode(), env=environment, capture_output=True
        )
        return dict(zip(texts, map(int, done.stdout.split()), strict=True))
    except (OSError, ValueError):
        return {}
