"""Checks, times and reports the cases that the test files beside it describe. Methods: docs/benchmarks.md."""
