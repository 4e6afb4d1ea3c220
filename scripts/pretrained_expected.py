"""Writes tests/data/pretrained.json: what Hugging Face transformers gives for the pretrained examples, in f32.

    pip install torch transformers
    python3 scripts/pretrained_expected.py
"""

import json
from pathlib import Path

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TRANSLATOR = "google-t5/t5-small"
PROMPTS = [
    "The three primary colors of light are",
    "def fibonacci(n):",
    "Once upon a time, in a small village at the edge of a great forest, there lived",
]
SENTENCES = [
    "A cat sleeps on the sofa.",
    "The kitten is taking a nap on the couch in the afternoon sun.",
    "Interest rates rose again.",
    "Bread is baked in an oven. " * 36 + "The comet passed Jupiter at night. " * 20,
]
# The `max_seq_length` of the encoder's sentence_bert_config.json. The last sentence is longer.
ENCODER_TOKENS = 256
SOURCES = [
    "translate English to German: The house is wonderful.",
    "translate English to French: We walked along the river until the sun went down, and then we took the last train home.",
]
CHAT = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": "What is the capital of France?"}]
NEW_TOKENS = 32


def continuations() -> list[list[int]]:
    """Each prompt runs alone, so that no padding has a part in the answer."""
    tokenizer = AutoTokenizer.from_pretrained(DECODER)
    model = AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    results = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        results.append(tokens[0, inputs["input_ids"].shape[1] :].tolist())
    return results


def embeddings() -> list[list[float]]:
    inputs = AutoTokenizer.from_pretrained(ENCODER)(
        SENTENCES, padding=True, truncation=True, max_length=ENCODER_TOKENS, return_tensors="pt"
    )
    tokens = AutoModel.from_pretrained(ENCODER, dtype=torch.float32)(**inputs).last_hidden_state
    sums = (tokens * inputs["attention_mask"][..., None]).sum(1)
    return [[round(value, 6) for value in row] for row in torch.nn.functional.normalize(sums).tolist()]


def translations() -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(TRANSLATOR)
    model = AutoModelForSeq2SeqLM.from_pretrained(TRANSLATOR, dtype=torch.float32)
    inputs = [tokenizer(source, return_tensors="pt") for source in SOURCES]
    return [model.generate(**one, max_new_tokens=NEW_TOKENS, do_sample=False)[0, 1:].tolist() for one in inputs]


def chat_prompt() -> list[int]:
    tokenizer = AutoTokenizer.from_pretrained(DECODER)
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]


def main() -> None:
    with torch.no_grad():
        expected = {
            "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
            "decoder": DECODER,
            "prompts": PROMPTS,
            "continuations": continuations(),
            "chat": [turn["content"] for turn in CHAT],
            "chat_prompt": chat_prompt(),
            "encoder": ENCODER,
            "sentences": SENTENCES,
            "embeddings": embeddings(),
            "translator": TRANSLATOR,
            "sources": SOURCES,
            "translations": translations(),
        }
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items()]
    (Path(__file__).parent.parent / "tests/data/pretrained.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
