"""Benchmarks of step time, compile time and memory: `python -m benchmarks.speed`."""
