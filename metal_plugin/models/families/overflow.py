"""The families whose activations are known to overflow in float16."""

# vLLM refuses float16 for most of Gemma and for GLM-4. gpt-oss's residual stream passes 65,504.
_PREFIXES = ("gemma", "recurrent_gemma", "shieldgemma", "glm4", "gpt_oss")


def overflows_float16(model_type: str) -> bool:
    return model_type.startswith(_PREFIXES)
