//! The training loop.

use crate::{
    attention::CausalAttention,
    model::Gpt,
    settings::Settings,
    text::{Batch, Text},
};
use burn::{
    nn::loss::CrossEntropyLossConfig,
    optim::{AdamWConfig, GradientsParams},
    tensor::Device,
};
use rand::rngs::StdRng;
use std::{error::Error, time::Instant};

const PROGRESS_LINES: usize = 10;
const WARM_UP_SHARE: f64 = 0.1;

pub struct Trained {
    pub model: Gpt,
    pub first_loss: f32,
    pub last_loss: f32,
}

pub fn train(
    mut model: Gpt,
    attention: &CausalAttention,
    text: &Text,
    settings: &Settings,
    rng: &mut StdRng,
    device: &Device,
) -> Result<Trained, Box<dyn Error>> {
    let cross_entropy = CrossEntropyLossConfig::new().init(device);
    let mut optimizer = AdamWConfig::new().with_beta_2(0.95).with_epsilon(1e-8).init();
    let mut losses = Vec::new();
    let (mut reported_step, mut reported_at) = (0, Instant::now());

    for step in 1..=settings.steps {
        let Batch { inputs, targets } = text.random_batch(settings.batch, rng, device);
        let loss = cross_entropy.forward(model.forward(inputs, attention), targets);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(learning_rate(step, settings), model, gradients);

        // Reading the loss waits for the device, so most steps leave it unread.
        if step == 1 || step == settings.steps || step.is_multiple_of(settings.steps.div_ceil(PROGRESS_LINES)) {
            let loss: f32 = loss.try_into_scalar()?;
            let tokens = (step - reported_step) * settings.batch * settings.context;
            let speed = tokens as f64 / reported_at.elapsed().as_secs_f64();
            println!("step {step:>5}  loss {loss:.4}  {speed:>9.0} tokens/s");
            losses.push(loss);
            (reported_step, reported_at) = (step, Instant::now());
        }
    }
    Ok(Trained { model, first_loss: losses[0], last_loss: losses[losses.len() - 1] })
}

/// Rises in a line to its peak, and falls in a line to nearly zero.
fn learning_rate(step: usize, settings: &Settings) -> f64 {
    let progress = step as f64 / (settings.steps as f64 + 1.0);
    settings.learning_rate * (progress / WARM_UP_SHARE).min((1.0 - progress) / (1.0 - WARM_UP_SHARE))
}
