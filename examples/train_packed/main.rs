//! Trains a small decoder on packed documents with Burn's `Learner`: checkpoints, resuming, several devices.

mod data;
#[path = "../common/device.rs"]
mod device;
#[path = "../common/exit.rs"]
mod exit;
mod model;
mod run;
mod silent;

use burn::{
    optim::AdamWConfig,
    tensor::distributed::{DistributedConfig, ReduceOperation},
    train::{ExecutionStrategy, Learner, MultiDeviceOptim},
};
use clap::{Parser, ValueEnum};
use model::Decoder;
use run::{Run, last_checkpoint};
use std::{env, error::Error, fs, num::NonZeroUsize, path::PathBuf, process::ExitCode};

const LONGEST_DOCUMENT: usize = 256;
const BATCH_SIZE: usize = 4;

#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    /// One device
    Single,
    /// Every GPU, with the optimiser on the first; without one, two workers on the CPU
    Multi,
    /// Every GPU, through Burn's distributed data parallelism, which needs NCCL
    Ddp,
}

/// Trains a small decoder on the paragraphs of a text, packed with no padding.
///
/// It runs on an NVIDIA GPU if there is one, and else on the CPU. Set BURN_DEVICE to cuda, cpu or flex
/// to choose.
#[derive(Parser)]
struct Arguments {
    /// The text to learn, in UTF-8 [default: the Apache licence]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// The epoch to stop after
    #[arg(long, value_name = "N", default_value = "4")]
    epochs: NonZeroUsize,
    /// Where the checkpoints and logs go
    #[arg(long, value_name = "DIR", default_value = "target/train_packed")]
    out: PathBuf,
    /// Go on from the last checkpoint in that folder
    #[arg(long)]
    resume: bool,
    /// How to use the devices
    #[arg(long, value_enum, default_value_t = Strategy::Single)]
    strategy: Strategy,
}

fn main() -> ExitCode {
    exit::report(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let (folder, epochs) = (&arguments.out, arguments.epochs.get());
    let resume = last_checkpoint(folder);
    match (arguments.resume, resume) {
        (true, None) => return Err(format!("{} has no checkpoint to resume from", folder.display()).into()),
        (false, Some(_)) => {
            return Err(format!("{} has checkpoints; pass --resume, or another --out", folder.display()).into());
        }
        (_, Some(done)) if done >= epochs => {
            return Err(format!("{done} epochs are done; pass a larger --epochs").into());
        }
        _ => (),
    }
    let text = match &arguments.text {
        Some(path) => fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?,
        None => include_str!("../../LICENSE-APACHE").into(),
    };
    let documents = data::documents(&text, LONGEST_DOCUMENT);
    if documents.len() < 10 {
        return Err(format!("the text makes {} documents, but training needs 10", documents.len()).into());
    }
    let (training, validation) = documents.split_at(documents.len() * 9 / 10);

    let device = device::choose_for_whole_model()?;
    if !device::is_gpu(&device) && env::var_os("BURN_DEVICE").is_none() {
        // Burn restores an optimiser onto its default device, which would be CUDA even without a GPU.
        // SAFETY: no device has been used yet, so this is the only thread.
        unsafe { env::set_var("BURN_DEVICE", "flex") };
    }
    let devices = device::all_like(&device);
    let strategy = match arguments.strategy {
        Strategy::Single => ExecutionStrategy::single(device.clone()),
        Strategy::Multi => ExecutionStrategy::multi(devices, MultiDeviceOptim::OptimMainDevice),
        Strategy::Ddp if !device::is_gpu(&device) => return Err("DDP needs NVIDIA GPUs; pass --strategy multi".into()),
        Strategy::Ddp => ExecutionStrategy::ddp(devices, DistributedConfig { all_reduce_op: ReduceOperation::Mean }),
    };
    println!("device: {}", device::name(&device));
    println!(
        "epochs {} to {epochs} on {} documents, into {}",
        resume.unwrap_or(0) + 1,
        training.len(),
        folder.display()
    );

    let learner =
        Learner::new(Decoder::new(64, 2, &device.autodiff().gradient_checkpointing()), AdamWConfig::new().init(), 3e-3);
    Run { folder, training, validation, batch_size: BATCH_SIZE, epochs, resume, strategy, prints_summary: true }
        .train(learner)?;
    Ok(())
}
