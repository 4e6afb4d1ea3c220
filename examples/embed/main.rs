//! Embeds a padded batch of sentences with a pretrained encoder.

mod bert;
#[path = "../common/checkpoint.rs"]
mod checkpoint;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/exit.rs"]
mod exit;

use bert::Bert;
use checkpoint::Checkpoint;
use clap::Parser;
use std::{error::Error, process::ExitCode};

/// Embeds each sentence, and prints how alike they are.
///
/// It runs on an NVIDIA GPU if there is one, and else on the CPU. Set BURN_DEVICE to cuda, cpu or flex
/// to choose.
#[derive(Parser)]
struct Arguments {
    /// The texts to embed
    #[arg(default_values = ["A cat sleeps on the sofa.", "The kitten is taking a nap on the couch in the afternoon sun.", "Interest rates rose again."])]
    sentences: Vec<String>,
    /// A BERT model on Hugging Face, or a folder with its files
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// Print the embeddings themselves, as JSON
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    exit::report(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let device = device::choose_for_whole_model()?;
    eprintln!("device: {}", device::name(&device));
    let checkpoint = Checkpoint::open(&arguments.model)?;
    let model = Bert::load(&checkpoint, &device)?;
    let encodings = model.encode(&checkpoint, arguments.sentences.clone())?;
    for (number, encoding) in (1..).zip(&encodings).filter(|(_, encoding)| !encoding.get_overflowing().is_empty()) {
        eprintln!("note: only the first {} tokens of text {number} count", encoding.len());
    }
    let texts: Vec<_> = encodings.iter().map(|encoding| encoding.get_ids().to_vec()).collect();

    let values: Vec<f32> = model.embed(&texts, &device)?.try_into_vec_as()?;
    let embeddings: Vec<_> = values.chunks(values.len() / texts.len()).collect();
    if arguments.json {
        println!("{}", serde_json::to_string(&embeddings)?);
        return Ok(());
    }
    println!("cosine similarities:");
    for (own, sentence) in embeddings.iter().zip(&arguments.sentences) {
        embeddings.iter().for_each(|other| print!("{:6.2}", own.iter().zip(*other).map(|(a, b)| a * b).sum::<f32>()));
        println!("  {sentence}");
    }
    Ok(())
}
