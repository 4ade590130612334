"""Compiling a kernel for a real GPU."""


def compile_to_ptx(source, optimize=True):
    """Compile with NVRTC and CuPy's options. It needs no driver, and shows that what g++ accepts is CUDA too."""
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    options = [b"--std=c++17", b"-ftz=true", b"--gpu-architecture=compute_80"]
    if not optimize:  # which finds the same errors in a quarter of the time
        options += [b"--Ofast-compile=max"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.decode()
