"""Images through a real server and the OpenAI client, against transformers."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers

from tests.support import pictures
from tests.support.pictures import picture, words
from tests.support.server import SMOL, serving

pytestmark = pytest.mark.routes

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
    """Assert that a reply has transformers' prompt and logprobs.

    Return the largest difference in a logprob, and whether transformers would choose those tokens.
    """
    kinds = ["text" if isinstance(part, str) else "image" for part in parts]
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    messages = [{"role": "user", "content": content}]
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
    """Assert that the request is refused as the client's fault, and describe the error."""
    with pytest.raises(openai.APIStatusError) as error:
        ask(server, *parts)
    assert error.value.status_code in (400, 422), error.value
    return f"HTTP {error.value.status_code}, {error.value.body['message']}"


def test_smolvlm_answers_beside_damaged_images(record_property):
    size = {"size": {"longest_edge": 512}}  # One tile. Its default of 17 takes a CPU minutes.
    flags = ["--dtype=float32", "--max-model-len=2048", f"--mm-processor-kwargs={json.dumps(size)}"]
    parts = (picture("red", size=(300, 300)), "What colour is the circle?")
    with serving(SMOLVLM, "portable", *flags) as server, ThreadPoolExecutor() as others:
        other = others.submit(ask, server, *parts, max_tokens=12)
        for damaged in (b"not an image", encoded(RED)[:100]):
            record_property("refusal", refusal(server, damaged, "What is this?"))
        reply = other.result()
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    error, is_same = compare(reply, model, processor, *parts, **size)
    record_property("reply", reply.choices[0].message.content)
    record_property("logprobs within", f"{error:.1g}")
    assert is_same and "red" in reply.choices[0].message.content.lower()


def test_a_text_only_model_refuses_an_image(record_property):
    with serving(SMOL, "portable", "--max-model-len=256") as server:
        record_property("refusal", refusal(server, RED, "What is this?"))
        assert ask(server, "Hello").choices[0].message.content


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *(pytest.param(name, (), id=name) for name in pictures.MODELS),
        pytest.param("qwen3_vl", ("--pipeline-parallel-size=2",), id="pipeline"),
        pytest.param("qwen3_5", ("--tensor-parallel-size=2",), id="tensor"),
    ],
)
def test_a_tiny_model_and_its_prefix_cache(name, flags, tmp_path, record_property):
    flags += ("--dtype=float32", "--max-model-len=1024", "--block-size=16")
    start, end = words(0, 37), words(1, 60)
    model, processor = pictures.save(tmp_path, name)
    hits, errors = [], []
    with serving(tmp_path, "portable", "--max-num-batched-tokens=80", *flags) as server:
        for parts in ((start, RED, end), (start, RED, end, BLUE, "w01"), (start, BLUE, end)):
            reply = ask(server, *parts, allowed_token_ids=list(range(8, 108)))
            errors.append(compare(reply, model, processor, *parts)[0])
            hits.append(reply.usage.prompt_tokens_details.cached_tokens)
    record_property("logprobs within", f"{max(errors):.1g}")
    record_property("cached tokens", hits)
    # The second prompt hits the 37 words and the image. The third has another image after them.
    assert hits[1] > 37 + 36 and hits[2] <= 37
