"""`ds-latent init`: give a user their own copies of the recipes and launch files."""

import shutil
from collections.abc import Iterator
from pathlib import Path

# In a checkout these are links to the folders at the top; a wheel holds their files.
_TEMPLATES = Path(__file__).parents[1] / "templates"


def copy_templates(destination: Path) -> Iterator[str]:
    for source in sorted(_TEMPLATES.glob("*/*")):
        target = destination / source.relative_to(_TEMPLATES)
        if target.exists() or target.is_symlink():
            yield f"kept   {target}, which exists"
            continue
        target.parent.mkdir(exist_ok=True)
        shutil.copy(source, target)
        yield f"wrote  {target}"
