"""What the CPU loops that spell out their own LLVM vectors share."""

from llvmlite import ir
from numba import config
from numba.core.codegen import get_host_cpu_features

HAS_AVX512 = "+avx512f" in (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> ir.Value:
    """A vector of `count` copies of `scalar`."""
    single = builder.insert_element(ir.VectorType(scalar.type, count)(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), count)(None))
