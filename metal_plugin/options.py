"""The keys of vLLM's `additional_config` that the plugin reads."""

WIRE = "wire_memory"  # the only one for users
GIVEN = "metal_plugin_given"  # which of vLLM's defaulted arguments the user set
PLAN_ONLY = "metal_plugin_plan_only"  # the config is the doctor's, and starts no engine
