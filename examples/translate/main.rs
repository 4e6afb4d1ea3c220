//! Translates a batch of sentences with T5, whose learned bias is a score rule.

#[path = "../variants/catalogue/t5_bias.rs"]
mod catalogue;
#[path = "../common/checkpoint.rs"]
mod checkpoint;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/exit.rs"]
mod exit;
mod t5;
mod translator;

use checkpoint::Checkpoint;
use clap::{Parser, ValueEnum};
use std::{error::Error, process::ExitCode};
use translator::Translator;

/// Those that T5 has learned.
#[derive(Clone, Copy, Debug, ValueEnum)]
enum Language {
    German,
    French,
    Romanian,
}

/// Translates each English sentence, with the likeliest tokens.
///
/// It runs on an NVIDIA GPU if there is one, and else on the CPU. Set BURN_DEVICE to cuda, cpu or flex
/// to choose.
#[derive(Parser)]
struct Arguments {
    /// The texts to translate
    #[arg(default_values = ["The house is wonderful.", "We walked along the river until the sun went down."])]
    sentences: Vec<String>,
    /// The language of the translations
    #[arg(long, value_enum, ignore_case = true, default_value_t = Language::German)]
    to: Language,
    /// A T5 model on Hugging Face, or a folder with its files
    #[arg(long, default_value = "google-t5/t5-small")]
    model: String,
    /// The most tokens of a translation
    #[arg(long, value_name = "N", default_value_t = 128)]
    tokens: usize,
}

fn main() -> ExitCode {
    exit::report(run(Arguments::parse()))
}

fn run(Arguments { sentences, to, model, tokens }: Arguments) -> Result<(), Box<dyn Error>> {
    let chosen = device::choose()?;
    eprintln!("device: {}", device::name(&chosen));
    let checkpoint = Checkpoint::open(&model)?;
    let translator = Translator::load(&checkpoint, [device::for_linear_layers(&chosen), chosen])?;
    let tokenizer = checkpoint.tokenizer()?;
    let encode = |text| checkpoint::encode(&tokenizer, &format!("translate English to {to:?}: {text}"), true);
    for text in translator.translate(&sentences.iter().map(encode).collect::<Result<Vec<_>, _>>()?, tokens)? {
        println!("{}", tokenizer.decode(&text, true).map_err(|error| error.to_string())?);
        if text.len() == tokens {
            eprintln!("note: this translation has reached the {tokens} tokens of --tokens");
        }
    }
    Ok(())
}
