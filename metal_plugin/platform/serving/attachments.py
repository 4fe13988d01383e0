"""Puts a note in place of each attachment in a conversation that the model cannot take.

A client sends its whole history with every turn, so a refusal of one attachment would end the
session. Only what the user has just sent is left for vLLM to refuse, since the user can act on it.
"""

import re
from typing import Any

from vllm.config import ModelConfig

from metal_plugin.platform.serving.fields import Fields

# The keys are the types of content parts in the Chat, Messages and Responses APIs.
_FILES = dict.fromkeys(("file", "document", "input_file"), "A file")  # vLLM reads none of these.
_MEDIA = {
    **dict.fromkeys(("image_url", "image", "input_image"), "An image"),
    **dict.fromkeys(("audio_url", "input_audio"), "A recording"),
    "video_url": "A video",
}
_NOTE = "[{} was left out here, because this model cannot take it. Go on without it.]"
# Where tool results can hold only text, clients follow them with a user message that says this.
_TOOL_CAPTION = "from tool result"


def replace_attachments(fields: Fields, name: str, model_config: ModelConfig) -> None:
    """Replace the attachments in the field `name`, which holds the conversation."""
    nouns = _FILES if model_config.supports_multimodal_inputs else _FILES | _MEDIA
    # A quote inside a text has a backslash, so an ordinary conversation is never parsed.
    if not re.search(f'"(?:{"|".join(nouns)})"'.encode(), fields.raw.get(name, b"")):
        return
    history = fields.get(name)
    turns, text_type = _objects(history), "input_text" if name == "input" else "text"
    just_sent, is_changed = _just_sent(turns), False
    for turn in turns:
        own = _objects(turn.get("content")) + _objects(turn.get("output"))
        in_results = [part for result in own for part in _objects(result.get("content"))]
        for part in in_results if turn is just_sent else in_results + own:
            if noun := nouns.get(str(part.get("type"))):
                part.clear()
                part.update(type=text_type, text=_NOTE.format(noun))
                is_changed = True
    if is_changed:
        fields.set(name, history)


def _just_sent(turns: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the last user message, unless a tool has run since, or it carries a tool's media."""
    index = max((i for i, turn in enumerate(turns) if turn.get("role") == "user"), default=None)
    if index is None or any(map(_has_tool_result, turns[index + 1 :])):
        return None
    texts = [part["text"] for part in _objects(turns[index].get("content")) if "text" in part]
    follows_tool = any(map(_has_tool_result, turns[max(index - 1, 0) : index + 1]))
    is_from_tool = follows_tool and (not texts or _TOOL_CAPTION in str(texts[0]))
    return None if is_from_tool else turns[index]


def _has_tool_result(turn: dict[str, Any]) -> bool:
    """Return whether this is a tool's result, as Chat, Responses or Messages has it."""
    kinds = [part.get("type") for part in _objects(turn.get("content"))]
    return turn.get("role") == "tool" or "output" in turn or "tool_result" in kinds


def _objects(value: object) -> list[dict[str, Any]]:
    """Return the objects in a JSON list. vLLM says what is wrong with any other shape."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
