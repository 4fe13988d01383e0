"""Random adapters, saved by PEFT and as `mlx_lm.lora` does, each with its merged model."""

import copy
import json

import mlx.core as mx
import torch
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import dequantize_model, load_model
from peft import LoraConfig, get_peft_model


def save_peft(base, folder, seed, spread=0.1, safe=True, **options):
    """Returns `base`, a transformers model, with the adapter merged into a copy of it."""
    torch.manual_seed(seed)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(**options))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=spread)
    model.save_pretrained(folder, safe_serialization=safe, save_embedding_layers=False)
    return model.merge_and_unload().eval()


def save_mlx(base, folder, seed, rank=4, num_layers=-1, **options):
    """Returns the model of the folder `base`, with the adapter fused in and nothing rounded."""
    mx.random.seed(seed)
    model, _ = load_model(base)
    model.freeze()
    settings = {"rank": rank, "scale": 2.0, "dropout": 0.0} | options
    linear_to_lora_layers(model, num_layers, settings)
    weights = {
        name: 0.1 * mx.random.normal(weight.shape)
        for name, weight in tree_flatten(model.trainable_parameters())
    }
    model.load_weights(list(weights.items()), strict=False)
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"fine_tune_type": "lora", "num_layers": num_layers, "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    fused = [(n, x.fuse(dequantize=True)) for n, x in model.named_modules() if hasattr(x, "fuse")]
    model.update_modules(tree_unflatten(fused))
    return dequantize_model(model).eval()
