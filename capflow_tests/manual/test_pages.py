"""Every command and example in the README and the docs is run, in the order of its page."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

import capflow
from capflow.config.file import load_settings
from capflow.config.settings import Settings
from capflow_tests.manual.readers_files import provide
from capflow_tests.serving import free_port, served

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
# Set-up is what CI itself runs, and the benchmarks need their own data and a quiet machine.
NOT_RUN = re.compile(r"^(python3 -m venv|pip install|python -m benchmarks).*\n", re.MULTILINE)
SERVER = re.compile(r"^(capflow ui \w+).*\n", re.MULTILINE)


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.MULTILINE | re.DOTALL))


@pytest.fixture
def postgres_url():
    programs = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")]
    if not programs[0]:
        pytest.skip("needs PostgreSQL's server programs")
    port, owner = free_port(), "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if owner:
            shutil.chown(folder, owner)

        def run(program, *arguments):
            command = [Path(programs[0]).with_name(program), "-D", folder, *arguments]
            subprocess.run(command, user=owner, cwd="/", check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--username=dagster", "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C")
        run("pg_ctl", "start", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        yield f"postgresql+psycopg2://dagster@127.0.0.1:{port}/postgres"
        run("pg_ctl", "stop", "-m", "immediate")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name == "training.md" else [])
        for name in PAGES
        if NOT_RUN.sub("", blocks(name, "sh") + blocks(name, "python"))
    ],
)
def test_a_pages_commands_and_examples_run(name, tmp_path, monkeypatch, request):
    shell, python = NOT_RUN.sub("", blocks(name, "sh")), blocks(name, "python")
    if ".dataloader(" in python:
        request.getfixturevalue("torch")
    if "import lightning" in python:
        request.getfixturevalue("trainers")
    if "DAGSTER_PG_URL" in shell:
        monkeypatch.setenv("DAGSTER_PG_URL", request.getfixturevalue("postgres_url"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    provide(name, tmp_path)

    script = SERVER.sub("", shell).replace("8786", str(free_port()))
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(["bash", "-ec", script], stdout=log, stderr=log, start_new_session=True)
    try:
        assert process.wait(400) == 0, (tmp_path / "log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if "DAGSTER_PG_URL" in shell:
        assert "scenes_build" in (tmp_path / "log").read_text() and not list(tmp_path.glob("dagster-home/**/*.db"))
    done = subprocess.run([sys.executable, "-c", f"import capflow\n{python}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for command in SERVER.findall(shell):
        with served(shlex.split(command), tmp_path / "log"):
            pass


def test_the_settings_page_has_every_key_and_a_valid_example(tmp_path):
    (tmp_path / "capflow.toml").write_text(blocks("settings.md", "toml"))
    assert load_settings(tmp_path).name == "coco"
    assert [
        key for key in Settings.__struct_fields__ if f"`{key}`" not in PAGES["settings.md"].read_text("utf-8")
    ] == []


def test_the_python_page_has_every_public_name():
    assert [name for name in capflow.__all__ if f"`{name}" not in PAGES["python.md"].read_text("utf-8")] == []


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
