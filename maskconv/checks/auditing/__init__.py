"""The audit of one convolution against stock PyTorch and finite differences."""

from maskconv.checks.auditing.run import audit

__all__ = ["audit"]
