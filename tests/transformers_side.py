"""Runs under WHALE_STACKS_PYTHON, which has torch and transformers. It imports nothing of Whale's.

save FOLDER      give each FOLDER/*/given.json random weights, and write them with their logits
adapt FOLDER     write the logits of each of those models with the adapters in its folder `peft`
count FILE...    print each config's number of parameters
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

HEADS = {"bert": "MaskedLM", "roberta": "MaskedLM", "vit": "ImageClassification", "gemma3": "ImageTextToText"}


def head(config):
    return getattr(transformers, f"AutoModelFor{HEADS.get(config.model_type, 'CausalLM')}")


def logits(model, folder):
    inputs = {name: torch.tensor(values) for name, values in np.load(folder / "inputs.npz").items()}
    with torch.no_grad():
        return model.eval()(**inputs).logits.numpy()


def save(folder):
    config = transformers.AutoConfig.for_model(**json.loads((folder / "given.json").read_text()))
    model = head(config).from_config(config, attn_implementation="eager")
    torch.manual_seed(0)
    with torch.no_grad():  # no weight stays at zero or one, where a mistake would not show
        for name, values in [*model.named_parameters(), *model.named_buffers()]:
            if isinstance(values, torch.nn.Parameter) or "correction" in name:
                values.add_(0.25 * torch.randn_like(values))
    model.save_pretrained(folder, max_shard_size="8KB")
    np.savez(folder / "expected.npz", logits=logits(model, folder), parameters=model.num_parameters())


def adapt(folder):
    import peft

    model = head(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, attn_implementation="eager")
    np.save(folder / "adapted.npy", logits(peft.PeftModel.from_pretrained(model, folder / "peft"), folder))


def count(path):
    config = transformers.AutoConfig.for_model(**json.loads(path.read_text())).get_text_config()
    with torch.device("meta"):
        if config.model_type == "qwen3_vl_moe_text":  # Transformers has no class with its head and without images
            return transformers.AutoModel.from_config(config).num_parameters() + config.vocab_size * config.hidden_size
        return head(config).from_config(config).num_parameters()


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    if command == "count":
        print(json.dumps([count(Path(path)) for path in paths]))
    for found in sorted(Path(paths[0]).glob("*/peft" if command == "adapt" else "*/given.json")):
        {"save": save, "adapt": adapt}[command](found.parent)
