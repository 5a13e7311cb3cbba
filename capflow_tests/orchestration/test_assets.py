"""The definitions, through real materialisations in this process."""

import dataclasses
import shutil
from collections import Counter

import dagster as dg
import pytest

import capflow
from capflow.config.file import save_settings
from capflow.orchestration import definitions
from capflow.pipeline.cleaner import clean_dataset
from capflow.pipeline.stages import labels, splits
from capflow.versions.diff import compare_versions
from capflow.versions.folder import version_folders
from capflow.versions.manifest import read_findings
from capflow.versions.verifier import verify_version
from capflow_tests.building import build
from capflow_tests.scenes import copy_of_sample, records, splits_of, write_json, write_pictures

pytestmark = pytest.mark.slow

ALL_SPLITS = {"dagster/asset_partition_range_start": "train", "dagster/asset_partition_range_end": "test"}


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


@pytest.fixture
def source(tmp_path):
    return write_json(tmp_path / "captions.json", records(range(40)))


@pytest.fixture
def folder(tmp_path, source):
    (folder := tmp_path / "data").mkdir()
    photos = write_pictures(tmp_path / "photos", range(70))
    save_settings(folder, {"captions": [str(source)], "images": [str(photos)], "image_size": 16})
    return folder


def materialise(folder, instance, tags=ALL_SPLITS, **options):
    job = definitions([folder]).resolve_job_def(f"{folder.name}_build")
    return job.execute_in_process(instance=instance, tags=tags, raise_on_error=False, **options)


def materialised(result):
    events = (event.materialization for event in result.get_asset_materialization_events())
    return {(event.asset_key.path[-1], event.partition): event for event in events}


def failed_checks(result):
    return {check.check_name: check for check in result.get_asset_check_evaluations() if not check.passed}


def test_the_sample_materialises_with_every_check_passing(tmp_path, instance):
    result = materialise(copy_of_sample(tmp_path), instance)
    assert result.success and failed_checks(result) == {} and len(result.get_asset_check_evaluations()) == 15
    events = materialised(result)
    sizes = {
        split: event.metadata["dagster/partition_row_count"].value for (_, split), event in events.items() if split
    }
    assert sizes == {"train": 256, "val": 32, "test": 32}
    assert {"caption lengths", "commonest tokens", "examples"} <= events["labels", None].metadata.keys()
    assert events["images", None].metadata["contact sheet"].value.startswith("![pictures](data:image/jpeg")


def test_data_versions_follow_content_and_code_versions_follow_settings(folder, instance):
    def versions(tag):
        return {name: event.tags[f"dagster/{tag}"] for (name, _), event in events.items()}

    events = materialised(materialise(folder, instance))
    data, code = versions("data_version"), versions("code_version")
    save_settings(folder, {"max_length": 4})
    result = materialise(folder, instance)
    events = materialised(result)
    assert {name for name, _ in versions("data_version").items() - data.items()} == {"labels", "release", "report"}
    assert {name for name, _ in versions("code_version").items() - code.items()} == {"labels", "release"}
    assert events["vocab", None].metadata["reused"].value is True
    assert "max_length: 16 -> 4" in str(events["release", None].metadata["changes"].records)
    warning = failed_checks(result)["cut_captions"]
    assert result.success and warning.severity == dg.AssetCheckSeverity.WARN
    assert "--max-length 7" in warning.metadata["findings"].records[0].data["message"]


@pytest.mark.parametrize("check", ["ranges_tile_rows", "rows_decode", "disjoint_and_complete"])
def test_a_blocking_check_catches_a_faulty_writer_and_stops_the_release(folder, instance, monkeypatch, check):
    label_file_bytes = labels.label_file_bytes

    def write_wrongly(parts, fingerprint):
        [(rows, counts)] = parts()
        if check == "rows_decode":
            rows = dataclasses.replace(rows, ids=rows.ids[::-1])
        return label_file_bytes(lambda: [labels.LabelPart(rows, counts + (check == "ranges_tile_rows"))], fingerprint)

    monkeypatch.setattr(labels, "label_file_bytes", write_wrongly)
    monkeypatch.setattr(splits, "_split_sizes", lambda records: Counter(train=1))
    result = materialise(folder, instance)
    assert not result.success and failed_checks(result)[check].severity == dg.AssetCheckSeverity.ERROR
    assert not materialise(folder, instance, {}, asset_selection=[dg.AssetKey(["data", "release"])]).success
    assert version_folders(folder) == {}


def test_users_text_never_reaches_markdown(folder, source, instance):
    write_json(source, [record | {"captions": ["![x](http://127.0.0.1:9/x.png)"]} for record in records(range(40))])
    values = [
        value for event in materialised(materialise(folder, instance)).values() for value in event.metadata.values()
    ]
    holders = {type(value) for value in values if "127.0.0.1" in str(value)}
    assert holders == {dg.TableMetadataValue}


def test_a_split_that_only_the_records_name_becomes_a_partition(folder, source, instance):
    write_json(source, records(range(40), split=lambda n: "train" if n else "extra"))
    assert ("splits", "extra") in materialised(materialise(folder, instance))
    spec = definitions([folder]).resolve_assets_def(["data", "splits"])
    assert spec.partitions_def.get_partition_keys() == ["train", "val", "test", "extra"]


