"""`ds-latent prepare` pins a hub name to the copy that it fetched.

Without a network, the hub's client retries every file for minutes before it uses its cache.
"""

from pathlib import Path
from urllib.parse import quote

from huggingface_hub import try_to_load_from_cache

from ds_latent.common import files
from ds_latent.common.environment import cache_folder


def locate(source: str | Path) -> str | Path:
    """The pinned copy of a hub name, while it exists; otherwise `source` itself."""
    if Path(source).exists() or not _pin_of(source).is_file():
        return source
    copy = Path(_pin_of(source).read_text())
    return copy if (copy / "config.json").exists() else source


def pin(source: str) -> None:
    """Call it once the model has been loaded by name."""
    if not Path(source).exists():
        config = Path(str(try_to_load_from_cache(source, "config.json")))
        cache_folder().mkdir(parents=True, exist_ok=True)
        files.write_text(_pin_of(source), str(config.parent))


def unpin(source: str) -> None:
    if not Path(source).exists():
        _pin_of(source).unlink(missing_ok=True)


def _pin_of(source: str | Path) -> Path:
    return cache_folder() / f"{quote(str(source), safe='')}.pin"
