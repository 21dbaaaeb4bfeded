"""Check a file that a command is asked to write, before the work that fills it."""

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
    for parent in target.parents:
        if (parent / MANIFEST).is_file() and RunFolder(parent).owns(target):
            raise UserError(f"--out {out} belongs to the run in {parent}; name another file")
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
