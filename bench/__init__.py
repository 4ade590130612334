"""The benchmark suite: `python -m bench`. See docs/benchmarks.md."""
