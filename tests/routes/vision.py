"""Images through a real server and the OpenAI client, against transformers.

python -m tests.routes.vision [smolvlm | text_only | a name from tests.support.pictures ...]
"""

import base64
import io
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
import transformers

from tests.support import pictures
from tests.support.pictures import picture, words
from tests.support.server import SMOL, serving

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
RED, BLUE = picture("red"), picture("blue")


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def ask(server, *parts, max_tokens=4, **fields):
    def content(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        data = base64.b64encode(part if isinstance(part, bytes) else encoded(part)).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    return server.client.chat.completions.create(
        model="model",
        messages=[{"role": "user", "content": list(map(content, parts))}],
        temperature=0,
        max_tokens=max_tokens,
        logprobs=True,
        extra_body={"return_token_ids": True} | fields,
    )


def compare(reply, model, processor, *parts, **options):
    """The largest difference in a logprob, and whether transformers would choose those tokens."""
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    messages = [
        {"role": "user", "content": [{"type": k, k: x} for k, x in zip(kinds, parts, strict=True)]}
    ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    inputs = processor(text=[text], images=[images], return_tensors="pt", **options)
    assert inputs.input_ids[0].tolist() == reply.prompt_token_ids
    new = torch.tensor([reply.choices[0].token_ids])
    for name, value in inputs.items():
        if value.shape == (1, len(reply.prompt_token_ids)):
            more = new if name == "input_ids" else torch.full_like(new, name == "attention_mask")
            inputs[name] = torch.cat([value, more], 1)
    with torch.no_grad():
        rows = model(**inputs).logits[0, -1 - new.shape[1] : -1].log_softmax(-1)
    ours = [token.logprob for token in reply.choices[0].logprobs.content]
    error = np.abs(rows.gather(1, new.T)[:, 0].numpy() - ours).max()
    assert error < 2e-4, error
    return error, rows.argmax(-1).tolist() == new[0].tolist()


def refusal(server, *parts):
    with pytest.raises(openai.APIStatusError) as error:
        ask(server, *parts)
    assert error.value.status_code in (400, 422), error.value
    return f"HTTP {error.value.status_code}, {error.value.body['message']}"


def smolvlm():
    size = {"size": {"longest_edge": 512}}  # One tile. Its default of 17 takes a CPU minutes.
    flags = ["--dtype=float32", "--max-model-len=2048", f"--mm-processor-kwargs={json.dumps(size)}"]
    parts = (picture("red", size=(300, 300)), "What colour is the circle?")
    with serving(SMOLVLM, "portable", *flags) as server, ThreadPoolExecutor() as others:
        other = others.submit(ask, server, *parts, max_tokens=12)
        for damaged in (b"not an image", encoded(RED)[:100]):
            yield refusal(server, damaged, "What is this?")
        reply = other.result()
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    error, is_same = compare(reply, model, processor, *parts, **size)
    assert is_same and "red" in reply.choices[0].message.content.lower()
    yield f"{reply.choices[0].message.content!r} as in transformers, logprobs within {error:.1g}"


def text_only():
    with serving(SMOL, "portable", "--max-model-len=256") as server:
        yield refusal(server, RED, "What is this?")
        assert ask(server, "Hello").choices[0].message.content


def tiny(name, *flags):
    flags += ("--dtype=float32", "--max-model-len=1024", "--block-size=16")
    start, end = words(0, 37), words(1, 60)
    with tempfile.TemporaryDirectory() as folder:
        theirs = pictures.save(Path(folder), name)
        with serving(folder, "portable", "--max-num-batched-tokens=80", *flags) as server:
            hits, errors = [], []
            for parts in ((start, RED, end), (start, RED, end, BLUE, "w01"), (start, BLUE, end)):
                reply = ask(server, *parts, allowed_token_ids=list(range(8, 108)))
                errors.append(compare(reply, *theirs, *parts)[0])
                hits.append(reply.usage.prompt_tokens_details.cached_tokens)
    assert hits[1] > 37 + 36 and hits[2] <= 37, hits
    yield f"logprobs within {max(errors):.1g}; cached tokens {hits}"


if __name__ == "__main__":
    checks = {"smolvlm": smolvlm, "text_only": text_only}
    checks |= {name: lambda name=name: tiny(name) for name in pictures.MODELS}
    checks["pipeline"] = lambda: tiny("qwen3_vl", "--pipeline-parallel-size=2")
    checks["tensor"] = lambda: tiny("qwen3_5", "--tensor-parallel-size=2")
    for name in sys.argv[1:] or checks:
        for line in checks[name]():
            print(f"{name}: {line}", flush=True)
