//! Tiny models and layers of each family, against transformers. `scripts/random_checkpoints.py` makes them.

use super::{
    checkpoint::Checkpoint,
    generator::{Chunk, Generator, greedy},
    llama::RENAMES,
    server::{Limits, serve},
};
use crate::harness::{Array, Target, assert_models_agree};
use burn::tensor::{DType, Device, Tensor};
use burn_flash_attention::{
    Attention, Mask, Packing, Precision,
    nn::{GroupedQueryAttentionConfig, MultiHeadLatentAttentionConfig},
};
use serde::Deserialize;
use std::{fs, num::NonZeroUsize, path::Path};

tests! {
    Models: logits, serving_gives_the_tokens_of_plain_decoding, layer_of_deepseek;
    Host: layers_of_gpt_oss_and_glm;

}

/// The weights, and the file that is to be their `config.json`.
macro_rules! checkpoint {
    ($name:literal, $config:literal) => {
        (
            &include_bytes!(concat!("../../data/random/", $name, "/model.safetensors"))[..],
            include_str!(concat!("../../data/random/", $name, "/", $config)),
        )
    };
}

/// Each spelling of the config, and what the model should give.
macro_rules! family {
    ($name:literal) => {
        (
            [checkpoint!($name, "config.json"), checkpoint!($name, "resaved.json")],
            include_str!(concat!("../../data/random/", $name, "/expected.json")),
        )
    };
}

/// The files are in the binary, which may run on a machine without the sources.
fn unpack(folder: &Path, (weights, config): (&[u8], &str)) -> Checkpoint {
    fs::write(folder.join("model.safetensors"), weights).unwrap();
    fs::write(folder.join("config.json"), config).unwrap();
    Checkpoint::Folder(folder.into())
}

/// Only the attention is on the target.
fn load(target: &Target, files: (&[u8], &str)) -> Generator {
    let folder = tempfile::tempdir().unwrap();
    Generator::load(&unpack(folder.path(), files), DType::F32, [Device::flex(), target.plain_device()]).unwrap()
}

#[derive(Deserialize)]
struct Logits {
    tokens: Vec<u32>,
    last_logits: Vec<f64>,
}

/// A prompt, and then four tokens, one by one.
fn logits(target: &Target) {
    let families = [family!("llama"), family!("mistral"), family!("qwen2"), family!("qwen3"), family!("gemma3_text")];
    for (files, expected) in families.into_iter().flat_map(|(both, expected)| both.map(|files| (files, expected))) {
        let (generator, Logits { tokens, last_logits }) =
            (load(target, files), serde_json::from_str(expected).unwrap());
        let mut cache = generator.cache(2, tokens.len()).unwrap();
        let (sequence, (prompt, rest)) = (cache.open(), tokens.split_at(tokens.len() - 4));
        let step = |tokens| generator.step(&mut cache, &[Chunk { sequence, tokens, scored: 1 }]).unwrap();
        let rows: Vec<_> = [prompt].into_iter().chain(rest.chunks(1)).map(step).collect();
        let expected = Array { shape: vec![4, 32], values: last_logits };
        assert_models_agree(target, &Array::of(Tensor::cat(rows[1..].into(), 0)), &expected);
    }
}

fn serving_gives_the_tokens_of_plain_decoding(target: &Target) {
    let generator = load(target, checkpoint!("gemma3_text", "config.json"));
    let own = |(seed, length): (u64, usize)| Array::random(&[length], seed).values;
    let tokens = |values: Vec<f64>| values.into_iter().map(|value| (value.abs() * 1000.0) as u32 % 29 + 3).collect();
    let prompts: Vec<Vec<u32>> =
        (1..).zip([30, 1, 7, 0, 19, 3]).map(|part| tokens([own((0, 21)), own(part)].concat())).collect();
    let expected = generator.generate(&prompts, 20, greedy, |_| Ok(())).unwrap();
    for [batch, chunk, drafts] in [[3, 8, 4], [8, 100, 1], [1, 5, 0]] {
        let [batch, chunk, answer] = [batch, chunk, 20].map(|size| NonZeroUsize::new(size).unwrap());
        let mut answers = vec![Vec::new(); prompts.len()];
        let counts = serve(&generator, &prompts, Limits { batch, chunk, drafts, answer }, |number, answer| {
            answers[number] = answer.into();
            Ok(())
        });
        let counts = counts.unwrap();
        assert_eq!((answers, counts.shared), (expected.clone(), 20));
        assert_eq!((counts.accepted > 0, counts.drafted > counts.accepted), (drafts > 0, drafts > 0), "{counts:?}");
    }
}

