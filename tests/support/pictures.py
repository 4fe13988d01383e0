"""Drawn pictures, and tiny vision models as transformers saves them."""

import string

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{index:02}" for index in range(100)]
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16}
_TEXT = _SIZES | {"vocab_size": 256, "num_key_value_heads": 2, "max_position_embeddings": 4096}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}


def picture(colour, shape="circle", size=(96, 64)):
    image = Image.new("RGB", size, "white")
    side = min(size) // 8
    box = [size[0] // 2 - 3 * side, side, size[0] // 2 + 3 * side, 7 * side]
    draw = ImageDraw.Draw(image)
    (draw.ellipse if shape == "circle" else draw.rectangle)(box, fill=colour)
    return image


def words(seed, count):
    return " ".join(np.random.default_rng(seed).choice(WORDS, count))


def _tokenizer(**named):
    vocabulary = ["<pad>", "<eos>", "<bos>", "<unk>", "\n", "\n\n", "\n\n\n", "\n\n\n\n", *WORDS]
    ids = {token: index for index, token in enumerate([*vocabulary, *named.values()])}
    core = Tokenizer(models.WordLevel(ids, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split("\n\n", "isolated")]
    )
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=named, **special
    )
    # Added tokens survive where transformers rebuilds a tokenizer. vLLM's server needs the labels.
    tokenizer.add_tokens([*WORDS, *string.ascii_uppercase, *string.digits, "yes", "no"])
    return tokenizer, {f"{name}_id": ids[token] for name, token in named.items()}


def _qwen(name):
    kinds = {"image": "image_pad", "video": "video_pad"}
    kinds |= {edge: edge for edge in ("vision_start", "vision_end")}
    tokenizer, ids = _tokenizer(**{f"{kind}_token": f"<|{text}|>" for kind, text in kinds.items()})
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
    vision = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
    vision["num_position_embeddings"] = 64
    if name.startswith("qwen3_5"):
        text = {"layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4}
        text |= {
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "full_attention_interval": 2,
        }
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        rope |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    else:
        text, rope["mrope_section"] = {"num_hidden_layers": 3}, [4, 2, 2]
        vision["deepstack_visual_indexes"] = [0, 1]
    text = _TEXT | text | {"rope_parameters": rope}
    if name.endswith("moe"):
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
        text |= {"tie_word_embeddings": False}
        text |= {"shared_expert_intermediate_size": 32} if "3_5" in name else {}
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=vision, **ids)
    pixels = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2**14}}
    return config, transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**pixels),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**pixels),
    )


def _gemma3(name):
    tokenizer, ids = _tokenizer(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    text = _TEXT | {"num_hidden_layers": 2, "sliding_window": 24, "query_pre_attn_scalar": 16}
    text |= {"sliding_window_pattern": 2, "layer_types": ["sliding_attention", "full_attention"]}
    vision = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 48, "patch_size": 4},
        mm_tokens_per_image=36,
        **{name.replace("_id", "_index"): value for name, value in ids.items()},
    )
    pixels = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    return config, transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=36)


def _gemma4(name):
    marks = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
    marks |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    tokenizer, ids = _tokenizer(**{f"{kind}_token": text for kind, text in marks.items()})
    text = _TEXT | {"num_hidden_layers": 4, "sliding_window": 24, "global_head_dim": 32}
    text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    text |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 256}
    text |= {"use_bidirectional_attention": "vision", "final_logit_softcapping": 30.0}
    vision = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    vision |= {"head_dim": 16, "patch_size": 4, "position_embedding_size": 128}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, **ids)
    config.vision_config.default_output_length = 70
    return config, transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        tokenizer=tokenizer,
        video_processor=transformers.Gemma4VideoProcessor(patch_size=4),
    )


QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
# name: (what builds it, what stands for an image in a prompt)
MODELS = {
    "qwen3_5": (_qwen, QWEN_MARK),
    "qwen3_vl": (_qwen, QWEN_MARK),
    "qwen3_5_moe": (_qwen, QWEN_MARK),
    "qwen3_vl_moe": (_qwen, QWEN_MARK),
    "gemma3": (_gemma3, "<start_of_image>"),
    "gemma4": (_gemma4, "<|image|>"),
}


def save(folder, name):
    """Returns transformers' model and processor."""
    config, processor = MODELS[name][0](name)
    torch.manual_seed(0)
    model = (
        transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    )
    for key, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        elif "A_log" in key or "dt_bias" in key:
            weight.normal_(-2, 0.3)
        else:
            weight.add_(0.2 * torch.randn_like(weight))
    processor.chat_template = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text if p.type == 'text' else '"
        + MODELS[name][1]
        + "' }} {% endfor %}{% endfor %}"
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def their_logprobs(model, processor, text, images, reply):
    """Of every token, before each one of `reply`."""
    whole = f"{text} {' '.join(processor.tokenizer.convert_ids_to_tokens(list(reply)))}"
    inputs = processor(text=[whole], images=[images] if images else None, return_tensors="pt")
    return model(**inputs).logits[0, -1 - len(reply) : -1].log_softmax(-1).numpy()
