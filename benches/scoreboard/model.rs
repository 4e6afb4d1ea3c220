//! A training step of a model of GPT-2 small's size, with this crate's encoder and with Burn's.

use crate::timing::median;
use burn::{
    module::Module,
    nn::{
        Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, attention::generate_autoregressive_mask,
        loss::CrossEntropyLossConfig, transformer as burns,
    },
    optim::{AdamWConfig, GradientsParams},
    tensor::{Device, Distribution, Int, Tensor},
};
use burn_flash_attention::{Attention, Mask, nn as fused};
use std::{
    env,
    process::{Command, Stdio},
    time::Instant,
};

const VOCABULARY: usize = 50_304;
const WIDTH: usize = 768;
/// Shorter sequences come in a batch of this many tokens.
const FEWEST_TOKENS: usize = 4096;
const TIMED_STEPS: usize = 5;

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant)] // there is only ever one
enum Encoder {
    Fused(fused::TransformerEncoder),
    Burns(burns::TransformerEncoder),
}

#[derive(Module, Debug)]
struct Gpt {
    tokens: Embedding,
    positions: Embedding,
    encoder: Encoder,
    norm: LayerNorm,
}

impl Gpt {
    fn new(is_fused: bool, length: usize, device: &Device) -> Self {
        let encoder = burns::TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 12, 12)
            .with_norm_first(true)
            .with_dropout(0.0)
            .init(device);
        Self {
            tokens: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            positions: EmbeddingConfig::new(length, WIDTH).init(device),
            encoder: if is_fused { Encoder::Fused(encoder.into()) } else { Encoder::Burns(encoder) },
            norm: LayerNormConfig::new(WIDTH).init(device),
        }
    }

    fn logits(&self, tokens: Tensor<2, Int>) -> Tensor<2> {
        let ([batch, length], device) = (tokens.dims(), tokens.device());
        let x = self.tokens.forward(tokens) + self.positions.weight.val().unsqueeze();
        let x = match &self.encoder {
            Encoder::Fused(encoder) => {
                encoder.forward(fused::TransformerEncoderInput::new(x).attention(Attention::new().mask(Mask::causal())))
            }
            Encoder::Burns(encoder) => encoder.forward(
                burns::TransformerEncoderInput::new(x).mask_attn(generate_autoregressive_mask(batch, length, &device)),
            ),
        };
        self.norm.forward(x).flatten::<2>(0, 1).matmul(self.tokens.weight.val().transpose()) / WIDTH as f64
    }
}

/// Runs one case, such as `fused-4096`, and prints the cells of its row.
pub fn measure(case: &str, device: &Device) -> Result<(), String> {
    let start = Instant::now();
    let (who, length) = case
        .split_once('-')
        .and_then(|(who, length)| Some((who, length.parse::<usize>().ok()?)))
        .ok_or("no such case")?;
    let (batch, training) = (FEWEST_TOKENS.div_ceil(length), device.clone().autodiff());
    let (mut model, mut optimizer) = (Gpt::new(who == "fused", length, &training), AdamWConfig::new().init());
    let tokens =
        Tensor::<2, Int>::random([batch, length], Distribution::Uniform(0.0, VOCABULARY as f64 - 1.0), &training);
    let mut ends = Vec::new();
    for _ in 0..2 + TIMED_STEPS {
        let loss = CrossEntropyLossConfig::new()
            .init(&training)
            .forward(model.logits(tokens.clone()), tokens.clone().flatten(0, 1));
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(1e-4, model, gradients);
        let loss: f32 = loss.try_into_scalar().map_err(|error| error.to_string())?;
        assert!(loss.is_finite(), "the loss is {loss}");
        device.sync().map_err(|error| error.to_string())?;
        ends.push(start.elapsed().as_secs_f64());
    }
    // The optimiser's second step differs from its first, and so still compiles. Later steps compile a stray
    // kernel now and then, which would skew a mean.
    let speed = (batch * length) as f64 / median(ends[1..].windows(2).map(|ends| ends[1] - ends[0]).collect());
    let reserved = device.memory_pool_usage().ok_or("the device has no memory pool")?.bytes_reserved;
    println!("{speed:.0} | {:.1} | {:.1}", reserved as f64 / f64::from(1 << 30), ends[0]);
    Ok(())
}

/// Each case gets a process, for its own compiling, its own peak and its own failure. Each side gets an
/// empty folder for the driver's cache of compiled kernels, so that neither starts on the other's work.
pub fn print_table(filter: &str) -> Result<(), String> {
    let caches = tempfile::tempdir().map_err(|error| error.to_string())?;
    println!("\n| model | tokens/s | peak GiB | first step, s |\n| --- | ---: | ---: | ---: |");
    let cases = [1024, 4096, 16_384]
        .into_iter()
        .flat_map(|length| ["fused", "burn"].map(|who| (who, format!("{who}-{length}"))));
    for (who, case) in cases.filter(|(_, case)| case.contains(filter)) {
        let program = env::current_exe().map_err(|error| error.to_string())?;
        let output = Command::new(program)
            .args(["--model-case", &case])
            .env("CUDA_CACHE_PATH", caches.path().join(who))
            .stdin(Stdio::null())
            .output()
            .map_err(|error| error.to_string())?;
        let [cells, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let lacks_memory = ["out of device memory", "out_of_memory", "can't allocate"]
            .iter()
            .any(|sign| errors.to_lowercase().contains(sign));
        match output.status.success() {
            true => println!("| {case} | {} |", cells.trim()),
            false if lacks_memory => println!("| {case} | out of memory | | |"),
            false => return Err(format!("{case} failed:\n{errors}")),
        }
    }
    Ok(())
}
