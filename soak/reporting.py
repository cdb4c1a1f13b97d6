"""Chooses and writes out how a program reports: the part of it that only NumPy, files and the shell take part in."""

import random
from collections.abc import Container
from dataclasses import dataclass

from soak.reporters import COLUMNS, FOLDERS, REPORTERS, ROWS, SHELL_STEPS, Part
from soak.source import fill, when

SHELL_SHARE = 0.3

REPORT = """
    def report(scores):
        began = time.perf_counter()
        $folder
        os.makedirs(out, exist_ok=True)
        $site
        $show
        $shell
        print("results are in", out)
"""

SHELL = """
    np.savetxt(f"{out}/scores.txt", scores)
    $site
    $step
"""


@dataclass(frozen=True)
class Reporting:
    reporter: str
    folder: str
    shell: str | None
    result_column: str
    label_column: str
    appends: bool  # whether a log is added to, or begun anew

    def __str__(self) -> str:
        words = [f"report:{self.reporter}", f"folder:{self.folder}", self.shell and f"shell:{self.shell}"]
        return " ".join(word for word in words if word)

    @property
    def labels(self) -> tuple[str, ...]:
        of_shell = SHELL_STEPS[self.shell].labels if self.shell else ()
        return (*REPORTERS[self.reporter].labels, *FOLDERS[self.folder].labels, *of_shell)

    def definition(self, scores_site: str, shell_site: str) -> str:
        """The function `report`, with the given code at the places where a fault may sit."""
        show = fill(REPORTERS[self.reporter].code, rows=ROWS)
        show = show.replace("RESULT", self.result_column).replace("LABEL", self.label_column)
        show = show.replace("MODE", "a" if self.appends else "w")
        command = SHELL_STEPS[self.shell].code if self.shell else ""
        step = f'subprocess.run("{command}", shell=True, cwd=out, check=True)'
        shell = when(self.shell, SHELL, site=shell_site, step=step)
        return fill(REPORT, folder=f"out = {FOLDERS[self.folder].code}", site=scores_site, show=show, shell=shell)


def choose_reporting(dice: random.Random, *, without: Container[str], appends: bool) -> Reporting:
    result_column, label_column = dice.choice(COLUMNS)
    return Reporting(
        reporter=pick(dice, {name: part for name, part in REPORTERS.items() if name not in without}),
        folder=pick(dice, FOLDERS),
        shell=pick(dice, SHELL_STEPS) if dice.random() < SHELL_SHARE else None,
        result_column=result_column,
        label_column=label_column,
        appends=appends,
    )


def pick(dice: random.Random, parts: dict[str, Part]) -> str:
    return dice.choices(list(parts), [part.weight for part in parts.values()])[0]
