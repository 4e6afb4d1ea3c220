//! Context parallelism: ring attention over the shards of one sequence.

#[path = "../common/device.rs"]
mod device;
#[path = "../common/exit.rs"]
mod exit;
mod ring;
mod zigzag;

use burn::tensor::{Device, Distribution, Tensor};
use burn_flash_attention::{Attention, Mask};
use clap::Parser;
use ring::{Kept, Ring};
use std::{error::Error, num::NonZeroUsize, process::ExitCode};
use zigzag::Zigzag;

/// Runs a causal attention as a ring, forward and backward, and compares the results with those of one call.
#[derive(Parser)]
struct Arguments {
    /// The tokens of the sequence
    #[arg(long, value_name = "N", default_value = "256")]
    length: NonZeroUsize,
    /// The shards, which take the devices in turn [default: one for each GPU, and at least 2]
    #[arg(long, value_name = "N")]
    shards: Option<NonZeroUsize>,
}

fn main() -> ExitCode {
    exit::report(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let (home, length) = (device::choose()?, arguments.length.get());
    let all = device::all_like(&home);
    let shards = arguments.shards.map_or(all.len().max(2), NonZeroUsize::get);
    if length / 2 < shards {
        return Err(format!("{length} tokens are too few for {shards} shards, which need two each").into());
    }
    let devices: Vec<Device> = all.into_iter().cycle().take(shards).collect();
    println!("{shards} shards, on {}", device::name(&home));

    let random = || Tensor::<4>::random([1, 4, length, 64], Distribution::Normal(0.0, 1.0), &home);
    let (inputs, incoming) = ([(); 3].map(|()| random()), random());
    let ring = Ring::new(Zigzag { devices, length }, |_| Attention::new());
    let kept = ring.forward(inputs.each_ref().map(|input| ring.layout().scatter(input)));
    let [dq, dk, dv] = ring.backward(&kept, &ring.layout().scatter(&incoming))?;
    for (rank, kept) in kept.iter().enumerate() {
        println!("shard {rank} has tokens {:?} and keeps {} bytes", ring.layout().chunks(rank), kept.bytes());
    }

    let names = ["output", "gradient of q", "gradient of k", "gradient of v"];
    let sharded = [kept.iter().map(Kept::out).collect(), dq, dk, dv];
    for ((name, shards), whole) in names.into_iter().zip(sharded).zip(in_one_call(inputs, incoming)) {
        let differences: Vec<f32> = (Zigzag::gather(shards, &home) - whole).abs().try_into_vec_as()?;
        let largest = differences.into_iter().max_by(f32::total_cmp).unwrap_or(0.0);
        println!("{name:<14} differs from one call's by at most {largest:.1e}");
    }
    Ok(())
}

/// The output, and the gradients of q, k and v.
fn in_one_call(inputs: [Tensor<4>; 3], incoming: Tensor<4>) -> [Tensor<4>; 4] {
    let leaves = inputs.map(|input| input.autodiff().require_grad());
    let [q, k, v] = leaves.clone();
    let out = Attention::new().mask(Mask::causal()).forward(q, k, v);
    let gradients = (out.clone() * incoming.autodiff()).backward();
    let [dq, dk, dv] = leaves.map(|leaf| leaf.grad(&gradients).expect("every input has a gradient"));
    [out.inner(), dq, dk, dv]
}
