"""The measurements of tools/benchmark.py. Each runs in a process of its own, and prints JSON."""
