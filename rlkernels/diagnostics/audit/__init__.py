"""Replays batches on every backend of this machine and counts the bits that differ from the reference."""

from rlkernels.diagnostics.audit.replay import AuditReport, audit

__all__ = ["AuditReport", "audit"]
