"""Several jobs at one path: a load sees one whole checkpoint, and saves take turns."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest
import torch
from torch import nn

import dpcourse as dp
from dpcourse.checkpoint import files, snapshot, sources
from dpcourse.checkpoint.model_state import ParamState
from tests.launch.processes import eventually


def filled(value):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    for param in model.parameters():
        nn.init.constant_(param, value)
    return model


def values_in(state):
    return {value for tensor in state.values() for value in tensor.unique().tolist()}


def interrupt_once(monkeypatch, owner, name, interruption):
    """Have `interruption` run just after the next call of a function."""
    real = getattr(owner, name)

    def interrupted(*args):
        monkeypatch.setattr(owner, name, real)
        result = real(*args)
        interruption()
        return result

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("write", [dp.save, dp.export])
def test_a_load_that_has_begun_keeps_its_version(tmp_path, monkeypatch, write):
    write(path := tmp_path / "run", filled(1))
    monkeypatch.setattr(sources, "_REMAP_AFTER", 0)  # as for a large model
    interrupt_once(monkeypatch, ParamState, "load", lambda: write(path, filled(2)))
    for expected in (1, 2):
        dp.load(path, model := filled(0))
        assert values_in(model.state_dict()) == {expected}


def test_a_load_whose_parts_go_before_it_opens_them_takes_the_new_ones(tmp_path, monkeypatch):
    dp.save(tmp_path, filled(1))
    interrupt_once(monkeypatch, files, "_read_manifest", lambda: dp.save(tmp_path, filled(2)))
    dp.load(tmp_path, model := filled(0))
    assert values_in(model.state_dict()) == {2}


def test_ranks_never_load_two_versions_of_a_file(tmp_path):
    dp.export(old := tmp_path / "model.safetensors", filled(1))
    dp.export(new := tmp_path / "new.safetensors", filled(2))

    def load():
        barrier, patch = dp.communicator().barrier, pytest.MonkeyPatch()
        if dp.rank() == 0:
            interrupt_once(
                patch, snapshot.Snapshot, "stream", lambda: (new.replace(old), barrier())
            )
        else:
            barrier()
        dp.load(old, model := filled(0))
        return values_in(model.state_dict())

    assert dp.run(load, device="cpu") == [{2}, {2}]


def test_a_load_writes_nothing_and_waits_for_no_lock(tmp_path):
    dp.save(tmp_path / "run", filled(1))
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=lambda *_: [files._LOCK])
    before = set(copy.rglob("*"))
    with filelock.FileLock(tmp_path / "run" / files._LOCK):
        for path in (copy, tmp_path / "run"):
            dp.load(path, model := filled(0))
            assert values_in(model.state_dict()) == {1}
    assert set(copy.rglob("*")) == before


def test_a_save_that_never_gets_its_turn_is_refused_on_all_ranks(tmp_path):
    def save():
        files._PATIENCE = 0.2
        with pytest.raises(dp.CheckpointError, match=f"another job has been saving to {tmp_path}"):
            dp.save(tmp_path, filled(2))

    dp.save(tmp_path, filled(1))
    (unfinished := tmp_path / f"dpcourse-parts-{'0' * 16}").mkdir()
    with filelock.FileLock(tmp_path / files._LOCK):
        dp.run(save, device="cpu")
    dp.load(tmp_path, model := filled(0))
    assert values_in(model.state_dict()) == {1} and unfinished.exists()


def test_without_locks_a_save_warns_and_goes_on(tmp_path, monkeypatch):
    def no_locks(*args, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", no_locks)
    with pytest.warns(UserWarning, match="without locks"):
        dp.save(tmp_path, filled(1), extra="saved")
    assert dp.load(tmp_path, filled(0)) == "saved"


def race(folder, rounds):
    """Two jobs save `rounds` times each, while two load. Returns the versions that each loaded."""
    path = folder / "run"

    def saver(index):
        try:
            assert eventually(lambda: len(list(folder.glob("loading-*"))) == 2)
            for version in range(1 + index, 1 + 2 * rounds, 2):
                dp.save(path, filled(version), extra=version)
        finally:
            (folder / f"finished-{index}").touch()

    def loader(stage):
        sources._REMAP_AFTER = 0
        model, seen = filled(-1), []
        dp.parallelize(model, torch.optim.SGD(model.parameters()), stage=stage)
        (folder / f"loading-{stage}").touch()
        finished = False
        while not finished:
            (finished,) = dp.communicator().agree([len(list(folder.glob("finished-*"))) == 2])
            seen.append(dp.load(path, model))
            assert values_in(dp.full_state_dict(model)) == {seen[-1]}
        return seen

    dp.save(path, filled(0), extra=0)
    jobs = [(saver, 0), (saver, 1), (loader, 0), (loader, 3)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [by_rank[0] for by_rank in pool.map(lambda j: dp.run(*j, device="cpu"), jobs)][2:]


@pytest.mark.slow
def test_racing_savers_and_loaders_lose_nothing(tmp_path):
    for seen in race(tmp_path, rounds=15):
        assert seen[-1] in (29, 30)
    assert len(list(tmp_path.glob("run/dpcourse-parts-*"))) == 1
