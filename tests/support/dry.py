"""Builds the graphs that a Mac would run, through the real engine, and evaluates none of them.

So a model can have its published shapes, and what is left to time is the host. MLX builds Metal
kernels on Linux only while it exports a function, and cannot evaluate them, so any wait for the
device that is not one of those replaced here raises.
"""

import io
import json
import re
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import gated_delta, gemma4_text
from mlx_lm.models.cache import make_prompt_cache
from vllm import SamplingParams

from metal_plugin.backend import Backend
from metal_plugin.cache.profile import MemoryProfile
from metal_plugin.features.spec_decode import feature, loading, rewinding
from metal_plugin.kernels.shaders import Slab
from metal_plugin.kernels.tuning import UNTUNED
from metal_plugin.layers import recurrent
from metal_plugin.layers.attention import patch_attention
from metal_plugin.loader import ModelLoader
from metal_plugin.memory.device import typical_mac
from metal_plugin.models.probe import assume_paged
from metal_plugin.models.seam import DecoderModel
from metal_plugin.models.sketch import sketch_module
from metal_plugin.models.speedups import fuse_layers, speed_up
from metal_plugin.models.tracing import trace_model
from metal_plugin.worker import worker
from tests.support.engine import engine, prompt

# Primitives that only describe a buffer anew.
VIEWS = {
    *("Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze", "Transpose", "Broadcast"),
    *("Slice", "Split", "AsStrided", "Depends"),
}
_evaluate = mx.eval


def in_export(function):
    results = []
    mx.export_function(lambda _: None, lambda x: results.append(function()) or x, mx.zeros(1))
    return results[0]


class Device:
    """Takes the place of evaluation, and keeps what was asked of it."""

    def __init__(self):
        self.events, self.submitted = [], None  # `submitted` has the latest submission's arrays.

    def submit(self, *arrays):
        self.events.append(("submit", arrays))
        self.submitted = arrays

    def wait(self, *arrays):
        self.events.append(("wait", arrays))

    def read(self, array):
        self.wait(array)
        return np.full(array.shape, 5).tolist()

    def launches(self, step):
        """The kernels that a step submits, by name. Each step's graph holds all earlier ones."""
        earlier = self.submitted
        step()
        return count_launches(self.submitted, earlier) - count_launches(earlier)


def count_launches(*trees):
    text = io.StringIO()
    mx.export_to_dot(text, *(x for _, x in tree_flatten(trees)))
    names = re.findall(r'label ="(\w+)"', text.getvalue())
    # A compiled kernel is named after the shapes that this process first traced it with.
    return Counter(re.sub("^Compiled.*", "Compiled", name) for name in names if name not in VIEWS)


def kernel_name(name):
    """Return the stem of the .metal file behind the name that MLX gives a custom kernel."""
    return re.match(r"custom_kernel_(?:paged_)?([a-z_]+?)(?:_+(?:b?float|\d|u?int)|$)", name)[1]


def _attention(queries, keys, values, **options):
    return mx.softmax(mx.depends(queries, [keys, values]), -1)


def _delta_rule(queries, keys, values, gates, betas, state=None, mask=None):
    """On Metal the gated delta rule is one kernel, and on a CPU a loop over the tokens."""
    output = mx.softmax(mx.depends(values, [queries, keys, gates, betas, state]), -1)
    return output, mx.softmax(state, -1) if keys.shape[1] > 1 else mx.depends(state, [output])


@contextmanager
def dry_device(attention=_attention, delta_rule=_delta_rule):
    device = Device()
    rules = dict.fromkeys(recurrent.DELTA_RULES, recurrent._accepting_handles(delta_rule))
    # Each of MLX's fast operations is one kernel on Metal and many on the CPU, so a softmax
    # stands in for it.
    fast = {
        "rms_norm": lambda x, weight, eps: mx.softmax(x, -1),
        "rope": lambda x, dims, **options: mx.softmax(x, -1),
    }
    with (
        mock.patch.multiple(mx, async_eval=device.submit, eval=device.wait),
        mock.patch.object(mx.array, "tolist", lambda array: device.read(array)),
        mock.patch.multiple(mx.fast, **fast),
        mock.patch("metal_plugin.layers.attention._mlx_attention", attention),
        mock.patch.dict(recurrent.DELTA_RULES, rules),
        mock.patch.multiple(gated_delta, **rules),
        # Inside an export, these shapeless compiled functions would keep their first shapes.
        mock.patch.multiple(gemma4_text, geglu=mx.multiply, logit_softcap=mx.multiply),
        mock.patch.object(mx, "default_device", lambda: mx.gpu),
        mock.patch.object(mx, "set_wired_limit"),
        mock.patch.object(mx, "set_memory_limit"),
    ):
        yield device


