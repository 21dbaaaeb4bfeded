"""The question and the reply in a conversation: chat messages, or ShareGPT's turns."""

import re
from typing import Any

from ds_latent.data.cells import as_text, unpack_cell

Messages = list[tuple[str, Any]]
"""Each one's role and content."""

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def as_messages(value: Any) -> Messages | None:
    """None unless `value` is a conversation, or one that was written into a cell."""
    if isinstance(value, str):
        if not _IN_A_CELL.match(value):
            return None
        value = unpack_cell(value)
    turns = value if isinstance(value, list) else [value]
    if not turns or not all(isinstance(t, dict) and ("role" in t or "from" in t) for t in turns):
        return None
    roles = [str(turn.get("role") or turn.get("from")).lower() for turn in turns]
    contents = [turn.get("content", turn.get("value")) for turn in turns]
    return [(_ROLES.get(role, role), text) for role, text in zip(roles, contents, strict=True)]


def question_in(value: Any) -> Any:
    """What a conversation asks, after any system message. Any other value stays as it is."""
    if (messages := as_messages(value)) is None:
        if isinstance(value, str) and _IN_A_CELL.match(value):
            raise ValueError(f"the question's chat messages cannot be read: {value!r:.60}")
        return value
    asked = [(role, text) for role, text in messages if role != "system" or text]
    asked = asked[:-1] if messages[-1][0] == "assistant" else asked
    if [role for role, _ in asked] not in (["user"], ["system", "user"]):
        raise ValueError(
            "a conversation should have one user message, with at most a system message before it "
            f"and a reply after it; got {', '.join(role for role, _ in messages):.100}"
        )
    return "\n\n".join(_content(text) for _, text in asked)


def reply_in(value: Any) -> Any:
    """A conversation's closing reply, if it has one. Any other value stays as it is."""
    if (messages := as_messages(value)) is None:
        return value
    role, text = messages[-1]
    return _content(text) if role == "assistant" else None


def _content(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and p.get("text") for p in value):
        value = "\n".join(str(part["text"]) for part in value)
    return as_text(value, "a message")
