"""Dagster definitions for capflow datasets."""
