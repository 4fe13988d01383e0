"""Loads and plans a pooling model, and hands its results to vLLM."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

import shim_torch
from metal_plugin.cache.pool import KVPool
from metal_plugin.hooks import Weights
from metal_plugin.memory.device import Device
from metal_plugin.memory.plan import Flags, Needs, Plan, check_weights_fit, plan_memory
from metal_plugin.models.checkpoint import WEIGHTS, check_weights
from metal_plugin.models.loading import merged, read_weights, weight_bytes
from metal_plugin.models.probe import probe_batch, probe_pool
from metal_plugin.models.seam import ServedModel
from metal_plugin.tasks.pooling.encoders import Encoder, is_encoder, load_encoder
from metal_plugin.tasks.pooling.heads import kind_of, load_head
from metal_plugin.tasks.pooling.pooler import Pooler
from metal_plugin.worker.packing import Packed
from metal_plugin.worker.planning import MemoryProfile

_HIDDEN_COPIES, _INTERMEDIATE_COPIES = 24, 6  # of each token, with two layers in flight
_SCORE_COPIES, _MASK_BYTES = 4, 16  # for each pair of tokens
_POOLED_COPIES = 3  # float32 rows: gathered, cast and projected
_FUSED_HEADS = (64, 80, 128)  # On Metal, MLX attends over these without holding the scores.


def prepare_encoder(folder: Path, device: Device, config: VllmConfig) -> Encoder | None:
    model = config.model_config
    if not is_encoder(saved := _saved(model)):
        return None
    stored = _stored(folder)
    try:
        encoder = load_encoder(stored, saved, shim_torch.mlx_dtype(model.dtype))
    except ValueError as error:
        raise ValueError(f"mlx-vlm cannot load {folder}: {error}") from error
    check_weights_fit(device, weight_bytes(encoder.module))
    read_weights(encoder.module, config.load_config.use_tqdm_on_load)
    return encoder


def prepare_pooler(
    folder: Path, served: ServedModel | Encoder, model: ModelConfig
) -> Pooler | None:
    if model.runner_type != "pooling":
        return None
    if isinstance(served, ServedModel):
        shape = served.backbone(probe_batch([11]), probe_pool(served)).shape
        if shape != (1, 1, model.get_hidden_size()):
            raise ValueError(
                f"Cannot pool {model.model}: its mlx-lm model does not keep the last hidden state "
                "apart from the logits. Choose another model."
            )
    head = load_head(_stored(folder), _saved(model), model)
    # Dense modules that do not fit each other fail here, and not in a step.
    mx.eval(head.parameters(), head(mx.zeros((1, model.get_hidden_size()))))
    return Pooler(head, model)


def with_pooler(shape: MemoryProfile, pooler: Pooler, model: ModelConfig) -> MemoryProfile:
    row, held = _pooled_bytes(model), 0
    if model.get_pooling_task(kind_of(model).value).startswith("token_"):
        held = model.max_model_len * row  # until the prompt's last chunk
    return shape._replace(
        weights=shape.weights + weight_bytes(pooler.head),
        num_logits=0,
        step_token=shape.step_token + row,
        scratch=shape.scratch + held,
    )


def plan_encoder(weights: int, device: Device, config: VllmConfig) -> Plan:
    """Nothing is cached, and vLLM has already made a step as long as the longest input."""
    model, scheduler = config.model_config, config.scheduler_config
    saved, itemsize = _saved(model), model.dtype.itemsize
    width, heads = saved["hidden_size"], saved["num_attention_heads"]
    values = _HIDDEN_COPIES * width + _INTERMEDIATE_COPIES * saved["intermediate_size"]
    is_fused = mx.default_device() == mx.gpu and width // heads in _FUSED_HEADS
    pair = 0 if is_fused else _SCORE_COPIES * heads * itemsize
    pair += _MASK_BYTES if saved["model_type"] == "modernbert" else 0
    token = values * itemsize + _pooled_bytes(model)
    flags = Flags(
        utilization=config.cache_config.gpu_memory_utilization,
        context=model.max_model_len,
        concurrency=scheduler.max_num_seqs,
        step=scheduler.max_num_batched_tokens,
    )
    needs = Needs(weights, model.max_model_len, token, sequence=0, score_pair=pair)
    return replace(plan_memory(device, needs, flags), pool=0)


class PooledOutput(AsyncModelRunnerOutput):
    def __init__(self, pooler: Pooler, step: Packed, hidden: mx.array, pool: KVPool) -> None:
        self._pooler, self._request_ids = pooler, step.request_ids
        in_order = [request.id for request in step.requests]
        self._results, self._answers = pooler.pool(step.batch, in_order, hidden)
        self._done = pool.storage.submit(*self._results)
        # An abort can release a query before a deferred output would score against it.
        if any(answer.params.late_interaction_params for answer in self._answers.values()):
            self.get_output()

    @cached_property
    def _finished(self) -> dict[str, torch.Tensor]:
        mx.eval(self._done, self._results)
        answers, pooler = self._answers.values(), self._pooler
        wanted = {answer.result for answer in answers}
        read = {index: torch.from_numpy(np.array(self._results[index])) for index in wanted}
        outputs = pooler.late_interaction.postprocess_pooler_output(
            [pooler.finish(read[result][rows], params) for params, result, rows in answers],
            [answer.params for answer in answers],
            list(self._answers),
            [True] * len(answers),
        )
        return dict(zip(self._answers, outputs, strict=True))

    def get_output(self) -> ModelRunnerOutput:
        outputs = [self._finished.get(request_id) for request_id in self._request_ids]
        return ModelRunnerOutput(req_ids=self._request_ids, pooler_output=outputs)

    def get_kv_connector_output(self) -> None:
        return None


def _pooled_bytes(model: ModelConfig) -> int:
    return _POOLED_COPIES * 4 * max(model.get_hidden_size(), model.embedding_size)


def _saved(model: ModelConfig) -> dict[str, Any]:
    return merged(model.hf_config.checkpoint, model.hf_overrides)


def _stored(folder: Path) -> Weights:
    check_weights(folder)
    return {k: v for file in folder.glob(WEIGHTS) for k, v in mx.load(str(file)).items()}