def test_several_datasets_merge_into_another_code_location(folder, source, tmp_path):
    other = build(tmp_path / "other-data", captions=[source], schedule="0 2 * * *")

    @dg.asset(deps=[dg.AssetKey(["other_data", "release"])])
    def model(): ...

    theirs = dg.Definitions([model], executor=dg.multiprocess_executor, resources={"io_manager": dg.mem_io_manager})
    merged = dg.Definitions.merge(theirs, definitions([folder, other]))
    dg.Definitions.validate_loadable(merged)
    specs = [spec for spec in merged.resolve_all_asset_specs() if spec.key != model.key]
    assert {spec.group_name for spec in specs} == {"data", "other_data"} and all(spec.description for spec in specs)
    save_settings(other, {"name": "data"})
    with pytest.raises(capflow.UsageError, match="both named data"):
        definitions([folder, other])


def test_the_sensor_asks_once_for_each_change(folder, source, instance):
    loaded = definitions([build(folder)])
    cursor = None

    def tick():
        nonlocal cursor
        context = dg.build_sensor_context(instance, cursor, definitions=loaded)
        answer = loaded.resolve_sensor_def("data_inputs").evaluate_tick(context)
        cursor = answer.cursor
        return answer

    assert tick().skip_message == "Nothing has changed since v1."
    source.write_text("{")
    (request,) = tick().run_requests
    assert "captions_valid" in failed_checks(materialise(folder, instance, request.tags))
    assert "already tried" in tick().skip_message
    write_json(source, records(range(41)))
    assert materialise(folder, instance, tick().run_requests[0].tags).success
    assert tick().skip_message == "Nothing has changed since v2."


def test_a_datasets_life_under_its_schedule(folder, source, instance, tmp_path):
    save_settings(folder, {"schedule": "0 2 * * *", "split": "train=0.6,val=0.2,test=0.2"})
    loaded = definitions([folder])
    first_splits, trainers = {}, []

    def tick():
        context = dg.build_schedule_context(instance, repository_def=loaded.get_repository_def())
        return loaded.resolve_schedule_def("data_schedule").evaluate_tick(context)

    def deliver(content, version, **changes):
        write_json(source, content)
        assert materialise(folder, instance, tick().run_requests[0].tags).success
        assert tick().skip_message == f"Nothing has changed since v{version}."
        dataset = capflow.open(folder)
        trainers.append((dataset, next(iter(dataset.loader("train")))))
        assert dataset.version == version and verify_version(dataset.folder) == []
        assert dataset.vocab.tokens == trainers[0][0].vocab.tokens
        assert all(first_splits.setdefault(name, split) == split for name, split in splits_of(dataset).items())
        if changes:
            counts = compare_versions(folder / f"v{version - 1}", folder / "latest").counts
            assert {kind: count for kind, count in counts.items() if count} == changes
        return dataset

    deliver(records(range(40)), 1)
    grown = deliver(records(range(59, -1, -1)), 2, images_added=20, captions_added=40)
    assert [len(positions) for positions in grown.splits.values()] == [36, 12, 12]
    edited = records(range(60))
    edited[7]["captions"][0] = "An otter nobody has seen."
    deliver(edited, 3, captions_edited=1)
    deliver(edited[20:], 4, images_removed=20, captions_removed=40)
    clean_dataset(folder, keep=1)

    write_json(source, [*edited, {"file_path": "60.png", "captions": [""]}])
    assert "captions_valid" in failed_checks(materialise(folder, instance, tick().run_requests[0].tags))
    assert capflow.open(folder).version == 4 and verify_version(folder / "latest") == []

    shutil.copy(tmp_path / "photos/0.png", tmp_path / "photos/60.png")
    recovered = splits_of(deliver(edited + records([60]), 5, images_added=21, captions_added=42))
    assert recovered["60.png"] == recovered["0.png"]
    assert "leak" not in {finding.code for finding in read_findings(folder / "latest")}
    for dataset, batch in trainers:
        again = next(iter(dataset.loader("train")))
        assert (again.images == batch.images).all() and (again.tokens == batch.tokens).all()


def run_op(folder, name, **config):
    job = definitions([folder]).resolve_job_def(name)
    return job.execute_in_process({"ops": {name: {"config": config}}}, raise_on_error=False)


def test_sample_batch_shows_a_decoded_batch_that_wraps(folder):
    result = run_op(build(folder), "sample_batch", split="val", batch_size=3, captions_per_image=2)
    (output,) = [event.step_output_data.metadata for event in result.all_events if event.is_successful_output]
    assert (output["it_max"].value, output["it_pos_now"].value, output["wrapped"].value) == (2, 2, True)
    first = output["batch"].records[0].data
    assert first["caption"] == records([int(first["file"][:-4])])[0]["captions"][0].lower()[:-1]
    assert len(output["batch"].records) == 6 and "pictures" in output


def test_validate_map_lists_every_bad_line(folder, tmp_path):
    (path := tmp_path / "map.txt").write_text("photos/0.png\t0\nphotos/1.png\tcat\nphotos/2.png\t1\ngone.png\t1\n")
    result = run_op(folder, "validate_map", path=str(path), classes=2)
    rows = result.failure_data_for_node("validate_map").user_failure_data.metadata["findings"].records
    assert sorted(row.data["line"] for row in rows) == [2, 4]
    path.write_text("photos/0.png\t0\nphotos/1.png\t1\n")
    assert run_op(folder, "validate_map", path=str(path), classes=2).success


def test_a_map_file_is_an_asset_whose_check_follows_its_pictures(folder, instance, tmp_path):
    (tmp_path / "train_map.txt").write_text("photos/68.png\t0\nphotos/69.png\t1\n")
    save_settings(folder, {"maps": [{"path": "../train_map.txt", "classes": 2}]})
    assert failed_checks(materialise(folder, instance)) == {}
    (tmp_path / "photos/69.png").unlink()
    assert failed_checks(materialise(folder, instance))["map_valid"].asset_key.path == ["data", "train_map"]
