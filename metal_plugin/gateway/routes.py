"""The routes of vLLM that the front forwards, each with the kind of model that it is for.

A path that is not here never starts a model. That leaves out the routes that manage a server, such
as those that load an adapter or put the engine to sleep.
"""

from metal_plugin.gateway.catalog import Kind

# These run the model, so they wait until it has its memory.
WITH_MODEL = {
    **dict.fromkeys(
        (
            *("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions"),
            *("/v1/messages", "/v1/responses", "/cohere/v2/chat", "/inference/v1/generate"),
            *("/v1/decisions", "/v1/systemone", "/generative_scoring", "/invocations"),
        ),
        Kind.CHAT,
    ),
    **dict.fromkeys(("/v1/embeddings", "/v2/embed", "/pooling"), Kind.EMBEDDING),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"), Kind.RERANKING),
    **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), Kind.SPEECH),
    "/classify": Kind.CLASSIFICATION,
}
# Those of them that answer `stream` with events.
STREAMING = (
    *("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"),
    *("/cohere/v2/chat", "/inference/v1/generate", "/invocations"),
    *("/v1/audio/transcriptions", "/v1/audio/translations"),
)
# These need only the tokenizer, so a sleeping child answers them without waking.
WITHOUT_MODEL = (
    *("/tokenize", "/detokenize", "/v1/messages/count_tokens"),
    *("/v1/chat/completions/render", "/v1/completions/render"),
    *("/v1/chat/completions/derender", "/v1/completions/derender"),
    *("/v1/messages/render", "/v1/responses/render"),
)
# A GET of these starts nothing. It goes to the running child of the model in `?model=`.
ABOUT_A_CHILD = ("/metrics", "/load", "/tokenizer_info")
# These name no model, so they go to the child that has the response.
STORED_RESPONSES = {"/v1/responses/{id}": "GET", "/v1/responses/{id}/cancel": "POST"}