def hollow(shape, dtype):
    """Evaluated, so that no graph lies behind it, and all one element, so that it takes no room."""
    array = mx.broadcast_to(mx.array(0, dtype), shape)
    _evaluate(array)
    return array


def _hollowed(module):
    return module.update(tree_map(lambda x: hollow(x.shape, x.dtype), module.parameters()))


def hollow_module(config):
    return _hollowed(sketch_module(config, mx.bfloat16))


def served(config):
    module = hollow_module(config)
    model = DecoderModel(module, trace_model(module))
    assume_paged(model)

    def joined(weights):
        return hollow((sum(map(len, weights)), *weights[0].shape[1:]), weights[0].dtype)

    hollowed = SimpleNamespace(**vars(mx) | {"concatenate": joined, "eval": _evaluate})
    with mock.patch("metal_plugin.models.fusing.mx", hollowed):
        fused = speed_up(model)
    with mock.patch("metal_plugin.models.fused_layers.mx", hollowed):
        fuse_layers(model, fused)
    return model


def forget_graphs(tree):
    """Cut arrays off from the graphs behind them, as evaluating them would."""
    for _, array in tree_flatten(tree):
        if isinstance(array, mx.array):
            array[...] = hollow(array.shape, array.dtype)


def carried_over(running):
    """Return the arrays that an engine's next step starts from."""
    in_flight = [output.in_flight.token_ids for output in running.runner._unsettled]
    return [running.runner.loaded.pool.storage.launcher.fence, *in_flight]


def mlx_lm_launches(device, config, context):
    """Count the launches of mlx-lm's leanest loop: plain caches, and no log-probabilities."""
    patch_attention()
    model = hollow_module(config)
    cache, tokens = make_prompt_cache(model), [mx.ones((1, context), mx.int32)]

    def step():
        tokens.append(mx.argmax(model(tokens.pop(), cache=cache)[:, -1:], axis=-1))
        device.submit(tokens[-1])

    step()
    step()
    return device.launches(step)


def _hollow_slab(slab, num_blocks, page_bytes):
    slab.page_words, slab.start = page_bytes // 4, hollow((16,), mx.uint32)


@contextmanager
def dry_engine(config, tuning=UNTUNED, **options):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "config.json").write_text(json.dumps(config))
        stack.enter_context(mock.patch("metal_plugin.platform.install.check_install"))
        stack.enter_context(mock.patch("metal_plugin.platform.registry.check_install"))
        stack.enter_context(mock.patch("metal_plugin.platform.config.check_model"))
        replaced = {
            "load": lambda *_: served(config),
            "measure_memory": lambda _, model: MemoryProfile(
                model.layers, 1, model.trace.num_logits, 1
            ),
        }
        stack.enter_context(mock.patch.multiple(ModelLoader, **replaced))
        stack.enter_context(mock.patch.object(worker, "checked_backend", lambda own, *_: own))
        stack.enter_context(mock.patch.object(worker, "check_pool"))
        stack.enter_context(mock.patch.object(worker, "tune", lambda *_: tuning))
        stack.enter_context(mock.patch.object(worker.MetalWorker, "_can_time", lambda _: False))
        stack.enter_context(mock.patch.object(Slab, "__init__", _hollow_slab))
        stack.enter_context(mock.patch.object(worker, "worker_device", lambda _: typical_mac(2048)))
        options = {"dtype": "bfloat16", "max_num_seqs": 64, "max_model_len": 1024} | options
        yield stack.enter_context(engine(folder, Backend.METAL, record=False, **options))


@contextmanager
def dry_drafting_engine(config, drafter_config, method, num_drafts, tuning=UNTUNED, **options):
    """A `dry_engine` with a drafter. Every read gives one token, so all drafts are accepted."""

    def load_drafter(vllm_config, checkpoint, target, device):
        drafter = loading.sketch_drafter(vllm_config, target)
        for module in drafter.modules:
            _hollowed(module)
        return drafter

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(feature, fetch_drafter=mock.DEFAULT, load_drafter=load_drafter),
        mock.patch.object(rewinding, "check_folding", lambda model: True),
    ):
        (Path(folder) / "config.json").write_text(json.dumps(drafter_config))
        spec_config = {"method": method, "model": folder, "num_speculative_tokens": num_drafts}
        with dry_engine(config, tuning, speculative_config=spec_config, **options) as running:
            yield running


def decoding(running, streams, context, **settings):
    """Returns the engine's `step`, once that many new streams have all been decoding a while."""
    engine = running.llm.llm_engine
    engine.abort_request([str(stream) for stream in range(64)])
    params = SamplingParams(max_tokens=300, ignore_eos=True, detokenize=False, **settings)
    for stream in range(streams):
        engine.add_request(str(stream), {"prompt_token_ids": prompt(stream, context)}, params)
    while len(engine.step()) < streams:
        pass
    for _ in range(3):
        engine.step()
    return engine.step
