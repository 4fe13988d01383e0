"""The names that the plugin adds to vLLM's options."""

# Values of --kv-cache-dtype. vLLM's own quantized formats have one scale for a whole head.
KV_BITS = {"int8_affine": 8, "int4_affine": 4}

# Keys of --additional-config
WIRE = "wire_memory"  # the only one for users
GIVEN = "metal_plugin_given"  # which of vLLM's defaulted arguments the user set
WORKERS_HERE = "metal_plugin_workers_here"  # of all replicas, on this machine
REPLICAS = "metal_plugin_replicas"  # how many, if they are on several machines
PLAN_ONLY = "metal_plugin_plan_only"  # the config is the doctor's, and starts no engine
LORA_COPIES = "metal_lora_copies"  # names the engine's folder for its copies of adapters
INTERNAL = (GIVEN, WORKERS_HERE, REPLICAS, PLAN_ONLY, LORA_COPIES)
