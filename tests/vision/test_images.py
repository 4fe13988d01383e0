"""Tiny vision models through the real engine, against transformers."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from vllm import EngineArgs, SamplingParams

from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.features.multimodal.feature import MultiModalFeature
from metal_plugin.features.multimodal.images import Images
from tests.support import drafts, pictures
from tests.support.backends import BACKENDS, SHADERS
from tests.support.engine import engine
from tests.support.pictures import MODELS, picture, their_logprobs, words

OPTIONS = {"skip_tokenizer_init": False, "block_size": 16, "max_model_len": 1024, "record": False}
PARAMS = SamplingParams(
    temperature=0, max_tokens=4, logprobs=5, allowed_token_ids=list(range(8, 108))
)
RED, BLUE, TALL = picture("red"), picture("blue"), picture("green", "square", (40, 88))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            made[name] = (folder, *pictures.save(folder, name))
        return made[name]

    return get


def check(running, theirs, *requests):
    prompts = [
        {"prompt": text} | ({"multi_modal_data": {"image": images}} if images else {})
        for text, images in requests
    ]
    outputs = running.llm.generate(prompts, PARAMS, use_tqdm=False)
    for (text, images), output in zip(requests, outputs, strict=True):
        reply = output.outputs[0]
        expected = their_logprobs(*theirs, text, images, reply.token_ids)
        errors = [
            own.logprob - row[token]
            for row, top in zip(expected, reply.logprobs, strict=True)
            for token, own in top.items()
        ]
        assert np.abs(errors).max() < 5e-5  # The other kind of GELU gives 3e-4.
    return [output.num_cached_tokens for output in outputs]


def test_a_tower_in_a_file_of_its_own(saved, tmp_path):
    source, *theirs = saved("qwen3_5")
    folder = shutil.copytree(source, tmp_path / "model")
    weights = mx.load(source / "model.safetensors")
    tower = {name: weights.pop(name) for name in list(weights) if "visual" in name}
    mx.save_safetensors(folder / "model.safetensors", weights)
    mx.save_safetensors(folder / "optiq_vision.safetensors", tower)
    (folder / "._optiq_vision.safetensors").write_bytes(b"\0\5\26\7" * 99)
    with engine(folder, **OPTIONS) as running:
        check(running, theirs, (f"{words(0, 5)} {MODELS['qwen3_5'][1]} {words(1, 5)}", [RED]))


@pytest.mark.parametrize(
    "name, backend", [(x, y) for x in MODELS for y in (BACKENDS[:1] if "moe" in x else BACKENDS)]
)
def test_logprobs_are_those_of_transformers(saved, name, backend):
    folder, *theirs = saved(name)
    mark, start = MODELS[name][1], words(0, 37)
    with engine(folder, backend, max_num_batched_tokens=80, **OPTIONS) as running:
        tower, encoded = running.feature(Images), []
        encode = tower._encode
        tower._encode = lambda item: encoded.append(item) or encode(item)

        # Steps end inside an image, or before it where it must stay whole.
        one = f"{start} {mark} {words(1, 40)}"
        two = f"{words(2, 3)} {mark} {words(3, 2)} {mark} {words(4, 5)}"
        check(running, theirs, (one, [RED]), (words(5, 9), []), (two, [TALL, RED]))
        assert len(encoded) in (2, 3)  # The encoder cache may be too small to keep RED.

        encoded.clear()
        (hit,) = check(running, theirs, (f"{one} {mark} {words(6, 3)}", [RED, TALL]))
        assert hit > 37 + 36 and len(encoded) <= 1
        (other,) = check(running, theirs, (one, [BLUE]))
        assert other <= 37

        encoded.clear()
        yellow = picture("yellow")
        check(running, theirs, (f"{words(7, 2)} {mark} {words(8, 2)} {mark} w01", [yellow, yellow]))
        assert len(encoded) == 1


@pytest.mark.parametrize("backend", SHADERS[:1])
def test_with_drafts_and_after_sleep(saved, tmp_path, backend):
    folder, *theirs = saved("qwen3_5")
    options = drafts.options("draft_model", folder) | {"enable_sleep_mode": True}
    request = (f"{words(0, 5)} {MODELS['qwen3_5'][1]} {words(1, 5)}", [TALL])
    with engine(folder, backend, **OPTIONS, **options) as running:
        with drafts.eager(running) as made:
            check(running, theirs, request)
        assert made
        running.llm.sleep(1)
        running.llm.wake_up()
        check(running, theirs, request)


def test_the_plan_counts_the_tower_unless_it_is_left_out(saved):
    folder, *theirs = saved("gemma4")
    with engine(folder, **OPTIONS) as running:
        both, (feature,) = running.worker.plan, running.worker.features
        sketched = MemoryProfile([], 0, 1, 1).with_modules(feature.sketch_modules())
        added = feature.add_memory_needs(sketched)
        assert added.scratch > 0 and added.min_step_tokens >= 70 + 2
    with engine(folder, language_model_only=True, **OPTIONS) as running:
        check(running, theirs, (words(0, 9), []))
        assert running.feature(Images) is None
        assert running.worker.plan.weights == both.weights - added.weights


def test_the_plan_counts_the_cache_of_processed_images(saved):
    folder, scratch = str(saved("gemma4")[0]), {}
    for given in ({}, {"mm_processor_cache_gb": 4.0}, {"mm_processor_cache_gb": 0}):
        vllm_config = EngineArgs(folder, dtype="float32", **given).create_engine_config()
        size = vllm_config.model_config.multimodal_config.mm_processor_cache_gb
        needs = MultiModalFeature(vllm_config).add_memory_needs(MemoryProfile([], 0, 1, 1))
        scratch[size] = needs.scratch
    assert {size: x - scratch[0] for size, x in scratch.items()} == {0.5: 2**29, 4: 2**32, 0: 0}


@pytest.mark.parametrize("flag", ["max_num_batched_tokens", "long_prefill_token_threshold"])
def test_a_step_that_cannot_hold_an_image_is_refused(saved, flag):
    with (
        pytest.raises(ValueError, match=f"Raise --{flag.replace('_', '-')}"),
        engine(saved("gemma3")[0], **OPTIONS, **{flag: 36}),
    ):
        pass


def test_a_request_whose_image_fits_in_no_step_is_refused(saved):
    folder, *theirs = saved("gemma4")
    mark = MODELS["gemma4"][1]
    with engine(folder, max_num_batched_tokens=80, **OPTIONS) as running:
        request = {"prompt": f"{words(0, 3)} {mark}", "multi_modal_data": {"image": [RED]}}
        request["mm_processor_kwargs"] = {"max_soft_tokens": 140}
        running.llm.llm_engine.input_processor.mm_encoder_cache_size = 8192  # As in a server.
        (reply,) = running.llm.generate(request, PARAMS, use_tqdm=False)[0].outputs
        assert reply.finish_reason == "error" and "step, which has 80" in reply.stop_reason
        check(running, theirs, (request["prompt"], [RED]))


def with_processor(folder, copy, change):
    file = shutil.copytree(folder, copy / "model") / "processor_config.json"
    settings = json.loads(file.read_text())
    change(settings)
    file.write_text(json.dumps(settings))
    return file.parent


def test_the_processor_as_mlx_vlm_names_it(saved, tmp_path):
    folder, *theirs = saved("qwen3_vl")
    name = {"image_processor_type": "Qwen3VLImageProcessor"}
    folder = with_processor(folder, tmp_path, lambda x: x["image_processor"].update(name))
    with engine(folder, **OPTIONS) as running:
        # It is larger than the checkpoint's limit, which stays in force.
        check(
            running, theirs, (f"w01 {MODELS['qwen3_vl'][1]} w02", [picture("red", size=(200, 200))])
        )


@pytest.mark.parametrize("parts", [["video_processor"], ["video_processor", "feature_extractor"]])
def test_a_conversion_without_video_or_audio_settings_takes_images(saved, tmp_path, parts):
    folder, *reference = saved("gemma4")
    folder = with_processor(folder, tmp_path, lambda settings: [*map(settings.pop, parts)])
    with engine(folder, **OPTIONS) as running:
        check(running, reference, (f"w01 {MODELS['gemma4'][1]} w02", [TALL]))


def test_a_processor_that_does_not_load_leaves_text(saved, tmp_path):
    folder, *theirs = saved("gemma4")
    with engine(
        with_processor(folder, tmp_path, lambda x: x.pop("image_processor")), **OPTIONS
    ) as running:
        assert running.feature(Images) is None
        check(running, theirs, (words(0, 9), []))


def test_a_model_with_no_tower_here_refuses_an_image(checkpoint):
    prompt = {"prompt_token_ids": [5, 6], "multi_modal_data": {"image": RED}}
    with engine(checkpoint("qwen2_vl")) as running:
        with pytest.raises(Exception, match="text-only model"):
            running.llm.generate(prompt, PARAMS, use_tqdm=False)
        running.check([[5, 6]])
