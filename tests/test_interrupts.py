"""Ctrl-C ends long work soon, and stays a KeyboardInterrupt inside a compiled loop or DuckDB."""

import gzip
import os
import signal
import threading
import time

import numpy as np
import pytest

import gpuanom
from gpuanom.core.stopping import raise_if_stopped, stoppable_map
from gpuanom.errors import InputError
from gpuanom.model.keys import KeyIndex
from gpuanom.neighbors.clusters.hierarchy import build_hierarchy
from gpuanom.sources import csv_plain, csv_reader
from gpuanom.sources.dataset import open_dataset

COUNT = 2_000_000


def adding_keys(rng):
    keys = rng.integers(1, 2**63, COUNT, np.uint64)
    return lambda: KeyIndex(keys)


def building_a_hierarchy(rng):
    order, repeats = rng.permutation(COUNT).astype(np.int32), np.ones(COUNT, np.int32)
    weights = np.arange(1.0, COUNT)
    return lambda: build_hierarchy(order[:-1], order[1:], weights, repeats, 5)


@pytest.mark.parametrize("prepare", [adding_keys, building_a_hierarchy])
def test_an_interrupt_is_not_turned_into_another_error(prepare, rng):
    work = prepare(rng)
    work()  # to compile it
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            while True:
                work()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize(("name", "encode"), [("a.csv", bytes), ("a.csv.gz", gzip.compress)])
@pytest.mark.parametrize("row", [b"1.5,2.5\n", b"1.5,two\n"])
def test_ctrl_c_ends_the_check_of_a_csv_file_at_its_next_block(row, name, encode, tmp_path, monkeypatch):
    pytest.importorskip("polars")  # Its handler of Ctrl-C keeps a wait without a timeout from being interrupted.
    (tmp_path / name).write_bytes(encode(b"a,b\n" + row * 1_000_000))
    blocks, read = [], csv_reader._Text.read

    def interrupted_read(text, size):
        blocks.append(read(text, size))
        if len(blocks) == 30:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.5)
        return blocks[-1]

    monkeypatch.setattr(csv_reader, "_BLOCK_BYTES", 1 << 17)
    monkeypatch.setattr(csv_plain, "_BLOCK_BYTES", 1 << 17)
    monkeypatch.setattr(csv_reader._Text, "read", interrupted_read)
    with pytest.raises(KeyboardInterrupt):
        open_dataset(tmp_path)
    assert len(blocks) == 30


def test_no_csv_file_is_read_on_the_thread_that_ctrl_c_interrupts(tmp_path, monkeypatch):
    """DuckDB would report the interrupt as a fault in the file."""
    threads, read = set(), csv_reader._Text.read
    monkeypatch.setattr(csv_reader._Text, "read", lambda *own: threads.add(threading.get_ident()) or read(*own))
    (tmp_path / "a.csv").write_text("code,load,size\n" + "007,1.5,2\nA1,2.5,3\n" * 50)
    (tmp_path / "b.csv").write_text("code,load,size\n" + "007,1.5,2\nA1,2.5,many\nA1,2.5,few\n" * 50)
    model = gpuanom.fit(tmp_path / "a.csv", threads=1)
    gpuanom.score(tmp_path / "a.csv", tmp_path / "out", model=model, threads=1)
    with pytest.raises(InputError, match="'size' holds the text"):
        gpuanom.score(tmp_path / "b.csv", tmp_path / "refused", model=model, threads=1)
    assert threads and threading.get_ident() not in threads


def test_a_failure_stops_the_other_calls_and_is_the_error_that_is_raised():
    has_started, steps = threading.Event(), []

    def work(item):
        if item == "fails":
            has_started.wait()
            raise ZeroDivisionError
        has_started.set()
        for step in range(1000):
            raise_if_stopped()
            steps.append(step)
            time.sleep(0.01)

    with pytest.raises(ZeroDivisionError):
        stoppable_map(work, ["fails", "long", "long"], 2)
    assert len(steps) < 1000
    raise_if_stopped()  # The caller's own work goes on.
