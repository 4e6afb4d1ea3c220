//! Draws each variant of the catalogue, and prints how sparse the masks are.

mod catalogue;
#[path = "../common/device.rs"]
mod device;
mod exhibits;
mod picture;

use burn_flash_attention::{Attention, Mask};
use clap::Parser;
use exhibits::{Exhibit, Rule};
use std::{error::Error, fs, path::PathBuf, process::ExitCode};

/// Draws the attention weights of each variant in the catalogue.
#[derive(Parser)]
struct Arguments {
    /// The folder for the pictures
    #[arg(long, value_name = "DIR", default_value = "docs/images")]
    out: PathBuf,
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { out }: Arguments) -> Result<(), Box<dyn Error>> {
    let device = device::choose()?;
    fs::create_dir_all(&out).map_err(|error| format!("cannot create {}: {error}", out.display()))?;
    println!("device: {}", device::name(&device));

    for Exhibit { name, queries, keys, rule } in exhibits::all(&device) {
        let path = out.join(name).with_extension("png");
        println!("\n{name}: {}", path.display());
        let attention = match rule {
            Rule::Mask(mask) => {
                println!("{}", mask.sparsity([1, 1, queries, keys], &device)?);
                Attention::new().mask(mask)
            }
            Rule::Score(score) => Attention::new().score(score),
            Rule::CausalScore(score) => Attention::new().score(score).mask(Mask::causal()),
        };
        let weights = picture::weights(&attention, queries, keys, &device)?;
        picture::save(&weights, keys, &path).map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    Ok(())
}
