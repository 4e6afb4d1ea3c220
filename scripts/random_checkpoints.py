"""Writes tests/data/random/: tiny models and layers with random weights, and what Hugging Face transformers makes of them.

    pip install torch transformers
    python3 scripts/random_checkpoints.py
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

FOLDER = Path(__file__).parent.parent / "tests/data/random"
TOKENS = 24
SCORED = 4
COMMON = {
    "vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "max_position_embeddings": 256, "rms_norm_eps": 1e-3,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
          "original_max_position_embeddings": 64}  # fmt: skip
# Spelt as in the files on the hub. Each is also tested as today's transformers saves it.
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"rope_theta": 500.0, "rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 7, "rope_theta": 100.0},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 12, "rope_theta": 1e6, "rope_scaling": None, "sliding_window": 7},
    "gemma3_text": {"head_dim": 12, "query_pre_attn_scalar": 5, "sliding_window": 7, "sliding_window_pattern": 2,
                    "rope_theta": 1000.0, "rope_local_base_freq": 50.0,
                    "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}  # fmt: skip
# Of these, only the first layer's attention is kept.
LAYERS: dict[str, dict[str, Any]] = {
    "gpt_oss": {"head_dim": 8, "sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 1,
                "max_position_embeddings": 131072},
    "glm": {"head_dim": 8},
    "deepseek_v3": {"num_key_value_heads": 2, "q_lora_rank": 12, "kv_lora_rank": 24, "qk_nope_head_dim": 10,
                    "qk_rope_head_dim": 8, "v_head_dim": 6, "first_k_dense_replace": 2},
}  # fmt: skip


def random_model(settings: dict[str, Any]) -> torch.nn.Module:
    """No weight is near 0 or 1 by its initialiser, so that leaving one out shows."""
    torch.manual_seed(0)
    # transformers changes the nested settings that it is given.
    config = AutoConfig.for_model(**json.loads(json.dumps(settings)))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for weight in model.parameters():
        weight.normal_(0.0, 0.5)
    return model.eval()


def rounded(tensor: torch.Tensor) -> list[float]:
    return [float(f"{value:.7g}") for value in tensor.flatten().tolist()]


def write(name: str, weights: dict[str, torch.Tensor], files: dict[str, Any]) -> None:
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    save_file({key: weight.detach().contiguous() for key, weight in weights.items()}, FOLDER / name / "model.safetensors")
    for file, content in files.items():
        (FOLDER / name / file).write_text(json.dumps(content) + "\n")


def write_model(name: str, settings: dict[str, Any]) -> None:
    model = random_model(settings)
    tokens = torch.randint(3, COMMON["vocab_size"], (1, TOKENS))
    expected = {"tokens": tokens[0].tolist(), "last_logits": rounded(model(tokens).logits[0, -SCORED:])}
    files = {"config.json": settings, "resaved.json": json.loads(model.config.to_json_string()), "expected.json": expected}
    write(name, dict(model.named_parameters()), files)


def write_layer(name: str, settings: dict[str, Any]) -> None:
    model = random_model(settings).model
    attention, seen = model.layers[0].self_attn, {}

    def record(_: torch.nn.Module, __: Any, named: dict[str, Any], output: tuple[torch.Tensor, ...]) -> None:
        seen.update(input=rounded(named["hidden_states"]), output=rounded(output[0]))

    attention.register_forward_hook(record, with_kwargs=True)
    model(torch.randint(3, COMMON["vocab_size"], (1, TOKENS)))
    weights = dict(attention.named_parameters())
    sinks = weights.pop("sinks", torch.empty(0))
    rotary = {"frequencies": rounded(model.rotary_emb.inv_freq), "rotary_gain": model.rotary_emb.attention_scaling}
    write(name, weights, {"expected.json": seen | rotary | {"sinks": rounded(sinks)}})


def main() -> None:
    with torch.no_grad():
        for cases, write_one in [(MODELS, write_model), (LAYERS, write_layer)]:
            for name, settings in cases.items():
                write_one(name, {"model_type": name} | COMMON | settings)


if __name__ == "__main__":
    main()
