"""Files and folders that appear whole or not at all, and say which format they are in."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ds_latent.common.errors import UserError

PARTIAL = ".partial"


def partial(path: Path) -> Path:
    """Where `path` is built before it is renamed into place."""
    return path.with_name(f".{path.name}{PARTIAL}")


def may_be_hub_name(name: str) -> bool:
    """It looks like `owner/name`, and is no mistyped path into a folder here."""
    found = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(:.*)?", name)
    return bool(found and not Path(found[1]).exists())


def short_name(source: str) -> str:
    """A hub name whole, and a path without the folders around it, which are private."""
    is_file = Path(source.partition(":")[0]).suffix[1:].isalpha()
    return source if may_be_hub_name(source) and not is_file else Path(source).name


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A failure of the disk becomes an OSError about `path`, whichever library met it."""
    try:
        yield
    except Exception as error:
        # shutil quotes the number, and so do the libraries that are written in Rust.
        quoted = re.search(r"(?:os error|\[Errno) (\d+)", str(error))
        if isinstance(error, UserError | FileNotFoundError) or not quoted:
            raise
        raise OSError(int(quoted[1]), os.strerror(int(quoted[1])), str(path)) from None


def write_text(path: Path, text: str) -> None:
    draft = partial(path)
    try:
        with writing(path):
            draft.write_text(text, encoding="utf-8")
            sync(draft)
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def json_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows)


def strict_json(value: Any) -> Any:
    """A copy with null for NaN and infinity, which strict JSON lacks."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def empty_folder(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    return path


def remove_folder(path: Path) -> None:
    """Rename first, so that a kill leaves no half-deleted folder under the real name."""
    doomed = partial(path.with_name(f"{path.name}.old"))
    shutil.rmtree(doomed, ignore_errors=True)
    path.rename(doomed)
    # NFS keeps a folder while one of its files is mapped.
    shutil.rmtree(doomed, ignore_errors=True)


def publish_folder(draft: Path, path: Path) -> None:
    for entry in (*draft.rglob("*"), draft):
        sync(entry)
    if path.exists():
        remove_folder(path)
    draft.rename(path)
    sync(path.parent)


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yields an empty draft to fill, which then takes the place of `folder`."""
    draft = partial(folder := folder.resolve())
    try:
        with writing(folder):
            yield empty_folder(draft)
            publish_folder(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_manifest(path: Path, format_version: int, content: dict[str, Any]) -> None:
    libraries = {
        name: version(name) for name in ("ds-latent", "torch", "transformers", "deepspeed")
    }
    manifest = {"format": format_version, "libraries": libraries, **content}
    write_text(path, json.dumps(manifest, indent=2) + "\n")


def read_manifest(path: Path, format_version: int) -> dict[str, Any]:
    """Raises ValueError for a damaged file, and UserError for one from a later release."""
    manifest = json.loads(path.read_bytes())
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise ValueError(f"{path.name} names no format")
    found, libraries = manifest.pop("format"), manifest.pop("libraries", {})
    if found > format_version:
        raise UserError(
            f"{path} is in format {found}, written by ds-latent {libraries.get('ds-latent')}; "
            f"this release reads up to format {format_version}. Upgrade ds-latent."
        )
    return manifest
