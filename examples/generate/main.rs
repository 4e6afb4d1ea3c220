//! Continues a batch of prompts with a Llama-family checkpoint, through the paged cache.

#[path = "../common/checkpoint.rs"]
mod checkpoint;
mod config;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/exit.rs"]
mod exit;
mod generator;
mod llama;

use burn::tensor::DType;
use checkpoint::Checkpoint;
use clap::{Parser, ValueEnum};
use generator::Generator;
use std::{error::Error, process::ExitCode, time::Instant};

#[derive(Clone, Copy, ValueEnum)]
enum Type {
    F32,
    Bf16,
}

/// Continues each prompt with its likeliest tokens.
///
/// It runs on an NVIDIA GPU if there is one, and else on the CPU. Set BURN_DEVICE to cuda, cpu or flex
/// to choose.
#[derive(Parser)]
struct Arguments {
    /// The texts to continue, as they are: no chat template is applied
    #[arg(default_values = ["The three primary colors of light are", "def fibonacci(n):", "Once upon a time, in a small village at the edge of a great forest, there lived"])]
    prompts: Vec<String>,
    /// A model on Hugging Face, or a folder with its files
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The most tokens to add to each prompt
    #[arg(long, value_name = "N", default_value_t = 32)]
    tokens: usize,
    /// The type of the weights and the cache
    #[arg(long, value_enum, default_value_t = Type::F32)]
    dtype: Type,
    /// Also print the ids of the new tokens
    #[arg(long)]
    ids: bool,
}

fn main() -> ExitCode {
    exit::report(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let chosen = device::choose()?;
    eprintln!("device: {}", device::name(&chosen));
    let checkpoint = Checkpoint::open(&arguments.model)?;
    let dtype = match arguments.dtype {
        Type::F32 => DType::F32,
        Type::Bf16 => DType::BF16,
    };
    let generator = Generator::load(&checkpoint, dtype, [device::for_linear_layers(&chosen), chosen])?;
    let tokenizer = checkpoint.tokenizer()?;
    let encode = |prompt: &String| tokenizer.encode(prompt.as_str(), true).map(|encoding| encoding.get_ids().to_vec());
    let prompts: Vec<_> =
        arguments.prompts.iter().map(encode).collect::<Result<_, _>>().map_err(|error| error.to_string())?;

    let start = Instant::now();
    let texts = generator.generate(&prompts, arguments.tokens)?;
    let seconds = start.elapsed().as_secs_f64();
    for (prompt, new) in prompts.iter().zip(&texts) {
        // Some tokenizers drop a leading space, so the new tokens are not decoded alone.
        println!("{}", tokenizer.decode(&[&prompt[..], new].concat(), true).map_err(|error| error.to_string())?);
        if arguments.ids {
            println!("{new:?}");
        }
        println!();
    }
    eprintln!("{} tokens in {seconds:.1} s, compiling included", texts.iter().map(Vec::len).sum::<usize>());
    Ok(())
}
