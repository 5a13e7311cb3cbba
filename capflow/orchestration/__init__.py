"""Dagster definitions for capflow datasets."""

from capflow.orchestration.assembly import definitions
from capflow.orchestration.component import DatasetComponent

__all__ = ["DatasetComponent", "definitions"]
