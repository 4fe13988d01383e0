"""Chooses how a server drafts when it is given no --speculative-config.

The choice is added to a config that vLLM has already checked. So vLLM neither refuses a flag nor
lowers a limit for the sake of drafts that the user did not ask for.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, hf_hub_download
from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs

from metal_plugin.backend import Backend, selected_backend
from metal_plugin.cache.defaults import fit_block_size
from metal_plugin.cache.specs import LAYOUT
from metal_plugin.features import enabled_features, feature_classes, model_loader
from metal_plugin.log import logger, one_line
from metal_plugin.memory.claims import MemoryClaim
from metal_plugin.memory.device import Device, read_device
from metal_plugin.models.checkpoint import local_checkpoint
from metal_plugin.models.families.known_drafters import declares_mtp, known_drafter
from metal_plugin.models.families.mtp import MTP_SIDECARS, has_head_weights
from metal_plugin.models.gguf.source import read_source
from metal_plugin.models.headers import model_tensors
from metal_plugin.models.hf_config import saved_config
from metal_plugin.models.stores import cached_repo_id
from metal_plugin.models.weight_files import read_header
from metal_plugin.options import AUTO_DRAFT, AUTO_DRAFTED, COPY_LENGTHS, MAX_DRAFTS
from metal_plugin.platform.hub import Hub
from metal_plugin.platform.quiet import quietly
from metal_plugin.worker.draft_room import STEP_SHARE
from metal_plugin.worker.planning import longest_context, sketch_profile, wanted_context

_COPIES = "copies of the request's own text"


class Choice(NamedTuple):
    method: str | None  # vLLM's name for it, or None for no drafts.
    model: str | None  # The drafter's id, unless it is in the model's own checkpoint.
    detail: str  # What drafts and why, as the end of a sentence.
    warning: str = ""  # Why a better drafter was passed over.


def draft_by_default(arguments: EngineArgs) -> None:
    """Make an engine with these arguments draft as `vllm serve` would."""
    arguments.additional_config = {AUTO_DRAFT: True} | arguments.additional_config


def draft_if_asked(vllm_config: VllmConfig) -> None:
    """Make and log the choice, once, unless the user has made it."""
    options = vllm_config.additional_config
    if not options.get(AUTO_DRAFT) or AUTO_DRAFTED in options or vllm_config.speculative_config:
        return
    choice = choose_drafts(vllm_config)
    if choice.warning:
        logger.warning("%s", choice.warning)
    how = f" (--additional-config '{{\"{AUTO_DRAFT}\": false}}' turns it off)"
    logger.info("Drafting: %s%s.", choice.detail, how if choice.method else "")


def choose_drafts(
    vllm_config: VllmConfig, device: Device | None = None, backend: Backend | None = None
) -> Choice:
    """Give the config the best speculative config that works, by default on this machine."""
    conflict = next(_conflicts(vllm_config), None)
    vllm_config.additional_config = vllm_config.additional_config | {AUTO_DRAFTED: not conflict}
    if conflict:
        return Choice(None, None, f"off, since {conflict}")

    chosen, problems = None, []
    is_alone = vllm_config.parallel_config.world_size_across_dp == 1
    for choice in _drafters(vllm_config.model_config) if is_alone else ():
        try:
            with quietly():
                spec_config = _drafter_config(vllm_config, choice)
                _check_drafter(vllm_config, spec_config, device, backend or selected_backend())
        except Exception as error:  # The Hub, vLLM and mlx-vlm each fail in their own ways.
            logger.debug("The drafter was passed over", exc_info=True)
            name = choice.model or "the checkpoint's MTP weights"
            problems.append(f"Not drafting with {name}: {one_line(error).rstrip('.')}.")
        else:
            chosen = choice
            break
    if chosen is None:
        why = "no other drafter is known for this model" if is_alone else "it has several workers"
        why = "its drafter cannot be used" if problems else why
        chosen = Choice("ngram", None, f"{_COPIES}, since {why}")
        spec_config = _spec_config(
            vllm_config, vllm_config.model_config, method="ngram", **COPY_LENGTHS
        )
    vllm_config.speculative_config = spec_config
    return chosen._replace(warning=" ".join(problems))


def _conflicts(vllm_config: VllmConfig) -> Iterator[str]:
    """Yield each reason for which this engine should not draft at all."""
    model_config, parallel = vllm_config.model_config, vllm_config.parallel_config
    if model_config.runner_type != "generate" or model_config.is_encoder_decoder:
        yield "this is not a model that continues text"
    if parallel.pipeline_parallel_size > 1:
        yield "it does not work with --pipeline-parallel-size"
    if parallel.data_parallel_size > 1 and model_config.is_moe:
        yield "vLLM cannot vary its width for a mixture of experts with --data-parallel-size"
    if model_config.logits_processors:
        yield "--logits-processors take one token at a time"
    if vllm_config.scheduler_config.scheduler_cls is not None:
        yield "--scheduler-cls may not reserve rows for drafts"
    if _max_drafts(vllm_config) < 1:
        yield "--block-size or the tokens of a step leave no room for drafts"


def _max_drafts(vllm_config: VllmConfig) -> int:
    scheduler = vllm_config.scheduler_config
    step = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    return min(MAX_DRAFTS, vllm_config.cache_config.block_size - 1, step // STEP_SHARE)


def _drafters(model_config: ModelConfig) -> Iterator[Choice]:
    """Yield the networks that could draft for the model, the best first."""
    repo_id, folder = model_config.model, Path(model_config.model)
    if source := read_source(folder):
        repo_id = source.repo_id
    elif folder.is_dir():  # Without the Hub, an id has become its folder in the cache.
        cached = folder.parent.parent.name if folder.parent.name == "snapshots" else ""
        repo_id = cached_repo_id(cached)
    if drafter := known_drafter(repo_id):
        yield Choice(*drafter, f"{drafter.model}, which was published for this model, and copies")
    config = saved_config(model_config)
    if declares_mtp(config) and has_head_weights(config, _tensor_names(model_config)):
        yield Choice("mtp", None, "the MTP weights that the checkpoint holds, and copies")


def _tensor_names(model_config: ModelConfig) -> list[str]:
    """Return the names in the files' headers. An index may list weights that were stripped."""
    model, revision = model_config.model, model_config.revision
    names: list[str] = []
    with suppress(Exception):  # Files that cannot be read hold no head.
        names += model_tensors(model, revision)
        hub = None if Path(model).is_dir() else HfApi(token=model_config.hf_token)
        on_disk = (file.name for file in Path(model).glob("[!.]*"))
        for file in hub.list_repo_files(model, revision=revision) if hub else on_disk:
            if not any(fnmatch(file, pattern) for pattern in MTP_SIDECARS) or "/" in file:
                continue
            if hub:
                names += hub.parse_safetensors_file_metadata(model, file, revision=revision).tensors
            else:
                names += read_header(Path(model, file))
    return names


