"""The names that the plugin adds to vLLM's options."""

# These are our values of --kv-cache-dtype, with their bits. They have a scale for each group of
# elements, where vLLM's own quantized formats have one for a whole head.
KV_BITS = {"int8_affine": 8, "int4_affine": 4}

# With the token before them, a request's drafts fill at most 16 rows of a step.
MAX_DRAFTS = 15
# By default, a copy follows the longest earlier match within these lengths.
COPY_LENGTHS = {"prompt_lookup_min": 3, "prompt_lookup_max": 32}

# These keys of --additional-config are for users.
AUTO_DRAFT = "auto_draft"  # Whether to draft with no --speculative-config. `vllm serve` sets it.
IDLE = "idle_seconds"  # A server that has had no request for this long frees its memory.
WIRE = "wire_memory"
TIER = "model_tier"  # It names the tier to serve a model on, whatever the probe finds.
AUTO_TIER = "auto"
TIER_CHOICES = (AUTO_TIER, "paged", "per sequence")

# With these keys of --additional-config, the front end passes facts on to the workers.
ENGINE_ID = "metal_plugin_engine"  # A random name, which all the workers and replicas share.
GIVEN = "metal_plugin_given"  # Which of the arguments that vLLM gives defaults the user has set.
WORKERS_HERE = "metal_plugin_workers_here"  # The workers on this machine, over all replicas.
REPLICAS = "metal_plugin_replicas"  # The number of replicas, if they are on several machines.
PLAN_ONLY = "metal_plugin_plan_only"  # The config is the doctor's, and starts no engine.
LORA_COPIES = "metal_lora_copies"  # The name of the engine's folder for its copies of adapters.
SHARE = "metal_plugin_share"  # The plan chooses how prefills and decodes share the steps.
# Whether the plugin chose the speculative config, whose drafts then give way to any problem.
AUTO_DRAFTED = "metal_plugin_auto_drafted"
ACTIVE_SEQS = "metal_plugin_active_seqs"  # The user's --max-num-active-seqs.
IDLE_WATCHED = "metal_plugin_idle_watched"  # An API server is there to act on `idle_seconds`.
# The front has set --kv-offloading-size, which then gives way to whatever it cannot work with.
DISK_BY_DEFAULT = "metal_plugin_disk_by_default"
INTERNAL = (
    *(ENGINE_ID, GIVEN, WORKERS_HERE, REPLICAS, PLAN_ONLY, LORA_COPIES, SHARE),
    *(AUTO_DRAFTED, ACTIVE_SEQS, IDLE_WATCHED, DISK_BY_DEFAULT),
)
