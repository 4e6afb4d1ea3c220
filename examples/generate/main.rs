//! Continues a batch of prompts with a Llama, Mistral, Qwen or Gemma checkpoint, through the paged cache.

mod chat;
#[path = "../common/checkpoint.rs"]
mod checkpoint;
mod config;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/exit.rs"]
mod exit;
mod generator;
mod llama;
mod printer;
mod rope;
mod sampler;

use burn::tensor::DType;
use chat::Template;
use checkpoint::Checkpoint;
use clap::{Parser, ValueEnum};
use generator::{Generator, Outcome, greedy};
use printer::Printer;
use sampler::Sampler;
use std::{io, process::ExitCode, time::Instant};

#[derive(Clone, Copy, ValueEnum)]
enum Type {
    F32,
    Bf16,
}

/// Continues each prompt with its likeliest tokens, or with drawn ones.
///
/// It runs on an NVIDIA GPU if there is one, and else on the CPU. Set BURN_DEVICE to cuda, cpu or flex
/// to choose.
#[derive(Parser)]
struct Arguments {
    /// The texts to continue, or with --chat to answer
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
    /// Put each prompt into the model's chat template, and print only the answer
    #[arg(long)]
    chat: bool,
    /// The system prompt of a chat
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// Draw tokens at this temperature
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Draw only among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", requires = "temperature", default_value_t = 1.0)]
    top_p: f64,
    /// Makes the draws repeat
    #[arg(long, value_name = "N", requires = "temperature")]
    seed: Option<u64>,
}

fn main() -> ExitCode {
    exit::report(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Outcome<()> {
    let seed = arguments.seed.unwrap_or_else(rand::random);
    let mut sampler = arguments.temperature.map(|heat| Sampler::new(heat, arguments.top_p, seed)).transpose()?;
    let chosen = device::choose()?;
    eprintln!("device: {}", device::name(&chosen));
    let checkpoint = Checkpoint::open(&arguments.model)?;
    let dtype = match arguments.dtype {
        Type::F32 => DType::F32,
        Type::Bf16 => DType::BF16,
    };
    let generator = Generator::load(&checkpoint, dtype, [device::for_linear_layers(&chosen), chosen])?;
    let tokenizer = checkpoint.tokenizer()?;
    let texts = prompts(&arguments, &checkpoint)?;
    let prompts: Vec<_> =
        texts.iter().map(|text| checkpoint::encode(&tokenizer, text, !arguments.chat)).collect::<Result<_, _>>()?;

    let starts = if arguments.chat { vec![Vec::new(); prompts.len()] } else { prompts.clone() };
    let mut printer = Printer::new(&tokenizer, starts, arguments.ids, io::stdout());
    let choose = |logits| match &mut sampler {
        Some(sampler) => sampler.draw(logits),
        None => greedy(logits),
    };
    let mut progress = vec![(Instant::now(), 0)];
    let texts = generator.generate(&prompts, arguments.tokens, choose, |texts| {
        progress.push((Instant::now(), texts.iter().map(Vec::len).sum()));
        printer.update(texts, |text| text.last().is_some_and(|&last| generator.ends_text(last)))
    })?;
    printer.update(&texts, |_| true)?;
    report_speed(&progress);
    Ok(())
}

fn prompts(arguments: &Arguments, checkpoint: &Checkpoint) -> Result<Vec<String>, String> {
    match (Template::load(checkpoint)?, arguments.chat) {
        (Some(template), true) => {
            arguments.prompts.iter().map(|prompt| template.apply(arguments.system.as_deref(), prompt)).collect()
        }
        (None, true) => Err(format!("{} has no chat template; leave out --chat", arguments.model)),
        (template, false) => {
            if template.is_some() {
                eprintln!(
                    "note: this is a chat model, and the prompts are continued as they are; to get answers, pass --chat"
                );
            }
            Ok(arguments.prompts.clone())
        }
    }
}

/// `progress` has the time and the number of new tokens at the start, and after each step.
fn report_speed(progress: &[(Instant, usize)]) {
    let since = |(then, before): (Instant, usize)| {
        let (end, total) = progress[progress.len() - 1];
        (total - before, (end - then).as_secs_f64())
    };
    let (tokens, seconds) = since(progress[0]);
    eprintln!("{tokens} tokens in {seconds:.1} s, compiling included");
    // The first step compiles the kernels for prompts, and the second those for decoding.
    if let [_, _, warm, _, ..] = *progress {
        let (tokens, seconds) = since(warm);
        eprintln!("{:.1} tokens a second after the first two steps", tokens as f64 / seconds);
    }
}
