"""A model beside the simple controls on the same episodes, as a page and as numbers."""

from hnp_pyro.reporting.findings import Report, report

__all__ = ["Report", "report"]
