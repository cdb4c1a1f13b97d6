"""Plots and TensorBoard's event files."""

import time

import numpy as np
import pytest


@pytest.fixture(scope="module")
def summaries():
    pytest.importorskip("tensorboard")
    return pytest.importorskip("torch.utils.tensorboard")


def written_by(summaries, log):
    def write(path, run, value):
        folder = path.with_suffix(".logs")
        with summaries.SummaryWriter(folder) as writer:
            log(writer, run, value)
        (file,) = folder.iterdir()
        file.rename(path)

    return write


@pytest.mark.parametrize("new_style", [False, True])
def test_wall_times_are_no_content(planted, summaries, new_style):
    def log(writer, run, value):
        writer.add_histogram("weights", np.arange(5), 1, walltime=1 + run)
        writer.add_text("note", "hello", 2)
        writer.add_scalar("loss", value, 4, new_style=new_style)

    assert planted(written_by(summaries, log)) == ("loss at step 4", "0.5", "0.25")


def test_the_step_and_the_tag_count(difference, summaries):
    write = written_by(summaries, lambda writer, run, place: writer.add_scalar(place[0], 1, place[1]))
    for other in (("loss", 2), ("lr", 1)):
        assert difference(lambda path, place: write(path, 0, place), ("loss", 1), other)[0] == "loss at step 1"


def test_the_start_of_a_session_is_no_content(planted, summaries):
    from tensorboard.plugins.hparams import summary_v2

    def log(writer, run, value):
        settings = {"lr": value, "optimizer": "sgd", "depth": 2}
        writer.file_writer.add_summary(summary_v2.hparams_pb(settings, "trial", start_time_secs=time.time() + run))

    where, *versions = planted(written_by(summaries, log))
    assert where.endswith("session start, lr") and versions == ["0.5", "0.25"]


def test_png(planted):
    image = pytest.importorskip("PIL.Image")
    plugin = pytest.importorskip("PIL.PngImagePlugin")

    def write(path, run, value):
        info = plugin.PngInfo()
        info.add_text("Creation Time", f"202{run}")
        info.add(b"tIME", bytes([7, 228, 1, 1, 0, 0, run]))
        pixels = np.zeros((5, 5, 3), np.uint8)
        pixels[3, 2] = 100 * value
        image.fromarray(pixels).save(path, "png", pnginfo=info, compress_level=1 + 8 * run)

    assert planted(write)[0] == "pixels, row 3"
