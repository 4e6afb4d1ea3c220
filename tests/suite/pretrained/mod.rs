//! The pretrained examples, against what Hugging Face transformers gives.

#[path = "../../../examples/embed/bert.rs"]
mod bert;
#[path = "../../../examples/common/checkpoint.rs"]
mod checkpoint;
#[path = "../../../examples/generate/config.rs"]
mod config;
#[path = "../../../examples/generate/generator.rs"]
mod generator;
#[path = "../../../examples/generate/llama.rs"]
mod llama;

use crate::harness::{Array, Target, launched};
use bert::Bert;
use burn::tensor::{DType, Device};
use checkpoint::Checkpoint;
use config::LlamaConfig;
use generator::Generator;
use serde::Deserialize;
use serde_json::{Value, json};

tests! {
    Pretrained: greedy_tokens;
    PretrainedWhole: embeddings;
    Host: scaled_rotary_positions, checkpoints_that_are_refused;
}

/// `scripts/pretrained_expected.py` makes it.
#[derive(Deserialize)]
struct Expected {
    decoder: String,
    prompts: Vec<String>,
    continuations: Vec<Vec<u32>>,
    encoder: String,
    sentences: Vec<String>,
    embeddings: Vec<Vec<f64>>,
}

fn expected() -> Expected {
    serde_json::from_str(include_str!("../../data/pretrained.json")).unwrap()
}

fn encode(checkpoint: &Checkpoint, texts: Vec<String>) -> Vec<Vec<u32>> {
    checkpoint
        .tokenizer()
        .unwrap()
        .encode_batch(texts, true)
        .unwrap()
        .iter()
        .map(|text| text.get_ids().to_vec())
        .collect()
}

/// Only the attention is on the target: elsewhere, a GPU would round to TF32.
fn greedy_tokens(target: &Target) {
    let Expected { decoder, prompts, continuations, .. } = expected();
    let checkpoint = Checkpoint::open(&decoder).unwrap();
    let generator = Generator::load(&checkpoint, DType::F32, [Device::flex(), target.plain_device()]).unwrap();
    let (texts, kernels) = launched(target, || generator.generate(&encode(&checkpoint, prompts), 32).unwrap());
    assert_eq!(texts, continuations);
    assert_eq!(kernels.contains(&"attention_portable_forward"), target.engine.is_some());
}

fn embeddings(target: &Target) {
    let (Expected { encoder, sentences, embeddings, .. }, device) = (expected(), target.plain_device());
    let checkpoint = Checkpoint::open(&encoder).unwrap();
    let got =
        Array::of(Bert::load(&checkpoint, &device).unwrap().embed(&encode(&checkpoint, sentences), &device).unwrap());
    assert_eq!(got.shape, [3, 384]);
    for (text, expected) in embeddings.iter().enumerate() {
        let cosine: f64 = got.part(&[text]).iter().zip(expected).map(|(got, expected)| got * expected).sum();
        assert!((0.9999..1.0001).contains(&cosine), "text {text} has a cosine of {cosine}");
    }
}

fn llama_with(key: &str, value: Value) -> Value {
    let mut config = json!({
        "model_type": "llama", "hidden_act": "silu", "vocab_size": 4, "hidden_size": 6, "intermediate_size": 4, "rope_theta": 1e6,
        "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 64, "rms_norm_eps": 1e-5,
    });
    config[key] = value;
    config
}

/// Over the first context the three pairs turn 200, 2 and 0.02 times.
fn scaled_rotary_positions(_: &Target) {
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 5.0,
        "original_max_position_embeddings": 200.0 * std::f64::consts::TAU,
    });
    let got = LlamaConfig::parse(llama_with("rope_scaling", scaling)).unwrap().rope_frequencies().unwrap();
    for (got, expected) in got.into_iter().zip([1.0, 0.01 * (0.25 + 0.75 / 8.0), 0.0001 / 8.0]) {
        assert!((got / expected - 1.0).abs() < 1e-9, "{got} is not {expected}");
    }
}

fn checkpoints_that_are_refused(_: &Target) {
    let refused = [
        (llama_with("model_type", json!("gpt2")), "the model is of type gpt2"),
        (llama_with("hidden_act", json!("gelu")), "activation is gelu"),
        (llama_with("rope_scaling", json!({"type": "yarn", "factor": 4.0})), "rotary positions by `yarn`"),
        (llama_with("vocab_size", json!("many")), "cannot use config.json"),
        (llama_with("unknown", json!(0)), "has no model.safetensors"),
    ];
    for (config, expected) in refused {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let checkpoint = Checkpoint::open(folder.path().to_str().unwrap()).unwrap();
        let message = Generator::load(&checkpoint, DType::F32, [Device::flex(), Device::flex()]).err().unwrap();
        assert!(message.contains(expected), "{message}");
    }
}
