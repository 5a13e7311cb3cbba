"""A dataset in a team's own project, between their assets."""

import importlib

import dagster as dg
import pytest

import capflow
from capflow.config.file import save_settings
from capflow_tests.orchestration.runs import QUIET, ticker

TEAMS_ASSETS = """
import dagster as dg
from pathlib import Path
from capflow_tests.scenes import records, write_json

@dg.asset(key=["warehouse", "captions"])
def captions() -> None:
    write_json(Path(__file__).parents[2] / "captions.json", records(range(50)))

release_changed = dg.AutomationCondition.any_deps_match(dg.AutomationCondition.data_version_changed())

@dg.asset(deps=[dg.AssetKey(["data", "release"])], automation_condition=release_changed)
def model() -> None: ...
"""


@pytest.mark.slow
def test_an_asset_upstream_starts_a_build_and_one_downstream_follows_a_release(folder, instance, tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    save_settings(other, {"captions": ["../captions.json"]})
    for name, more in [("data", ", upstream: [warehouse/captions]"), ("other", "")]:
        (place := tmp_path / "team_project/defs" / name).mkdir(parents=True)
        text = f"type: capflow.orchestration.DatasetComponent\nattributes: {{folder: ../../../{name}{more}}}\n"
        (place / "defs.yaml").write_text(text)
    (tmp_path / "team_project/defs/theirs.py").write_text(TEAMS_ASSETS)
    (tmp_path / "team_project/defs/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    loaded = dg.ComponentTree.from_module(importlib.import_module("team_project.defs"), tmp_path).build_defs()
    dg.Definitions.validate_loadable(loaded)
    tick, cursor = ticker(loaded, "data_upstream", instance), None

    def deliver_and_count_models():
        nonlocal cursor
        assert tick().skip_message
        dg.materialize([loaded.resolve_assets_def(["warehouse", "captions"])], QUIET, instance)
        (request,) = tick().run_requests
        loaded.resolve_job_def("data_build").execute_in_process(QUIET, instance, tags=request.tags)
        evaluation = dg.evaluate_automation_conditions(loaded, instance, cursor=cursor)
        cursor = evaluation.cursor
        return evaluation.get_num_requested(dg.AssetKey("model"))

    cursor = dg.evaluate_automation_conditions(loaded, instance).cursor
    assert deliver_and_count_models() == 1 and len(capflow.open(folder).images) == 50
    assert deliver_and_count_models() == 0 and capflow.open(folder).version == 1