#[derive(Deserialize)]
struct Layer {
    input: Vec<f64>,
    output: Vec<f64>,
    frequencies: Vec<f64>,
    /// YaRN's factor on the sines and cosines.
    rotary_gain: f64,
    sinks: Vec<f64>,
}

/// The first has sinks, a window and YaRN. The second turns half of a head, in neighbouring pairs.
fn layers_of_gpt_oss_and_glm(target: &Target) {
    let (device, config) = (target.plain_device(), GroupedQueryAttentionConfig::new(16, 2, 1).with_qkv_bias(true));
    let layers = [
        (checkpoint!("gpt_oss", "expected.json"), config.clone().with_output_bias(true), Mask::last_keys(7)),
        (
            checkpoint!("glm", "expected.json"),
            config.with_rotary_size(Some(4)).with_rotary_interleaved(Some(true)),
            Mask::causal(),
        ),
    ];
    for (files, config, mask) in layers {
        let Layer { input, output, frequencies, rotary_gain, sinks } = serde_json::from_str(files.1).unwrap();
        let (mut module, folder) =
            (config.with_rope_frequencies(Some(frequencies)).init(&device), tempfile::tempdir().unwrap());
        unpack(folder.path(), files).load(&mut module, DType::F32, &RENAMES, &[]).unwrap();
        let mut attention = Attention::new().mask(mask).scale(rotary_gain.powi(2) / 8f64.sqrt());
        if !sinks.is_empty() {
            attention = attention.sinks(Tensor::from_data(sinks.as_slice(), &device));
        }
        let [input, output] = [input, output].map(|values| Array { shape: vec![1, 24, 16], values });
        assert_models_agree(target, &Array::of(module.forward(input.tensor(&device, DType::F32), &attention)), &output);
    }
}

/// Expanded in a batch and in a pack, and absorbed in a cache: a prompt, and then tokens one by one.
fn layer_of_deepseek(target: &Target) {
    const RENAMES: [(&str, &str); 7] = [
        ("q_a_proj", "query_down"),
        ("q_a_layernorm", "query_norm"),
        ("q_b_proj", "query"),
        ("kv_a_proj_with_mqa", "latent"),
        ("kv_a_layernorm", "latent_norm"),
        ("kv_b_proj", "key_value"),
        ("o_proj", "output"),
    ];
    let (files, device) = (checkpoint!("deepseek_v3", "expected.json"), Device::flex());
    let Layer { input, output, .. } = serde_json::from_str(files.1).unwrap();
    let config = MultiHeadLatentAttentionConfig::new(16, 2).with_query_rank(Some(12)).with_latent_size(24);
    let mut module = config.with_plain_size(10).with_rotary_size(8).with_value_size(6).init(&device);
    unpack(tempfile::tempdir().unwrap().path(), files).load(&mut module, DType::F32, &RENAMES, &[]).unwrap();
    let [input, output] = [input, output].map(|values| Array { shape: vec![24, 16], values });
    let (x, causal) = (input.tensor::<2>(&device, DType::F32), Attention::new().mask(Mask::causal()));
    let packing = Packing::lengths(Tensor::from_data([24], &device));

    let mut cache = module.cache_config(1, 2).init(&target.plain_device()).unwrap();
    let (sequence, exact) = (cache.open(), causal.clone().precision(Precision::Exact));
    let steps = [0..20, 20..21, 21..22, 22..24].map(|rows| {
        let step = cache.reserve(&[(sequence, rows.len())]).unwrap();
        module.forward_cached(x.clone().slice([rows]), &step, 0, &exact).unwrap()
    });
    let batch = module.forward(x.clone().unsqueeze(), &causal).squeeze_dim(0);
    for got in [batch, module.forward_packed(x, packing.positions(24), &packing, &causal), Tensor::cat(steps.into(), 0)]
    {
        assert_models_agree(target, &Array::of(got), &output);
    }
}
