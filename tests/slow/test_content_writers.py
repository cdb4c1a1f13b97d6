"""Files whose writers start a process as they are imported, or vary only from one process to another."""

import os
import subprocess
import sys
from itertools import zip_longest

import numpy as np
import pytest

from detaudit.contents.parts import are_equal, shown_pair
from detaudit.contents.reading import parts_of

PLOTS = """
from matplotlib import rc_context
from matplotlib.figure import Figure

for folder, value in (("right", 0.5), ("wrong", 0.25)):
    figure = Figure(figsize=(2, 1))
    axes = figure.add_subplot(xticks=[], yticks=[], xlim=(0, 1), ylim=(0, 1), title="loss")
    axes.imshow([[0, 1]])
    axes.bar([0], [1], hatch="/")
    axes.scatter([0, 1], [0, 1], c=[0, 1])
    axes.plot([0, value], "o-")
    for kind in ("svg", "pdf", "eps"):
        figure.savefig(f"{folder}/plot.{kind}")
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(f"{folder}/truetype.pdf")
"""

MODELS = """
import torch
import torch.distributed.checkpoint

model = torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1, bias=False))
for folder, value in (("right", 0.5), ("wrong", 0.25)):
    torch.nn.init.constant_(model[0].weight, value)
    torch.jit.script(model).save(f"{folder}/script.pt")
    state = {**model.state_dict(), "more": torch.ones(int(4 * value))}
    torch.distributed.checkpoint.save(state, checkpoint_id=folder, no_dist=True)
"""


def written_twice(program, root):
    for run in ("1", "2"):
        for folder in ("right", "wrong"):
            (root / run / folder).mkdir(parents=True)
        environment = {**os.environ, "PYTHONHASHSEED": run, "SOURCE_DATE_EPOCH": f"{run}000000000"}
        subprocess.run([sys.executable, "-c", program], cwd=root / run, env=environment, check=True)


def first_difference(one, other):
    for a, b in zip_longest(parts_of(one), parts_of(other)):
        if a is None or b is None or not are_equal(a, b):
            return shown_pair(a, b)
    return None


def planted(root, name):
    first, second = root / "1/right" / name, root / "2/right" / name
    assert first.read_bytes() != second.read_bytes() and first_difference(first, second) is None
    return first_difference(first, root / "2/wrong" / name)


def test_the_plots_of_matplotlib(tmp_path):
    pytest.importorskip("matplotlib")
    written_twice(PLOTS, tmp_path)
    assert planted(tmp_path, "plot.svg")[0].startswith("line ")
    assert planted(tmp_path, "plot.eps")[0].startswith("line ")
    assert ", stream, line " in planted(tmp_path, "plot.pdf")[0]
    assert ", stream, " in planted(tmp_path, "truetype.pdf")[0]


@pytest.mark.needs("TorchScript")
@pytest.mark.long
def test_torchscript_and_a_distributed_checkpoint(tmp_path):
    written_twice(MODELS, tmp_path)
    assert planted(tmp_path, "script.pt") == ("0/weight[0, 0, 0]", "0.5", "0.25")
    assert planted(tmp_path, ".metadata")[0].startswith("state_dict_metadata/more/")
    shards = [tmp_path / folder / "__0_0.distcp" for folder in ("1/right", "2/wrong")]
    assert first_difference(*shards) == ("archive 1[0, 0, 0]", "0.5", "0.25")

    reading = "import sys, pathlib; from detaudit.contents.reading import parts_of\n"
    reading += "[list(parts_of(path)) for path in pathlib.Path('1/right').iterdir()]; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", reading], cwd=tmp_path, check=True)


def write_hdf5(path, run, value, unit="m"):
    h5py = pytest.importorskip("h5py")
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["names"] = ["a", "b"]
        file["loop"] = file["/"]
        file["link"] = h5py.SoftLink("/nowhere")
        file["nothing"] = h5py.Empty("f")
        file["records"] = np.zeros(2, [("a", "i4"), ("b", "S3")])
        scores = file.create_dataset("run/scores", data=[1, value], track_times=bool(run), chunks=(1 + run,))
        scores.attrs["unit"] = unit


def test_hdf5(tmp_path, monkeypatch):
    write_hdf5(tmp_path / "1/right/data", 0, 0.5)
    write_hdf5(tmp_path / "2/right/data", 1, 0.5)
    write_hdf5(tmp_path / "2/wrong/data", 1, 0.25)
    assert planted(tmp_path, "data") == ("run/scores[1]", "0.5", "0.25")

    first, other = tmp_path / "1/right/data", tmp_path / "other"
    write_hdf5(other, 0, 0.5, unit="s")
    assert first_difference(first, other) == ("run/scores, attribute unit", "m", "s")
    other.write_bytes(first.read_bytes()[:2000])
    assert next(parts_of(other)).name == "bytes from 0"

    # Without its library, a file is compared by its bytes.
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert first_difference(first, tmp_path / "2/wrong/data")[0] == "bytes from 0"
