"""A tiny random Whisper as transformers saves it, which takes clips of one second."""

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

RATE = 16_000
_NAMES = ("endoftext", "startoftranscript", "en", "transcribe", "startofprev", "notimestamps")
END, START, ZERO = 256, 257, 262  # The last is the first timestamp.
SUPPRESSED = list(range(1, 256, 2))


def save(folder):
    vocabulary = {c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    special = [f"<|{name}|>" for name in _NAMES]
    vocabulary |= {token: END + index for index, token in enumerate(special)}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=special[1:])
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 256}
    config = transformers.WhisperConfig(
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
        decoder_start_token_id=START,
        vocab_size=ZERO + 51,
        d_model=64,
        num_mel_bins=16,
        max_source_positions=50,
        max_target_positions=96,
        begin_suppress_tokens=None,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for name, weight in model.named_parameters():
        if "layer_norm" not in name and "encoder.embed_positions" not in name:
            weight.data.normal_(std=0.15)
    model.generation_config.suppress_tokens = SUPPRESSED
    model.generation_config._from_model_config = False
    model.save_pretrained(folder)
    return model, extractor


def clip(seed):
    rng = np.random.default_rng(seed)
    time = np.arange(rng.integers(RATE // 2, RATE)) / RATE
    return np.sin(time * rng.uniform(500, 9000) * (1 + time)).astype(np.float32)


def their_timestamp_rules(tokens, logits):
    """With ours, that a segment which has been opened is written."""
    ids = transformers.GenerationConfig(no_timestamps_token_id=ZERO - 1, eos_token_id=END)
    rules = transformers.WhisperTimeStampLogitsProcessor(ids, begin_index=0)
    if min(tokens[-2:]) >= ZERO:
        logits[END] = -torch.inf
    return rules(torch.tensor([tokens]), logits[None])[0]


def their_logprobs(model, extractor, audio, prompt, output):
    """For each token of the output."""
    mel = extractor(audio, sampling_rate=RATE, return_tensors="pt").input_features
    with torch.no_grad():
        logits = model(mel, decoder_input_ids=torch.tensor([[*prompt, *output[:-1]]])).logits
    logits[..., SUPPRESSED] = -torch.inf
    rows = logits[0, len(prompt) - 1 :]
    if prompt[-1] >= ZERO:
        for index, row in enumerate(rows):
            rows[index] = their_timestamp_rules([prompt[-1], *output[:index]], row)
    return rows.log_softmax(-1).numpy()
