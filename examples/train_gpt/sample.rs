//! Letting the model write.

use crate::{attention::CausalAttention, model::Gpt, text::tokens};
use burn::tensor::Device;
use rand::{RngExt, distr::weighted::WeightedIndex, rngs::StdRng};
use std::error::Error;

const TEMPERATURE: f32 = 0.7;

/// The `length` bytes that follow `prompt`, which fills the model's context.
pub fn sample(
    model: &Gpt,
    attention: &CausalAttention,
    prompt: &[u8],
    length: usize,
    rng: &mut StdRng,
    device: &Device,
) -> Result<Vec<u8>, Box<dyn Error>> {
    let context = prompt.len();
    let mut bytes = prompt.to_vec();
    for start in 0..length {
        // The window slides instead of growing, since Burn compiles some kernels anew for a new shape.
        let logits = model.forward(tokens(&bytes[start..], [1, context], device), attention);
        bytes.push(draw(&logits.narrow(0, context - 1, 1).try_into_vec_as()?, rng)?);
    }
    Ok(bytes.split_off(context))
}

fn draw(logits: &[f32], rng: &mut StdRng) -> Result<u8, &'static str> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights = logits.iter().map(|logit| ((logit - largest) / TEMPERATURE).exp());
    let distribution = WeightedIndex::new(weights).map_err(|_| "training diverged: the logits are not finite")?;
    Ok(rng.sample(distribution) as u8)
}
