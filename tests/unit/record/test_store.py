import os

import pytest
import torch

from detaudit.record.store import Store
from detaudit.record.values.host import same_bits
from detaudit.record.values.stored import TableWriter, read_table, store_tensor
from detaudit.trace.writer import TraceWriteError

TENSORS = [
    torch.tensor([[1.5, float("nan")], [-0.0, 2.0]]),
    torch.tensor([True, False, True]),
    torch.tensor(1 + 2j),
    torch.ones(3, dtype=torch.bfloat16),
    torch.ones(0, 2),
    torch.eye(3).to_sparse(),
]


def test_tensors_come_back_bit_for_bit_in_another_run(tmp_path):
    first_run = Store(tmp_path)
    first_run.put(7, [store_tensor(first_run, tensor) for tensor in TENSORS])
    first_run.close()
    for stored, tensor in zip(Store(tmp_path).get(7), TENSORS, strict=True):
        assert stored.load().layout == tensor.layout
        assert same_bits(stored.load(), tensor)
        assert stored.block.offset % 64 == 0
    assert Store(tmp_path).get(8) is None


def test_a_write_to_a_loaded_tensor_leaves_the_stored_one_alone(tmp_path):
    store = Store(tmp_path)
    stored = store_tensor(store, torch.ones(2))
    store.close()
    stored.load().zero_()
    assert stored.load().tolist() == [1, 1]


def test_a_table_writes_equal_tensors_once_and_frees_the_table_before_it(tmp_path):
    for value in (1.0, 2.0):
        writer = TableWriter(Store(tmp_path))
        writer.add("call", "input", torch.full((16,), value))
        writer.add("call", "output", torch.full((16,), value))
        writer.close()
    row = read_table(Store(tmp_path))["call"]
    assert row["output"].load().tolist() == [2.0] * 16
    assert os.path.getsize(row["output"].block.path) == 64


def test_a_forked_process_leaves_the_buffered_records_to_its_parent(tmp_path, monkeypatch):
    store = Store(tmp_path)
    store.add_record("parent's", at_once=False)
    monkeypatch.setattr(os, "getpid", lambda: 0)
    store.add_record("child's", at_once=True)
    assert list(store.records()) == ["child's"]
    store.close()
    assert list(store.records()) == ["child's"]


def test_half_a_record_is_left_out(tmp_path):
    store = Store(tmp_path)
    store.add_record("whole", at_once=False)
    store.add_record("cut short", at_once=False)
    store.close()
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-4])
    assert list(store.records()) == ["whole"]


def test_a_failed_write_names_the_folder(tmp_path):
    with pytest.raises(TraceWriteError, match=r"cannot write a value in .*gone"):
        store_tensor(Store(tmp_path / "gone"), torch.ones(1))
