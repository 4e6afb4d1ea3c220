//! The pretrained examples, against what Hugging Face transformers gives.

#[path = "../../../examples/embed/bert.rs"]
mod bert;
#[path = "../../../examples/generate/chat.rs"]
mod chat;
#[path = "../../../examples/common/checkpoint.rs"]
mod checkpoint;
#[path = "../../../examples/generate/config.rs"]
mod config;
#[path = "../../../examples/generate/generator.rs"]
mod generator;
#[path = "../../../examples/generate/llama.rs"]
mod llama;
#[path = "../../../examples/generate/printer.rs"]
mod printer;
#[path = "../../../examples/generate/rope.rs"]
mod rope;
#[path = "../../../examples/generate/sampler.rs"]
mod sampler;
#[path = "../../../examples/serve/server.rs"]
mod server;
#[path = "../../../examples/translate/t5.rs"]
mod t5;
#[path = "../../../examples/translate/translator.rs"]
mod translator;

pub mod families;
pub mod text;

use crate::{
    catalogue,
    harness::{Array, Target, launched},
};
use bert::Bert;
use burn::tensor::{DType, Device, Int, Tensor, activation::log_softmax};
use chat::Template;
use checkpoint::Checkpoint;
use config::LlamaConfig;
use generator::{Chunk, Generator, greedy};
use serde::Deserialize;
use serde_json::{Value, json};
use translator::Translator;

tests! {
    Pretrained: greedy_tokens, chat_template, translations;
    PretrainedWhole: embeddings, perplexity_with_an_fp8_cache;
    Host: scaled_rotary_positions, checkpoints_that_are_refused;
}

/// `scripts/pretrained_expected.py` makes it.
#[derive(Deserialize)]
struct Expected {
    decoder: String,
    prompts: Vec<String>,
    continuations: Vec<Vec<u32>>,
    chat: [String; 2],
    chat_prompt: Vec<u32>,
    encoder: String,
    sentences: Vec<String>,
    embeddings: Vec<Vec<f64>>,
    translator: String,
    sources: Vec<String>,
    translations: Vec<Vec<u32>>,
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
    let (texts, kernels) =
        launched(target, || generator.generate(&encode(&checkpoint, prompts), 32, greedy, |_| Ok(())).unwrap());
    assert_eq!(texts, continuations);
    assert_eq!(kernels.contains(&"attention_portable_forward"), target.engine.is_some());
}

/// On the two licences, in windows of 512 tokens.
fn perplexity_with_an_fp8_cache(target: &Target) {
    let checkpoint = Checkpoint::open(&expected().decoder).unwrap();
    let generator = Generator::load(&checkpoint, DType::F32, [Device::flex(), target.plain_device()]).unwrap();
    let texts = [include_str!("../../../LICENSE-APACHE"), include_str!("../../../LICENSE-MIT")];
    let tokens =
        encode(&checkpoint, vec![texts.map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")).join("\n")])
            .remove(0);
    let windows: Vec<_> = tokens.chunks_exact(512).collect();
    let [plain, fp8] = [false, true].map(|is_fp8| {
        let mut cache = generator.cache_config(32, 512).with_fp8(Some(is_fp8)).init(&target.plain_device()).unwrap();
        let surprise = |tokens: &&[u32]| {
            let sequence = cache.open();
            let logits =
                generator.step(&mut cache, &[Chunk { sequence, tokens: &tokens[..511], scored: 511 }]).unwrap();
            cache.free(sequence).unwrap();
            let next = Tensor::<1, Int>::from_data(&tokens[1..], &Device::flex()).unsqueeze_dim(1);
            -log_softmax(logits, 1).gather(1, next).mean().into_scalar::<f64>()
        };
        (windows.iter().map(surprise).sum::<f64>() / windows.len() as f64).exp()
    });
    println!("{} tokens: a perplexity of {plain:.4}, and {fp8:.4} with an FP8 cache", windows.len() * 511);
    assert!(plain < 50.0 && fp8 != plain && fp8 < 1.01 * plain);
}

fn chat_template(_: &Target) {
    let Expected { decoder, chat: [system, user], chat_prompt, .. } = expected();
    let checkpoint = Checkpoint::open(&decoder).unwrap();
    let text = Template::load(&checkpoint).unwrap().unwrap().apply(Some(&system), &user).unwrap();
    assert_eq!(checkpoint::encode(&checkpoint.tokenizer().unwrap(), &text, false), Ok(chat_prompt));
}

/// The first ends early.
fn translations(target: &Target) {
    let Expected { translator, sources, translations, .. } = expected();
    let checkpoint = Checkpoint::open(&translator).unwrap();
    let model = Translator::load(&checkpoint, [Device::flex(), target.plain_device()]).unwrap();
    assert_eq!(model.translate(&encode(&checkpoint, sources), 32).unwrap(), translations);
}

fn embeddings(target: &Target) {
    let (Expected { encoder, sentences, embeddings, .. }, device) = (expected(), target.plain_device());
    let checkpoint = Checkpoint::open(&encoder).unwrap();
    let model = Bert::load(&checkpoint, &device).unwrap();
    let texts: Vec<_> =
        model.encode(&checkpoint, sentences).unwrap().iter().map(|text| text.get_ids().into()).collect();
    let got = Array::of(model.embed(&texts, &device).unwrap());
    assert_eq!((&got.shape[..], texts[3].len()), (&[4, 384][..], 256));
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
    let got = LlamaConfig::parse(llama_with("rope_scaling", scaling)).unwrap().rope_frequencies(0).unwrap();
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
        (llama_with("final_logit_softcapping", json!(30.0)), "sets `final_logit_softcapping`"),
        (llama_with("layer_types", json!([])), "1 layers, but 0 `layer_types`"),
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
