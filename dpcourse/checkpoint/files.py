"""A checkpoint's folder: written so that a crash loses nothing, and verified before it is read.

Each save puts one part for each rank in a folder with a new name. Only when all are on the disk
is the manifest, which names that folder, replaced by a rename. That is the one moment at which
the old checkpoint becomes the new one.
"""

from __future__ import annotations

import errno
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from dpcourse.checkpoint.together import CheckpointError, from_each_rank, together
from dpcourse.comm.world import rank, world_size

FORMAT_VERSION = 1
MANIFEST = "dpcourse-checkpoint.json"
_PARTS = re.compile(r"dpcourse-parts-[0-9a-f]{16}")


class _Part(NamedTuple):
    file: Path
    size: int
    checksum: int


def write(path: Path, tensors: dict[str, Tensor], record: dict[str, Any]) -> None:
    """Every rank calls it, with the `tensors` and the JSON `record` of its own part."""
    first = rank() == 0
    folder = path / f"dpcourse-parts-{from_each_rank(secrets.token_hex(8), 'save')[0]}"
    try:
        with together("save"), naming(path, "save to"):
            if first:
                path.mkdir(parents=True, exist_ok=True)
                _remove_unused_parts(path)
                folder.mkdir()
        with together("save"), naming(part := folder / _part_name(rank()), "write"):
            if not folder.is_dir():
                raise CheckpointError(
                    f"rank {rank()} does not see the folder that rank 0 made in {path}: "
                    "all ranks must save to one path, on a file system that they share"
                )
            write_tensors(part, tensors, {"record": json.dumps(record)})
            summary = {"bytes": part.stat().st_size, "crc32": _checksum(part)}
        parts = [json.loads(each) for each in from_each_rank(json.dumps(summary), "save")]
        with together("save"), naming(path / MANIFEST, "write"):
            if first:
                manifest = {"format_version": FORMAT_VERSION, "folder": folder.name, "parts": parts}
                (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
                _flush(folder / MANIFEST, folder)
                (folder / MANIFEST).replace(path / MANIFEST)
                _flush(path)
    finally:
        if first:
            _remove_unused_parts(path)
    from_each_rank("", "save")  # so that no rank lists the folder while the old parts go


def write_tensors(file: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """A new safetensors file, on the disk by the time this returns."""
    file.touch(exist_ok=False)
    usual = file.stat().st_mode
    save_file(tensors, file, metadata)
    with suppress(OSError):  # some file systems have no modes
        file.chmod(usual)  # safetensors makes it private, whatever the umask
    _flush(file)


def verified_parts(path: Path) -> list[Path]:
    """Each saved rank's file. The ranks share out the checksums, so call it `together`."""
    parts = _read_manifest(path)
    for index, (file, expected, checksum) in enumerate(parts):
        with naming(file, "read"):
            if (size := file.stat().st_size) != expected:
                cause = "truncated" if size < expected else "not the file that was saved"
                raise CheckpointError(f"{file} is {cause}: it has {size} bytes, not {expected}")
            if index % world_size() == rank() and _checksum(file) != checksum:
                raise CheckpointError(f"{file} is damaged or foreign: its checksum is wrong")
    return [part.file for part in parts]


@contextmanager
def naming(file: Path, action: str) -> Iterator[None]:
    """Say which file the system's or safetensors' complaint is about."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, FileExistsError):
            cause = "a file is in the way, and a checkpoint is a folder"
        raise CheckpointError(f"cannot {action} {file}: {cause}") from error


def _read_manifest(path: Path) -> list[_Part]:
    file = path / MANIFEST
    with naming(file, "read"):
        if not file.exists():
            cause = f"{file} is missing" if path.exists() else "it does not exist"
            raise CheckpointError(f"{path} is not a dpcourse checkpoint: {cause}")
        text = file.read_bytes()
    try:
        manifest = json.loads(text)
        if manifest["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{file} has format version {manifest['format_version']}, which is newer than this "
                f"dpcourse's {FORMAT_VERSION}: upgrade dpcourse to load it"
            )
        if not _PARTS.fullmatch(folder := manifest["folder"]) or not manifest["parts"]:
            raise ValueError("it names no parts")
        return [
            _Part(path / folder / _part_name(index), int(part["bytes"]), int(part["crc32"]))
            for index, part in enumerate(manifest["parts"])
        ]
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"{file} is truncated, damaged or foreign: {error}") from error


def _part_name(saved_rank: int) -> str:
    return f"rank-{saved_rank}.safetensors"


def _remove_unused_parts(path: Path) -> None:
    """Those of earlier saves, finished or not. If the manifest cannot be read, none."""
    with suppress(CheckpointError, OSError):
        current = _read_manifest(path)[0].file.parent if (path / MANIFEST).exists() else None
        for folder in path.iterdir():
            if _PARTS.fullmatch(folder.name) and folder != current:
                shutil.rmtree(folder, ignore_errors=True)


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some cannot flush a folder
                raise
        finally:
            os.close(descriptor)
