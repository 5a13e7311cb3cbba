"""Dagster definitions for capflow datasets."""

from capflow.orchestration.assembly import definitions

__all__ = ["definitions"]
