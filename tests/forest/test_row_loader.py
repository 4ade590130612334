"""The GPU's row loader gives the CPU's bits, with FP64 instructions and without."""

import re

import numpy as np
import pytest

from gpuanom import IsolationForest
from gpuanom.device import kernels
from gpuanom.forest.scaling import scale_rows, scaling_table, single_precision_table

ROWS = 256
SOURCE = """
extern "C" __global__ void load(const float* X, long long n, int width, const double* table, float* tiles,
                                float* excess, bool* in_single) {
  float* tile = tiles + blockIdx.x * ROWS * width, unused;
  load_tile(X, n, width, table, tile, excess + blockIdx.x * ROWS);
  int first = (blockIdx.x * ROWS + threadIdx.x) * width;
  for (int i = 0; i < width; i++)
    in_single[first + i] = load_in_single(X[first + i], ((const Scaling*)table)[i].single, &unused);
}"""


def load(gpu, X, table, single):
    """The scaled rows, each row's excess over the fences, and which cells single precision can serve."""
    defines = {"T": "float", "ROWS": ROWS, "THREADS": ROWS, "ORDER": 1, "GUARD": 1, "SINGLE": int(single)}
    source = "".join(f"#define {name} {value}\n" for name, value in defines.items())
    launch = gpu._compile(source + kernels._inlined("forest/rows.cuh") + SOURCE, "load")
    both = gpu.put(np.hstack([table, single_precision_table(table).view("f8")]))
    out = gpu.xp.empty((len(X) // ROWS, X.shape[1], ROWS), "f4"), gpu.xp.empty(len(X), "f4"), gpu.xp.empty(X.shape, "?")
    launch(len(X) // ROWS, ROWS, (gpu.put(X), np.int64(len(X)), np.int32(X.shape[1]), both, *out), 0)
    tiles, excess, in_single = (array.get() for array in out)
    return tiles.transpose(0, 2, 1).reshape(X.shape), excess, in_single


def any_floats(rng, *shape):
    return rng.integers(0, 2**32, shape, "u4").view("f4")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(8))
def test_any_cell_and_any_center(gpu, seed):
    rng, width = np.random.default_rng(seed), 1 if seed % 2 else 48
    for _ in range(48 // width):
        # A center lies midway between two floats, which may be of very different sizes.
        sizes = 2.0 ** np.where(rng.random(width) < 0.5, rng.uniform(-149, 126, width), rng.uniform(-20, 20, width))
        others = sizes * rng.choice([1, -1, 0], width) * 2.0 ** -rng.exponential(6, width)
        centers = (sizes.astype("f4").astype("f8") + others.astype("f4")) / 2 * (rng.random(width) < 0.9)
        spreads = sizes * 2.0 ** rng.uniform(-26, 26, width)
        fences = spreads * rng.choice([0, 1, 1e30], width, p=[0.1, 0.4, 0.5])
        X = rng.standard_normal((2048, width)) * sizes * 2.0 ** rng.uniform(-30, 40, (2048, width))
        X = (X + centers * rng.integers(0, 2, X.shape)).astype("f4")
        X[:200], X[200:205] = any_floats(rng, 200, width), np.array([[0], [-0.0], [np.inf], [-np.inf], [np.nan]])
        X[205:300] = centers + 2 * fences * (1 + rng.integers(-9, 9, (95, width)) * 2.0**-24)
        table = scaling_table(centers, spreads, fences)
        (in_double, excess, _), (in_single, same_excess, _) = (load(gpu, X, table, single) for single in (False, True))
        np.testing.assert_array_equal(in_double, scale_rows(X, table))
        np.testing.assert_array_equal(in_single, in_double)
        np.testing.assert_array_equal(same_excess, excess)


def test_ordinary_cells_need_no_doubles(gpu, rng):
    X = (rng.standard_normal((4096, 5)) * [1, 5, 1e-6, 1e9, 0] + [0, 50, 0, 1e12, 7]).astype("f4")
    X[::7, 1], X[::5, 0] = np.nan, 0
    table = IsolationForest(n_estimators=1, tail_guard=True, device="cpu").fit(X)._scaling
    assert single_precision_table(table)[:, 1].any()  # some center is not a float32
    assert load(gpu, X, table, True)[2].mean() > 0.999


@pytest.mark.parametrize(("capability", "single"), [(75, 1), (90, 0)])
def test_each_gpu_gets_its_loader(gpu, capability, single, rng, monkeypatch):
    sources, compile_source = [], gpu._compile
    monkeypatch.setattr(gpu, "_compile", lambda source, name: sources.append(source) or compile_source(source, name))
    gpu.compute_capability = capability
    X = (rng.standard_t(2, (700, 3)) * [1, 1e-40, 1e6]).astype("f4")
    forest = IsolationForest(n_estimators=13, tail_guard=True, random_state=0, device="cpu").fit(X)
    expected = forest.anomaly_score(X)
    np.testing.assert_array_equal(forest.set_params(device="cuda").anomaly_score(X), expected)
    assert f"#define SINGLE {single}\n" in sources[0]

    pytest.importorskip("cuda.bindings.nvrtc")
    from tests.emulator.nvrtc import compile_to_ptx

    # The emulator has its own conversion, so the real one is checked here: the loaded cell is widened unflushed.
    assert re.search(r"\bcvt\.f64\.f32\b", compile_to_ptx(sources[0]))
