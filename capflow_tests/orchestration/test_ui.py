"""Dagster's real web server and daemon, as `capflow ui` starts them."""

import socket
import sys

import dagster as dg
import pytest
from playwright.sync_api import expect

import capflow
from capflow.config.file import save_settings
from capflow.pipeline.workspace import Workspace
from capflow.versions.folder import version_folders
from capflow.versions.verifier import verify_version
from capflow_tests.building import build
from capflow_tests.scenes import (
    CAPFLOW,
    copy_of_sample,
    records,
    run_capflow,
    wait_for,
    write_json,
    write_slow_pictures,
)
from capflow_tests.serving import ask, served

pytestmark = pytest.mark.slow


def launch(address, job):
    """What the UI's launch button sends."""
    ends = {"start": "train", "end": "test"}
    run = {
        "selector": {"repositoryLocationName": "capflow", "repositoryName": "__repository__", "jobName": job},
        "executionMetadata": {
            "tags": [{"key": f"dagster/asset_partition_range_{k}", "value": v} for k, v in ends.items()]
        },
    }
    answer = "{ ... on LaunchRunSuccess { run { id } } }"
    query = "mutation($run: ExecutionParams!) { launchRun(executionParams: $run) " + answer + " }"
    return ask(address, query, run=run)["launchRun"]["run"]["id"]


def outcome(address, run_id):
    def ended():
        query = "query($id: ID!) { runOrError(runId: $id) { ... on Run { status } } }"
        status = ask(address, query, id=run_id)["runOrError"]["status"]
        return status in ("SUCCESS", "FAILURE", "CANCELED") and status

    return wait_for(ended)


def test_the_graph_materialises_from_the_browser_and_its_checks_pass(tmp_path, page):
    folder = copy_of_sample(tmp_path)
    page.set_default_timeout(120_000)
    with served([*CAPFLOW, "ui", folder], tmp_path / "log") as address:
        page.goto(f"{address}/locations/capflow/asset-groups/sample")
        page.get_by_text("coco_index").first.wait_for()
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_role("button", name="All", exact=True).click()
        page.get_by_role("button", name="Launch").click()
        wait_for((folder / "report.html").exists, 400)
        page.goto(f"{address}/assets/sample/labels?view=checks")
        for check in ("ranges_tile_rows", "rows_decode", "unk_rate", "cut_captions"):
            expect(page.get_by_text(check).first).to_be_visible(timeout=60_000)
        expect(page.get_by_text("Succeeded").nth(3)).to_be_visible(timeout=60_000)
        expect(page.get_by_text("Failed")).to_have_count(0)
    assert len(capflow.open(folder).images) == 320


def test_the_daemon_builds_on_schedule_and_runs_can_be_stopped_or_raced(tmp_path):
    nightly_source = write_json(tmp_path / "nightly.json", records(range(40)))
    nightly = tmp_path / "nightly"
    run_capflow("build", nightly_source, "-o", nightly, "--schedule", "* * * * *")
    photos = write_slow_pictures(tmp_path / "photos", range(120))
    slow_source = write_json(tmp_path / "slow.json", records(range(5)))
    slow = build(tmp_path / "slow", captions=[slow_source], images=[photos], image_size=8, workers=1)

    def start_decoding(count):
        write_json(slow_source, records(range(count)))
        run_id = launch(address, "slow_build")
        wait_for(lambda: (stamp := Workspace(slow).stamp("raw_images")) and stamp.figures["row_count"] == count)
        return run_id

    def latest_ticks():
        states = instance.all_instigator_state()
        schedule = next(state for state in states if state.instigator_name == "nightly_schedule")
        ticks = instance.get_ticks(schedule.instigator_origin_id, schedule.selector_id)
        return [(tick.status.value, tick.skip_reason) for tick in ticks]

    with (
        served([*CAPFLOW, "ui", nightly, slow], tmp_path / "log") as address,
        dg.DagsterInstance.from_config(str(nightly / ".capflow/dagster")) as instance,
    ):
        runs = ask(address, "{ runsOrError { ... on Runs { results { jobName status } } } }")
        assert runs["runsOrError"]["results"] == [{"jobName": "nightly_build", "status": "SUCCESS"}]
        write_json(nightly_source, records(range(50)))

        stopped = start_decoding(110)
        ask(address, "mutation($id: String!) { terminateRun(runId: $id) { __typename } }", id=stopped)
        assert outcome(address, stopped) == "CANCELED"
        assert capflow.open(slow).version == 1 and verify_version(slow / "latest") == []

        racing = start_decoding(120)
        run_capflow("build", slow)
        assert outcome(address, racing) == "SUCCESS"
        assert list(version_folders(slow)) == [1, 2] and verify_version(slow / "latest") == []

        wait_for(lambda: (nightly / "v2").exists())
        wait_for(lambda: ("SKIPPED", "Nothing has changed since v2.") in latest_ticks())
        assert ("SUCCESS", None) in latest_ticks() and len(capflow.open(nightly).images) == 50


def test_the_workspace_file_shows_the_sample(repository, tmp_path):
    command = [sys.executable, "-m", "dagster", "dev", "-w", repository / "workspace.yaml"]
    with served(command, tmp_path / "log", cwd=tmp_path) as address:
        nodes = wait_for(lambda: ask(address, "{ assetNodes { assetKey { path } } }")["assetNodes"])
    assert {"assetKey": {"path": ["sample", "release"]}} in nodes


def test_a_port_in_use_and_a_wrong_schedule_are_told_plainly(tmp_path):
    save_settings(tmp_path, {"captions": ["c.json"]})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "choose another with --port"
            in run_capflow("ui", tmp_path, "--port", taken.getsockname()[1], status=2).stderr
        )
    assert "five cron fields" in run_capflow("build", tmp_path, "--schedule", "nightly", status=2).stderr
    assert "schedule" not in (tmp_path / "capflow.toml").read_text()
