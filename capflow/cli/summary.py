"""What a build says when it is done."""

from collections.abc import Mapping
from pathlib import Path

from capflow.cli.terminal import counted, say, say_json
from capflow.curation.revision import Removal
from capflow.execution.blobs import decode_json
from capflow.findings import errors_in, format_findings, total
from capflow.pipeline.runner import StageRun
from capflow.pipeline.stages.selection import SelectionResult
from capflow.pipeline.stamps import read_stage_findings
from capflow.pipeline.workspace import Workspace
from capflow.records.file_names import REPORT
from capflow.records.left_out import captions_by_reason
from capflow.versions.folder import LATEST


def print_summary(folder: Path, results: Mapping[str, StageRun], *, as_json: bool) -> bool:
    """`results` is empty where there was nothing to do. Returns False if a map file has errors."""
    workspace = Workspace(folder)
    manifest = workspace.manifest
    assert manifest
    counts = manifest.counts
    built = [name for name, result in results.items() if not result.reused]
    reused = [name for name in workspace.stages if name not in built]
    notes = [note for name in built for note in results[name].stamp.notes]
    by_stage = {name: read_stage_findings(workspace.stage_folder(name)).found for name in workspace.stages}
    findings = [finding for found in by_stage.values() for finding in found]
    errors = errors_in(findings)
    files = folder / (LATEST if (folder / LATEST).is_dir() else f"v{manifest.version}")
    stamp = workspace.stamp("selection") if "selection" in workspace.stages else None
    selection = stamp and decode_json(stamp.result, SelectionResult, folder)
    if as_json:
        head = {"version": manifest.version, "folder": str(files), "built": built, "reused": reused}
        head["left_out"] = selection.reasons if selection else []
        say_json(head | {"counts": counts, "vocab_size": manifest.vocab_size, "notes": notes, "findings": findings})
        return not errors

    news = [finding for name in built for finding in by_stage[name] if finding.severity == "warning"]
    if errors or news:
        print(format_findings(errors + news, shown=3), end="\n\n")
    is_new = "release" in built and results["release"].stamp.work["new"]
    state = "published" if is_new else "is unchanged" if built else "is up to date; nothing to do"
    rows = {
        "built": ", ".join(built),
        "reused": ", ".join(reused) if built else "",
        "images": f"{counts.images:,} ({', '.join(f'{name} {size:,}' for name, size in counts.splits.items())})",
        "captions": f"{counts.captions:,}; {counts.cut_captions:,} cut at {manifest.max_length} tokens "
        f"({counts.cut_captions / counts.captions:.2%})",
        "vocabulary": f"{counted(manifest.vocab_size, 'token')}; UNK rate {counts.unknown_tokens / counts.tokens:.2%}",
    }
    if selection and selection.captions_edited:
        rows["edited"] = counted(selection.captions_edited, "caption")
    reasons = [f"{'':14}{line}" for line in _reasons(files, selection.reasons if selection else [])]
    if counts.dropped_images or counts.dropped_captions or reasons:
        left_out = f"{counted(counts.dropped_images, 'image')} and {counted(counts.dropped_captions, 'caption')}"
        rows["left out"] = f"{left_out}, listed in ds.left_out"
    if len(findings) > len(errors):
        rows["warnings"] = f"{total(findings) - total(errors):,}; see {folder / REPORT}"
    rows["files"] = str(files)
    say(f"{workspace.settings.name} v{manifest.version} {state}")
    for label, text in rows.items():
        if text:
            say(f"  {label:10}  {text}", *(reasons if label == "left out" else []))
    if notes:
        say(*notes)
    return not errors


def _reasons(version: Path, removals: list[Removal]) -> list[str]:
    """Other stages than the selection list their records without counting the images."""
    selected = {removal.reason for removal in removals}
    others = {reason: count for reason, count in captions_by_reason(version).items() if reason not in selected}
    return [*(f"{reason}: {counted(count, 'record')}" for reason, count in others.items()), *map(str, removals)]
