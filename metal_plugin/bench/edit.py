"""The conversation of the `edit` workload: an agent has read a source file, and now rewrites it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike

_PATH = "shop/stockroom.py"
SOURCE = '''\
"""Counts what is on the shelves."""

import json
from pathlib import Path


class Stockroom:
    def __init__(self, items=None):
        self.items = dict(items or {})

    def receive(self, name, count):
        if count <= 0:
            raise ValueError(f"Cannot receive {count} of {name}.")
        self.items[name] = self.items.get(name, 0) + count

    def ship(self, name, count):
        available = self.items.get(name, 0)
        if count > available:
            raise LookupError(f"Only {available} of {name} are left.")
        self.items[name] = available - count

    def running_low(self, threshold=5):
        """Return the names to order again, with the scarcest first."""
        low = [name for name, left in self.items.items() if left < threshold]
        return sorted(low, key=self.items.get)

    def save(self, path):
        text = json.dumps(self.items, indent=2, sort_keys=True)
        Path(path).write_text(text + "\\n", encoding="utf-8")

    @classmethod
    def load(cls, path):
        return cls(json.loads(Path(path).read_text(encoding="utf-8")))
'''
_OLD_NAME, _NEW_NAME = "count", "quantity"
_LANDMARK, _ENDING = "class Stockroom", ")))"  # No template escapes these parts of the file.
EDITED = SOURCE.replace(_OLD_NAME, _NEW_NAME)
_TASK = f"In {_PATH}, rename the parameter {_OLD_NAME} to {_NEW_NAME}. Write the whole file again."


def _tool(name: str, description: str, *parameters: str) -> dict[str, Any]:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


_TOOLS = [
    _tool("read_file", "Return the text of a file.", "path"),
    _tool("write_file", "Replace the text of a file.", "path", "content"),
]


def _call(call_id: str, name: str, **arguments: str) -> dict[str, Any]:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


# Some templates insist on ids of nine letters and digits.
_MESSAGES = [
    {"role": "user", "content": _TASK},
    _call("call00001", "read_file", path=_PATH),
    {"role": "tool", "tool_call_id": "call00001", "name": "read_file", "content": SOURCE},
    _call("call00002", "write_file", path=_PATH, content=EDITED),
]


def _without_tools(message: dict[str, Any]) -> dict[str, str]:
    """Return a message as plain text, with a tag around each argument of a call."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}</tool_response>"}
    text = message["content"]
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        tags = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
        text += f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"
    return {"role": message["role"], "content": text}


def edit_texts(tokenizer: "TokenizerLike") -> tuple[str, str]:
    """Return the prompt, which ends inside the call that writes the file, and the right reply.

    The model's own template marks up and escapes the calls, if it can write them. The prompt runs
    to the first change, so that no model reasons first, and a small one sees what is wanted. It
    has its special tokens already.
    """
    plain = [_without_tools(message) for message in _MESSAGES]
    for messages, tools in ((_MESSAGES, _TOOLS), (plain, None)):
        try:
            text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except Exception:  # A template is a program, and can raise anything.
            continue
        if text.count(_LANDMARK) == 2:  # Otherwise it has dropped the result or the call.
            break
    else:
        turns = (f"{message['role']}:\n{message['content']}" for message in plain)
        text = (getattr(tokenizer, "bos_token", None) or "") + "\n\n".join(turns)
    start = text.index(_NEW_NAME, text.rindex(_LANDMARK)) + len(_NEW_NAME)
    # The reply stops at the file's last line, since what a model writes after its turn is noise.
    return text[:start], text[start : text.rindex(_ENDING) + len(_ENDING)]
