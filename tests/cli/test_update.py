"""`dpcourse update`: from the real releases 482ccb8 and cadfe23, and between made-up ones."""

import io
import json
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

from dpcourse.course import folder as course_folder
from dpcourse.course import update
from dpcourse.course.grading import check, runner
from dpcourse.course.grading.catalog import catalog
from dpcourse.course.grading.derive import starter

ROOT = Path(__file__).parents[2]
NOTEBOOK, EXERCISE = "notebooks/02_ring_all_reduce.ipynb", "exercises/02_ring_cost.py"
SOLUTION = "solutions/02_ring_cost.py"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def stamps(folder):
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in folder.rglob("*")}


def run_and_save(path, edit=""):
    """As Jupyter leaves it: new outputs and metadata, and an empty cell after the last."""
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in code:
        cell.outputs, cell.execution_count = [nbformat.v4.new_output("stream", text="mine")], 99
    code[0].source += edit
    notebook.cells.append(nbformat.v4.new_code_cell())
    notebook.metadata.language_info = {"name": "python", "version": "3.12.1"}
    nbformat.write(notebook, path)


def append(path, text):
    path.write_text(path.read_text("utf-8") + text, "utf-8")


def init_as_released(commit, course):
    parts = ["dpcourse", "notebooks", "exercises", "solutions", "docs", "examples"]
    try:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", "--format=zip", commit])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history has release {commit}")
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        members = [name for name in files.namelist() if name.split("/")[0] in parts]
        files.extractall(release := course.with_name(commit), members)
    with pytest.MonkeyPatch.context() as patch:
        if (manifest := release / "dpcourse/course/manifest.py").exists():
            its_own = SimpleNamespace(**runpy.run_path(str(manifest)))
            patch.setitem(sys.modules, "dpcourse.course.manifest", its_own)
        runpy.run_path(str(release / "dpcourse/course/folder.py"))["copy_course"](course)


@pytest.fixture
def todays_release(tmp_path, monkeypatch):
    """With exercises as they ship: the clone's own may have been solved."""
    (root := tmp_path / "shipped").mkdir()
    for part in ("notebooks", "solutions", "docs", "examples"):
        (root / part).symlink_to(ROOT / part)
    (root / "exercises").mkdir()
    for path in (root / "solutions").glob("*.py"):
        (root / "exercises" / path.name).write_text(starter(path.read_text("utf-8")), "utf-8")
    monkeypatch.setattr(course_folder, "shipped", lambda: root)


@pytest.mark.slow
@pytest.mark.usefixtures("todays_release")
@pytest.mark.parametrize("commit", ["482ccb8", "cadfe23"])
def test_an_untouched_folder_of_a_release_becomes_a_fresh_one(dpcourse, commit, tmp_path):
    init_as_released(commit, tmp_path / "old")
    assert dpcourse("update", tmp_path / "old").exit_code == 0
    dpcourse("init", tmp_path / "fresh")
    assert visible(tmp_path / "old") == visible(tmp_path / "fresh")


@pytest.mark.slow
@pytest.mark.usefixtures("todays_release")
def test_a_learner_of_482ccb8_loses_nothing(dpcourse, tmp_path, monkeypatch):
    init_as_released("482ccb8", course := tmp_path / "my course")
    (course / EXERCISE).write_bytes((course / SOLUTION).read_bytes())
    append(course / "exercises/02_heavy_ring.py", "# to do\n")
    run_and_save(course / NOTEBOOK)
    run_and_save(course / "notebooks/03_latency.ipynb", edit="\nprint('why?')")
    (course / "notebooks/notes.md").write_text("mine")
    before = contents(course)
    monkeypatch.chdir(course / "notebooks")
    said = dpcourse("update").stdout

    dpcourse("init", tmp_path / "fresh")
    expected = contents(tmp_path / "fresh") | {"notebooks/notes.md": b"mine"}
    for name in (EXERCISE, "exercises/02_heavy_ring.py", "notebooks/03_latency.ipynb"):
        beside = name.replace(".", ".new.")
        expected |= {name: before[name], beside: expected[name]}
        assert f"Kept your {name}. The new version is {beside}\n" in said
    expected[NOTEBOOK.replace(".", ".old.")] = before[NOTEBOOK]
    assert contents(course) == expected and NOTEBOOK.replace(".", ".old.") in said

    statuses = {result.exercise.name: result.status for result in check().results}
    assert statuses == dict.fromkeys(catalog(), "not started") | {"02_ring_cost": "passed"}
    settled = stamps(course)
    assert "is up to date" in dpcourse("update").stdout and stamps(course) == settled


