"""Write docs/settings.md from the config's own docstrings and defaults: `make docs`."""

import re
from itertools import groupby
from pathlib import Path

from ds_latent.cli.arguments import default_of
from ds_latent.config.loading import LISTS
from ds_latent.config.schema import SETTINGS
from ds_latent.config.yaml_files import MOST_BYTES, MOST_LEVELS, MOST_VALUES

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"

HEAD = f"""\
<!-- Written by `make docs` from ds_latent/config/schema.py and tools/settings_page.py. -->

# Settings

A config is YAML, with the sections below. `model.path`, `data.train`, `run.dir` and a target are
enough to train:

```yaml
model:
  path: openai-community/gpt2
data:
  train: train.jsonl
run:
  dir: runs/sft
train:
  epochs: 6
```

- A later `--config` overrides an earlier one, and `--section.key VALUE` overrides both. `null`
  unsets an optional value. [Python](python.md#train) takes the same keys.
- A repeated flag of a list adds up, and that list replaces the file's. The lists are
  {", ".join(f"`{key}`" for key in LISTS)}.
- Relative paths start at the working folder.
- SFT ignores `rl` and all of `reward` but its matcher; RL ignores `sft`.
- A file may not set a key twice. It may have {MOST_BYTES:,} bytes, {MOST_LEVELS} levels, and
  {MOST_VALUES:,} values with its aliases written out.
"""


def page() -> str:
    lines = [HEAD]
    for section, keys in groupby(SETTINGS, key=lambda key: key.partition(".")[0]):
        lines += [f"## {section}", "", "| Key | Meaning |", "|---|---|", *map(row, keys), ""]
    return "\n".join(lines)


def row(key: str) -> str:
    meaning = " ".join(f"{SETTINGS[key].description} {default_of(key)}".split())
    # Markdown would end the cell at a bar, and a flag is easier to copy as code.
    meaning = re.sub(r"--[\w.]+ '[^']*'", r"`\g<0>`", meaning.replace("|", r"\|"))
    return f"| `{key}` | {meaning} |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
