"""What the server loads for the check of the real agents: scripted replies, and a record.

The model answers the cue that stands last in its prompt. Cues are in the user's messages and in the
files that tools read, so a session advances only if each result reaches the model.
"""

import json
import os
import time
from pathlib import Path

from transformers import AutoTokenizer
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

FOLDER_VARIABLE = "AGENTS_CHECK_FOLDER"  # It names the folder of the records and of `RESTARTED`.
RESTARTED = "restarted"
NUM_DENSE_FILES = 6

# For each agent, its tools for an image and for a command, each with the name of its argument.
TOOLS = {
    "claude": (("Read", "file_path"), ("Bash", "command")),
    "codex": (("view_image", "path"), ("exec_command", "cmd")),
    "opencode": (("read", "filePath"), ("bash", "command")),
}
SUMMARY = "<summary>The user had some files read. cue-summary</summary>"


def _replies(agent):
    def call(tool, argument, value):
        parameter = f"<parameter={argument}>\n{value}\n</parameter>"
        return f"<tool_call>\n<function={tool}>\n{parameter}\n</function>\n</tool_call>"

    view, run = TOOLS[agent]
    return {
        "cue-look": call(*view, "picture.png"),
        "[An image was left out": call(*run, "cat large.txt"),
        "cue-large": "I have read the large file.",
        "cue-thanks": "You are welcome.",
        "cue-restart": call(*run, "cat small.txt"),
        "cue-small": "I have read the small file.",
        "cue-overflow": "\n".join(call(*run, f"cat dense{n}.txt") for n in range(NUM_DENSE_FILES)),
        "cue-dense": "I have read the dense files.",
        "cue-summary": "I have read the dense files.",
        "Respond with TEXT ONLY": SUMMARY,  # Claude Code asks for a summary with its tools on.
        "cue-goodbye": "Goodbye.",
    }


def _record(name, **fields):
    with Path(os.environ[FOLDER_VARIABLE], name).open("a") as file:
        print(json.dumps(fields), file=file)


class Replies(LogitsProcessor):
    """Forces each token of the reply, and records each prompt in prompts.jsonl."""

    def __init__(self, vllm_config, req_states):
        self._tokenizer = AutoTokenizer.from_pretrained(vllm_config.model_config.tokenizer)
        self._states, self._replies = req_states, {}

    def add_request(self, req_idx, sampling_params):
        size = int(self._states.prompt_len.np[req_idx])
        prompt = self._tokenizer.decode(self._states.all_token_ids.np[req_idx, :size].tolist())
        names = [name for name, (_, run) in TOOLS.items() if f'"name": "{run[0]}"' in prompt]
        agent, cue, reply = (
            None,
            None,
            SUMMARY,
        )  # A request without tools is for a summary or title.
        if names:
            agent, replies = names[0], _replies(names[0])
            cue = max(replies, key=prompt.rfind)
            reply = replies[cue]
        _record("prompts.jsonl", agent=agent, cue=cue, size=size, compacted="cue-summary" in prompt)
        text = f"{reply}<|im_end|>"
        if prompt.endswith("<think>\n"):
            text = f"Let me think about {size} tokens.\n</think>\n\n{text}"
        stalls = cue == "cue-restart" and not Path(os.environ[FOLDER_VARIABLE], RESTARTED).exists()
        if stalls:  # It thinks until the server is stopped.
            text = "Hmm. " * 3000
        self._replies[req_idx] = (
            size,
            self._tokenizer.encode(text, add_special_tokens=False),
            stalls,
        )
        return True

    def apply(self, logits, ctx):
        is_idle = True
        for row, req_idx in enumerate(ctx.idx_mapping_np):
            size, reply, stalls = self._replies[req_idx]
            position = min(ctx.seq_lens_upper_bound_np[row] - size, len(reply) - 1)
            logits[row] = float("-inf")
            logits[row, reply[position]] = 0
            is_idle &= stalls
        time.sleep(0.2 * is_idle)
        return logits


class Responses:
    """ASGI middleware that records how each of the agents' requests ended, in responses.jsonl."""

    def __init__(self, app):
        self._app = app

    async def __call__(self, scope, receive, send):
        messages = []

        async def keep(message):
            messages.append(message)
            await send(message)

        await self._app(scope, receive, keep)
        if scope.get("method") == "POST" and messages:
            body = b"".join(message.get("body", b"") for message in messages).decode()
            _record("responses.jsonl", path=scope["path"], status=messages[0]["status"], body=body)
