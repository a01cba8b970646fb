"""Benchmarks of time and memory. docs/results.md has their figures."""
