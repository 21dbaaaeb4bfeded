"""Check a file or folder that a command is asked to write, before the work that fills it."""

from collections.abc import Callable, Iterable
from pathlib import Path

from ds_latent.common import files
from ds_latent.common.errors import UserError, describe_error
from ds_latent.runs.run_folder import MANIFEST, RunFolder

_ENOUGH_TO_TELL = 2**22


def claim_output(
    out: Path, kind: str, is_ours: Callable[[bytes], bool], inputs: Iterable[Path] = ()
) -> Path:
    """The file to write, with links followed. It replaces only an earlier one of its `kind`.

    `is_ours` tells such a file by its first bytes.
    """
    target = out.expanduser().resolve()
    _require_unowned(target, f"--out {out}")
    if target.exists():
        if not target.is_file() or any(p.exists() and target.samefile(p) for p in inputs):
            raise UserError(f"--out {out} is a folder, a device or an input; name a new file")
        with target.open("rb") as stream:
            start = stream.read(_ENOUGH_TO_TELL)
        if start and not is_ours(start):
            raise UserError(f"--out {out} exists and is not {kind}; name a new file")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        files.partial(target).touch()
        files.partial(target).unlink()
    except OSError as error:
        raise UserError(f"cannot write --out {out}: {describe_error(error)}") from None
    return target


def claim_model_folder(out: Path) -> Path:
    """A new or empty folder. Of a run's own names, only `model` will do."""
    target = out.resolve()
    if not (target.name == "model" and (target.parent / MANIFEST).is_file()):
        _require_unowned(target, str(out))
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already; choose a new or empty folder")
    return out


def _require_unowned(target: Path, shown: str) -> None:
    """A new file can also spoil a run or a model, whose readers would pick it up."""
    for inside in (target, *target.parents):
        parent = inside.parent
        is_runs = (parent / MANIFEST).is_file() and RunFolder(parent).owns(target)
        is_models = (parent / "ds_latent.json").is_file() and inside.name in ("policy", "explainer")
        if is_runs or is_models:
            raise UserError(
                f"{shown} belongs to the {'run' if is_runs else 'model'} in {parent}; name another"
            )
