"""The check on a real GPU: `python -m bench.gpu_check`."""
