//! Trains a small GPT on the bytes of a text, with this crate's attention or with Burn's.
//!
//! `attention.rs` holds all that differs between the two.

mod attention;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/exit.rs"]
mod exit;
mod model;
mod sample;
mod settings;
mod text;
mod train;

use attention::{CausalAttention, Choice};
use burn::module::Module;
use clap::Parser;
use model::Gpt;
use rand::{SeedableRng, rngs::StdRng};
use settings::{HEAD_SIZE, Settings};
use std::{error::Error, num::NonZeroUsize, path::PathBuf, process::ExitCode};
use text::Text;
use train::Trained;

/// Trains a small GPT on the bytes of a text, then lets it write.
///
/// It runs on an NVIDIA GPU if there is one, and else trains a smaller model on the CPU. Set
/// BURN_DEVICE to cuda, cpu or flex to choose.
#[derive(Parser)]
struct Arguments {
    /// The text to learn, in any encoding [default: the Apache licence]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// How many batches to train on [default: by device]
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroUsize>,
    /// Whose attention to use
    #[arg(long, value_enum, default_value_t = Choice::Fused)]
    attention: Choice,
    /// Fixes the initial weights and the batches, whatever the attention
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> ExitCode {
    exit::report(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let chosen = device::choose()?;
    let device = device::for_linear_layers(&chosen).autodiff();
    let mut settings = if device::is_gpu(&chosen) { Settings::GPU } else { Settings::CPU };
    settings.steps = arguments.steps.map_or(settings.steps, NonZeroUsize::get);
    let Settings { layers, heads, context, batch, attention_dtype, sample_length, .. } = settings;

    let text = Text::load(arguments.text.as_deref(), context)?;
    let mut rng = StdRng::seed_from_u64(arguments.seed);
    let model = Gpt::new(&settings, &mut rng, &device);
    let attention = CausalAttention::new(arguments.attention, attention_dtype, &chosen);

    let plan = attention.plan([batch, heads, context, HEAD_SIZE])?;
    println!("device:    {}", device::name(&chosen));
    println!("attention: {plan}; in {}", attention_dtype.name());
    println!("model:     {} weights in {layers} layers of width {}", model.num_params(), settings.width());
    println!("text:      {} bytes, in batches of {batch} x {context}\n", text.byte_count());

    let Trained { model, first_loss, last_loss } =
        train::train(model, &attention, &text, &settings, &mut rng, &device)?;

    let written = sample::sample(&model.valid(), &attention, text.opening(), sample_length, &mut rng, &device.inner())?;
    println!("\nsample:\n{}\n", text::printable(&written));
    println!("loss {first_loss:.4} -> {last_loss:.4}");
    Ok(())
}
