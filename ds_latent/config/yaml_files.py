"""Read YAML strictly, and within limits that no file of settings comes near."""

from pathlib import Path
from typing import Any

import yaml

from ds_latent.common.errors import UserError, first_line

MOST_BYTES = 2**20
MOST_VALUES = 20_000
"""With every alias written out."""
MOST_LEVELS = 32


class _StrictLoader(yaml.SafeLoader):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._values = self._level = self._deepest = 0
        # For each finished node: the values in it, and the levels beneath it.
        self._sizes: dict[yaml.Node | None, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        values_before, deepest_before = self._values, self._deepest
        self._values, self._level = self._values + 1, self._level + 1
        self._deepest = self._level
        self._check(mark)
        node = super().compose_node(parent, index)
        if not is_alias:
            self._sizes[node] = self._values - values_before, self._deepest - self._level
        elif node in self._sizes:
            values, levels = self._sizes[node]
            self._values, self._deepest = values_before + values, self._level + levels
            self._check(mark)
        else:
            raise yaml.MarkedYAMLError(None, None, "an alias holds itself", mark)
        self._level, self._deepest = self._level - 1, max(self._deepest, deepest_before)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        # PyYAML lets a second `train:` section drop the first in silence.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def _check(self, mark: yaml.Mark) -> None:
        if self._values > MOST_VALUES:
            problem = f"more than {MOST_VALUES:,} values, with its aliases written out"
            raise yaml.MarkedYAMLError(None, None, problem, mark)
        if self._deepest > MOST_LEVELS:
            raise yaml.MarkedYAMLError(None, None, f"nested more than {MOST_LEVELS} deep", mark)


def parse_yaml(text: str | bytes, source: object) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source}: not YAML text ({first_line(error)})") from None


def read_yaml(file: Path) -> dict[Any, Any]:
    try:
        with file.open("rb") as stream:
            text = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the config {file}: {error.strerror}") from None
    if len(text) > MOST_BYTES:
        raise UserError(f"{file}: a config may have {MOST_BYTES:,} bytes at most")
    content = parse_yaml(text, file) or {}
    if not isinstance(content, dict):
        raise UserError(f"{file}: expected sections such as `model:` and `train:`")
    return content
