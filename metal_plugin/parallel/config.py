"""Settles vLLM's flags for several workers, and refuses the combinations that do not work."""

import os
import socket

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from metal_plugin.log import logger
from metal_plugin.models.configs import Config
from metal_plugin.models.hf_config import checkpoint_config
from metal_plugin.network import is_loopback
from metal_plugin.options import REPLICAS, WORKERS_HERE

EXECUTOR = "metal_plugin.worker.executor.PlannedExecutor"
_USE_PIPELINE = "Use --pipeline-parallel-size instead."


def read_parallel_arguments(arguments: EngineArgs) -> None:
    """Check and complete the flags before vLLM looks for Ray, or refuses a size less clearly."""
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


def configure_parallel(vllm_config: VllmConfig) -> None:
    """Choose the executor and the address, and note what vLLM hides from a replica's workers."""
    parallel = vllm_config.parallel_config
    _refuse_combinations(vllm_config)
    if parallel.distributed_executor_backend == "mp":
        parallel.distributed_executor_backend = EXECUTOR
    if parallel.data_parallel_size > 1:
        # vLLM would run an MoE model's replicas in lockstep, to share experts. Ours share none.
        vllm_config.model_config.model_arch_config.num_experts, parallel.is_moe_model = 0, False
        # By the time that a replica's worker starts, vLLM has made it forget the others.
        workers = parallel.data_parallel_size_local * parallel.world_size
        vllm_config.additional_config[WORKERS_HERE] = workers
        if not workers:
            raise ValueError(
                "metal-plugin needs a replica on every node. Raise --data-parallel-size-local."
            )
        if parallel.data_parallel_size_local < parallel.data_parallel_size:
            vllm_config.additional_config[REPLICAS] = parallel.data_parallel_size
    if parallel.nnodes_within_dp > 1:
        # vLLM counts a machine's devices to learn how many ranks it has.
        parallel.assigned_physical_gpu_ids = list(range(parallel.local_world_size))
    if parallel.world_size_across_dp > 1:
        _choose_address(
            parallel.master_addr if parallel.nnodes > 1 else parallel.data_parallel_master_ip
        )


def refuse_with_shards(vllm_config: VllmConfig, other: str) -> None:
    """Refuse `other`, which needs the whole model in one worker, if the flags divide the model."""
    parallel = vllm_config.parallel_config
    if parallel.world_size > 1:
        kind = "tensor" if parallel.tensor_parallel_size > 1 else "pipeline"
        raise ValueError(
            f"metal-plugin does not support --{kind}-parallel-size together with {other}. Drop one."
        )


def _refuse_combinations(vllm_config: VllmConfig) -> None:
    parallel = vllm_config.parallel_config
    is_tensor = parallel.tensor_parallel_size > 1
    if is_tensor and parallel.pipeline_parallel_size > 1:  # MLX's groups cannot be split.
        refuse_with_shards(vllm_config, "--pipeline-parallel-size")
    if parallel.distributed_executor_backend == "uni":
        refuse_with_shards(vllm_config, "--distributed-executor-backend uni")
    if parallel.data_parallel_size > 1 and parallel.nnodes_within_dp > 1:
        refuse_with_shards(vllm_config, "--data-parallel-size, if a replica spans nodes")
    if is_tensor and not _can_shard(config := checkpoint_config(vllm_config.model_config)):
        raise ValueError(
            f"mlx-lm cannot shard {config.get('model_type')} for --tensor-parallel-size. "
            + _USE_PIPELINE
        )


def _can_shard(config: Config) -> bool:
    from metal_plugin.models.loading import model_class  # This imports MLX.

    return "model_file" in config or hasattr(model_class(config), "shard")


def _choose_address(leader: str) -> None:
    """Make vLLM listen on the address that reaches `leader`, and not on the default route's."""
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