@pytest.fixture
def release(monkeypatch):
    """Make the installed course these few files."""

    def install(number, lesson=None):
        cell = nbformat.v4.new_code_cell(f"lesson = {lesson or number}", execution_count=number)
        solution = f"def release_{number}():\n    # --- answer\n    return 1\n    # --- end\n"
        files = {
            NOTEBOOK: nbformat.writes(nbformat.v4.new_notebook(cells=[cell])),
            EXERCISE: starter(solution),
            SOLUTION: solution,
            "docs/same.md": "It never changes.\n",
            f"docs/{number}/only.md": "Only this release has it.\n",
        }
        pairs = [(Path(name), text.encode()) for name, text in files.items()]
        for module in (course_folder, update):
            monkeypatch.setattr(module, "course_files", lambda: pairs)
        return {name.as_posix(): content for name, content in pairs}

    return install


@pytest.fixture
def course(dpcourse, release, tmp_path, monkeypatch):
    release(1)
    dpcourse("init", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def visible(course):
    return {name: text for name, text in contents(course).items() if not name.startswith(".")}


def test_what_init_recorded_is_replaced_even_with_other_line_ends(dpcourse, release, course):
    (course / EXERCISE).write_bytes((course / EXERCISE).read_bytes().replace(b"\n", b"\r\n"))
    (course / ".git").mkdir()  # a repository of the learner's own
    second = release(2)
    assert "1 added, 3 replaced, 1 removed, 0 kept" in dpcourse("update").stdout
    assert visible(course) == second and not (course / "docs/1").exists()


def test_an_edit_gets_a_neighbour_only_if_there_is_something_new(dpcourse, release, course):
    for name in (EXERCISE, "docs/same.md", "docs/1/only.md"):
        append(course / name, "mine = 1\n")
    run_and_save(course / NOTEBOOK)
    before = visible(course)
    assert "is up to date" in dpcourse("update").stdout
    second = release(2, lesson=1)
    dpcourse("update")
    assert visible(course) == before | {
        SOLUTION: second[SOLUTION],
        "exercises/02_ring_cost.new.py": second[EXERCISE],
        "docs/2/only.md": second["docs/2/only.md"],
    }
    (course / "exercises/02_ring_cost.new.py").unlink()
    assert "is up to date" in dpcourse("update").stdout


def test_later_releases_overwrite_no_edited_neighbour_and_no_outputs(dpcourse, release, course):
    append(course / EXERCISE, "mine = 1\n")
    neighbour, runs = course / "exercises/02_ring_cost.new.py", []
    for number in (2, 3, 4):
        run_and_save(course / NOTEBOOK)
        runs.append((course / NOTEBOOK).read_bytes())
        latest = release(number)
        dpcourse("update")
        if number == 3:
            assert neighbour.read_bytes() == latest[EXERCISE]
            neighbour.write_text("my second try")
    assert neighbour.read_text() == "my second try"
    assert (course / "exercises/02_ring_cost.new2.py").read_bytes() == latest[EXERCISE]
    assert [path.read_bytes() for path in sorted(course.glob("notebooks/*.old*"))] == runs


def test_a_comment_does_not_start_an_exercise_whose_code_changes(
    dpcourse, release, course, monkeypatch
):
    monkeypatch.setattr(runner, "run", lambda *_, **__: pytest.fail("ranks were started"))
    append(course / EXERCISE, "# to do\n")
    for number in (2, 3):
        release(number)
        dpcourse("update")
        assert [each.status for each in check("02_ring_cost").results] == ["not started"]


def test_a_damaged_notebook_and_a_link_are_the_learners(dpcourse, release, course):
    (course / NOTEBOOK).write_text('{"cells": [<<<<<<<')
    (course / EXERCISE).rename(course / "elsewhere.py")
    (course / EXERCISE).symlink_to(course / "elsewhere.py")
    before = visible(course)
    release(2)
    assert "2 kept" in dpcourse("update").stdout and (course / EXERCISE).is_symlink()
    assert all(visible(course)[name] == before[name] for name in (NOTEBOOK, EXERCISE))


def test_an_update_that_was_stopped_can_be_run_again(dpcourse, release, course):
    append(course / EXERCISE, "mine = 1\n")
    run_and_save(course / NOTEBOOK)
    before, second = visible(course), release(2)
    changes = update.update_course(course)
    assert [next(changes).what, next(changes).what] == ["replaced", "kept"]
    dpcourse("update")
    assert visible(course) == second | {
        EXERCISE: before[EXERCISE],
        EXERCISE.replace(".", ".new."): second[EXERCISE],
        NOTEBOOK.replace(".", ".old."): before[NOTEBOOK],
    }


def test_init_over_an_older_folder_does_not_hide_its_age(dpcourse, release, course):
    append(course / EXERCISE, "mine = 1\n")
    release(2)
    assert "dpcourse update" in dpcourse("init", course).stdout
    assert "2 replaced, 1 removed, 1 kept" in dpcourse("update").stdout


def test_a_stored_manifest_still_tells_which_files_are_untouched(dpcourse, release, course):
    (course / NOTEBOOK).write_bytes(b'{"cells": [{"cell_type": "code", "source": "x = 1\\n"}]}')
    (course / EXERCISE).write_bytes(b"x = 1\n")
    stored = {
        NOTEBOOK: [["9cef09e1f20374f1", "b8516f9495fe487c"]],
        EXERCISE: [["9e26bf369911c45c", "9e26bf369911c45c"]],
    }
    (course / ".dpcourse/manifest.json").write_text(json.dumps(stored))
    second = release(2)
    dpcourse("update")
    assert all((course / name).read_bytes() == second[name] for name in stored)


@pytest.mark.parametrize("text", ["<<<<<<<", "[1]", json.dumps({"../outside": [["a", "b"]]})])
def test_a_damaged_manifest_is_named(dpcourse, release, course, text):
    (course / ".dpcourse/manifest.json").write_text(text)
    release(2)
    before = stamps(course)
    for done in (dpcourse("update"), dpcourse("init", course)):
        assert done.exit_code == 1 and "manifest.json is damaged" in done.stderr
    assert stamps(course) == before


def test_a_clone_is_refused(dpcourse, release, course):
    (course / "dpcourse/course").mkdir(parents=True)
    (course / "dpcourse/course/folder.py").touch()
    release(2)
    before = stamps(course)
    done = dpcourse("update")
    assert done.exit_code == 1 and "is a clone" in done.stderr and "git pull" in done.stderr
    assert stamps(course) == before


def test_a_folder_without_the_course_is_refused(dpcourse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments in ([], ["."], ["nowhere"]):
        done = dpcourse("update", *arguments)
        assert done.exit_code == 1 and "dpcourse init" in done.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("file", ["docs/performance.md", NOTEBOOK, EXERCISE])
def test_a_project_that_shares_a_files_name_is_no_course(dpcourse, tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    Path(file).parent.mkdir()
    Path(file).write_text("mine")
    for arguments in ([], ["."]):
        done = dpcourse("update", *arguments)
        assert done.exit_code == 1 and "dpcourse init" in done.stderr
    assert contents(tmp_path) == {file: b"mine"}


@pytest.mark.parametrize("command", ["init", "update"])
def test_an_empty_file_is_not_taken_for_the_learners_work(dpcourse, course, command):
    before = visible(course)
    (course / NOTEBOOK).write_bytes(b"")
    assert dpcourse(command, course).exit_code == 0 and visible(course) == before
