import shutil

import pytest

from dpcourse.course.folder import shipped
from dpcourse.course.grading.derive import starter


@pytest.fixture
def course(tmp_path, monkeypatch):
    """A fresh course folder as the working directory. The clone's exercises/ is the learner's."""
    folder = tmp_path / "my [course]"
    shutil.copytree(shipped() / "solutions", folder / "solutions")
    (folder / "exercises").mkdir()
    (folder / "notebooks").mkdir()
    for path in (folder / "solutions").glob("*.py"):
        (folder / "exercises" / path.name).write_text(starter(path.read_text("utf-8")), "utf-8")
    monkeypatch.chdir(folder)
    return folder
