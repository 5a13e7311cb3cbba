"""The stages of a build and what each depends on. Nothing here knows of Dagster."""
