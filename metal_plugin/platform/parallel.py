"""Settles vLLM's flags for several workers, and refuses the combinations that do not work."""

import os
import socket
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from metal_plugin.log import logger
from metal_plugin.options import REPLICAS, WORKERS_HERE
from metal_plugin.platform.serving.network import is_loopback

EXECUTOR = "metal_plugin.worker.executor.PlannedExecutor"
_USE_PIPELINE = "Use --pipeline-parallel-size instead."


def read_parallel_arguments(arguments: EngineArgs) -> None:
    """Before vLLM looks for Ray, and before it refuses a size for a lesser reason."""
    size, executor = arguments.tensor_parallel_size, arguments.distributed_executor_backend
    if "ray" in (executor, arguments.data_parallel_backend):
        raise ValueError(
            "metal-plugin does not support Ray. Leave out --distributed-executor-backend and "
            "--data-parallel-backend, and use --nnodes for several machines."
        )
    if executor is None:
        is_alone = size * arguments.pipeline_parallel_size == 1
        arguments.distributed_executor_backend = "uni" if is_alone else "mp"
    if size > 1:
        saved = get_hf_file_to_dict("config.json", arguments.model, arguments.revision) or {}
        heads = (saved.get("text_config") or saved).get("num_key_value_heads") or size
        if heads % size and size % heads:
            raise ValueError(
                f"The model's {heads} KV heads do not divide by --tensor-parallel-size {size}. "
                + _USE_PIPELINE
            )


def configure_parallel(config: VllmConfig) -> None:
    parallel = config.parallel_config
    _refuse_combinations(config)
    if parallel.distributed_executor_backend == "mp":
        parallel.distributed_executor_backend = EXECUTOR
    if parallel.data_parallel_size > 1:
        # vLLM runs the replicas of an MoE model in lockstep, for experts that ours do not share.
        config.model_config.model_arch_config.num_experts, parallel.is_moe_model = 0, False
        # By the time that a replica's worker starts, vLLM has made it forget the others.
        workers = parallel.data_parallel_size_local * parallel.world_size
        config.additional_config[WORKERS_HERE] = workers
        if not workers:
            raise ValueError(
                "metal-plugin needs a replica on every node. Raise --data-parallel-size-local."
            )
        if parallel.data_parallel_size_local < parallel.data_parallel_size:
            config.additional_config[REPLICAS] = parallel.data_parallel_size
    if parallel.nnodes_within_dp > 1:
        # vLLM tells the ranks of a machine by its number of devices.
        parallel.assigned_physical_gpu_ids = list(range(parallel.local_world_size))
    if parallel.world_size_across_dp > 1:
        _choose_address(
            parallel.master_addr if parallel.nnodes > 1 else parallel.data_parallel_master_ip
        )


def _refuse_combinations(config: VllmConfig) -> None:
    parallel, model, speculation = (
        config.parallel_config,
        config.model_config,
        config.speculative_config,
    )
    if parallel.world_size == 1:
        return
    is_tensor = parallel.tensor_parallel_size > 1
    flag = "--tensor-parallel-size" if is_tensor else "--pipeline-parallel-size"
    others: dict[str, Any] = {
        # MLX's ring and JACCL groups cannot be split.
        "--pipeline-parallel-size": is_tensor and parallel.pipeline_parallel_size > 1,
        "--distributed-executor-backend uni": parallel.distributed_executor_backend == "uni",
        "--data-parallel-size, if a replica spans nodes": parallel.data_parallel_size > 1
        and parallel.nnodes_within_dp > 1,
        "--speculative-config": speculation and not is_tensor,
        "--speculative-config, other than ngram": speculation and speculation.method != "ngram",
        "an embedding or scoring model": model.runner_type != "generate",
    }
    if other := next((name for name, is_given in others.items() if is_given), None):
        raise ValueError(f"metal-plugin does not support {flag} together with {other}. Drop one.")
    if is_tensor and not _can_shard(config):
        name = model.hf_config.checkpoint.get("model_type")
        raise ValueError(f"mlx-lm cannot shard {name} for {flag}. {_USE_PIPELINE}")


def _can_shard(config: VllmConfig) -> bool:
    from metal_plugin.models.loading import model_class
    from metal_plugin.platform.checks import checkpoint_config

    saved = checkpoint_config(config.model_config)
    return "model_file" in saved or hasattr(model_class(saved), "shard")


def _choose_address(leader: str) -> None:
    """vLLM would listen on the default route's address, which is seldom the cable's."""
    given, address = os.environ.get("VLLM_HOST_IP"), _address_towards(leader)
    if given and is_loopback(given) and not is_loopback(address):
        logger.warning("Other nodes cannot reach VLLM_HOST_IP=%s, so using %s", given, address)
        given = None
    os.environ["VLLM_HOST_IP"] = given or address


def _address_towards(host: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))  # This sends nothing.
        except OSError as error:
            raise ValueError(
                f"There is no route to the first node at {host} ({error.strerror}). Check "
                "--master-addr, which takes a name or an IPv4 address, and the cable."
            ) from None
        return probe.getsockname()[0]
