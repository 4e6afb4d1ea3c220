//! Answers a queue of chat requests with the model of `generate`, as a server would.

#[path = "../generate/chat.rs"]
mod chat;
#[path = "../common/checkpoint.rs"]
mod checkpoint;
#[path = "../generate/config.rs"]
mod config;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/exit.rs"]
mod exit;
#[path = "../generate/generator.rs"]
mod generator;
#[path = "../generate/llama.rs"]
mod llama;
#[path = "../generate/rope.rs"]
mod rope;
mod server;

use burn::tensor::DType;
use chat::Template;
use checkpoint::Checkpoint;
use clap::Parser;
use generator::{Generator, Outcome, greedy};
use server::{Counts, Limits, serve};
use std::{num::NonZeroUsize, process::ExitCode};

/// Answers each request with its likeliest tokens, and prints the answers as they end.
///
/// It runs on an NVIDIA GPU if there is one, and else on the CPU. Set BURN_DEVICE to cuda, cpu or flex
/// to choose.
#[derive(Parser)]
struct Arguments {
    /// What the users ask, in the order of the queue
    #[arg(default_values = ["Repeat this sentence twice: the quick brown fox jumps over the lazy dog.", "What is the capital of France?", "Fix the spelling: The wether in London is often cold and wet in the winter.", "Name three fruits."])]
    requests: Vec<String>,
    /// The system prompt, which all requests share
    #[arg(
        long,
        default_value = "You are a careful assistant. Answer briefly, in plain words, and say so when you do not know."
    )]
    system: String,
    /// A chat model on Hugging Face, or a folder with its files
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The most tokens of an answer
    #[arg(long, value_name = "N", default_value = "32")]
    tokens: NonZeroUsize,
    /// The most requests that run at once
    #[arg(long, value_name = "N", default_value = "3")]
    batch: NonZeroUsize,
    /// The most tokens of prompts in one step
    #[arg(long, value_name = "N", default_value = "32")]
    chunk: NonZeroUsize,
    /// The most tokens to guess ahead, by looking the last ones up in the text; 0 guesses none
    #[arg(long, value_name = "N", default_value_t = 4)]
    drafts: usize,
    /// Also decode plainly, and fail unless the tokens are the same
    #[arg(long)]
    check: bool,
}

fn main() -> ExitCode {
    exit::report(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Outcome<()> {
    let Arguments { requests, system, model, tokens, batch, chunk, drafts, check } = arguments;
    let chosen = device::choose()?;
    eprintln!("device: {}", device::name(&chosen));
    let checkpoint = Checkpoint::open(&model)?;
    let generator = Generator::load(&checkpoint, DType::F32, [device::for_linear_layers(&chosen), chosen])?;
    let template = Template::load(&checkpoint)?.ok_or(format!("{model} has no chat template; pass a chat model"))?;
    let tokenizer = checkpoint.tokenizer()?;
    let encode = |request: &String| checkpoint::encode(&tokenizer, &template.apply(Some(&system), request)?, false);
    let prompts: Vec<_> = requests.iter().map(encode).collect::<Result<_, _>>()?;

    let mut answers = vec![Vec::new(); prompts.len()];
    let limits = Limits { batch, chunk, drafts, answer: tokens };
    let Counts { steps, shared, drafted, accepted } = serve(&generator, &prompts, limits, |number, answer| {
        println!("> {}\n{}\n", requests[number], tokenizer.decode(answer, true).map_err(|error| error.to_string())?);
        answers[number] = answer.into();
        Ok(())
    })?;
    let total: usize = answers.iter().map(Vec::len).sum();
    eprintln!("{total} tokens in {steps} steps, after {shared} shared ones; {accepted} of {drafted} drafts were right");
    if check {
        if generator.generate(&prompts, tokens.get(), greedy, |_| Ok(()))? != answers {
            return Err("plain decoding gives other tokens".into());
        }
        eprintln!("plain decoding gives the same tokens");
    }
    Ok(())
}
