import threading

import numpy as np
import pytest

from gpuanom.core.threads import parallel_map, pipelined, prefetched, thread_count, thread_limit


def test_the_launcher_holds_arguments_to_the_signature(gpu, launched):
    defines = dict(T=np.dtype("f4"), ORDER=1, GUARD=False, SINGLE=False, ROWS=32, THREADS=32, CUTS=0, SPILL=False)
    kernel = gpu.kernel("forest/linked.cu", "score_linked", **defines)
    wide, strided, on_host = gpu.xp.zeros(4), gpu.xp.zeros(8, "f4")[::2], np.zeros(4, "f4")
    for X, message in [(wide, "needs float32"), (strided, "contiguous"), (on_host, "on the device")]:
        with pytest.raises(TypeError, match=message):
            kernel(1, 32, X, *[0] * 11)
    assert not launched


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_comes_back_whole_from_the_work_that_was_queued(gpu, order):
    values = np.asarray(np.arange(3_000_003, dtype="i4").reshape(-1, 3), order=order)
    with gpu.own_stream():
        np.testing.assert_array_equal(gpu.get(gpu.put(values) + 1), values + 1, strict=True)


def test_nested_parallel_calls_finish_in_order():
    assert parallel_map(lambda i: sum(parallel_map(lambda j: i * j, range(5))), range(9)) == list(range(0, 90, 10))
    assert list(pipelined(abs, prefetched(range(-9, 0)), 3)) == list(range(9, 0, -1))


def test_an_error_on_any_thread_reaches_the_caller():
    for bad in range(6):
        with pytest.raises(ZeroDivisionError):
            parallel_map(lambda item, bad=bad: 1 / (item - bad), range(6))


def test_a_limit_of_one_stays_on_the_callers_thread():
    with thread_limit(1), thread_limit(None):
        assert thread_count() == 1
        assert set(parallel_map(lambda _: threading.get_ident(), range(50))) == {threading.get_ident()}
