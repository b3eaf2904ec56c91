"""Where `report` looks for a job's sections."""

from reflectrl.policy_search.report.search import sections

__all__ = ["sections"]