def _spec_config(vllm_config: VllmConfig, target: ModelConfig, **more: object) -> SpeculativeConfig:
    return SpeculativeConfig(
        num_speculative_tokens=_max_drafts(vllm_config),
        target_model_config=target,
        target_parallel_config=vllm_config.parallel_config,
        **more,
    )


def _drafter_config(vllm_config: VllmConfig, choice: Choice) -> SpeculativeConfig:
    """Return a drafter's speculative config. That downloads none of its weights."""
    target = vllm_config.model_config
    model, revision, token = None, target.revision, target.hf_token
    if choice.model:
        revision = None
        model = Hub(token, vllm_config.load_config.download_dir).locate(choice.model, None)
        if token and model == choice.model:  # vLLM gives a drafter no token, but reads the cache.
            hf_hub_download(model, "config.json", token=token)
    # vLLM would extend --trust-remote-code to the drafter, whose code the user has not chosen.
    distrustful = copy.copy(target)
    distrustful.trust_remote_code = False
    spec_config = _spec_config(
        vllm_config, distrustful, method=choice.method, model=model, revision=revision
    )
    spec_config.target_model_config, spec_config.draft_model_config.hf_token = target, token
    return spec_config


def _check_drafter(
    vllm_config: VllmConfig, spec_config: SpeculativeConfig, device: Device | None, backend: Backend
) -> None:
    """Raise if the drafter does not suit the model, or would cost it too much of its context."""
    max_model_len = vllm_config.model_config.max_model_len
    if (limit := spec_config.speculator_config.max_model_len or max_model_len) < max_model_len:
        raise ValueError(
            f"It would limit the context to {limit:,} tokens. To use it, pass --max-model-len "
            f"{limit}."
        )
    plain, drafting = _trial_config(vllm_config, None), _trial_config(vllm_config, spec_config)
    for kind in feature_classes():
        if kind.is_enabled(drafting) and not kind.is_enabled(plain):
            kind(drafting).check_and_update_config()
    if checkpoint := local_checkpoint(vllm_config, spec_config.draft_model_config):
        checkpoint.check()

    device = device or MemoryClaim().to_plan_for(read_device())
    loader = model_loader(enabled_features(plain), plain)

    def context(config: VllmConfig) -> int:
        profile = sketch_profile(enabled_features(config), loader)
        fit_block_size(profile.layers, config)
        return longest_context(profile, backend, device, config)

    wanted = wanted_context(vllm_config)
    if (left := context(drafting)) < wanted and left < context(plain):
        raise ValueError(
            f"The memory that it takes would leave a context of under {wanted:,} tokens. To make "
            "room, pass a lower --max-model-len, or --kv-cache-dtype int8_affine."
        )


def _trial_config(vllm_config: VllmConfig, spec_config: SpeculativeConfig | None) -> VllmConfig:
    """Return a copy of the config, in which a trial can change the cache's settings."""
    trial = copy.copy(vllm_config)
    trial.speculative_config, trial.cache_config = spec_config, copy.copy(trial.cache_config)
    trial.cache_config.kv_cache_layout = LAYOUT
    return trial
