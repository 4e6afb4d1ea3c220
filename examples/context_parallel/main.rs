//! Context parallelism: splits the keys of one sequence over devices, and joins the results with `merge`.

#[path = "../common/device.rs"]
mod device;
#[path = "../common/exit.rs"]
mod exit;
mod split;

use burn::tensor::{Device, Distribution, Tensor};
use burn_flash_attention::{Attention, Mask};
use clap::Parser;
use std::{error::Error, num::NonZeroUsize, process::ExitCode};

/// Splits a causal attention over every GPU, or over two parts of the only device, and compares the
/// output and the gradients with those of one call.
#[derive(Parser)]
struct Arguments {
    /// The tokens of the sequence
    #[arg(long, value_name = "N", default_value = "256")]
    length: NonZeroUsize,
}

fn main() -> ExitCode {
    exit::report(run(Arguments::parse()))
}

fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let home = device::choose()?;
    let all = device::all_like(&home);
    let devices: Vec<Device> =
        all.iter().cycle().take(all.len().max(2)).map(|device| device.clone().autodiff()).collect();
    println!("{} parts, on {}", devices.len(), device::name(&home));

    let random =
        || Tensor::<4>::random([1, 4, arguments.length.get(), 64], Distribution::Normal(0.0, 1.0), &devices[0]);
    let (inputs, incoming) = ([(); 3].map(|()| random().require_grad()), random());
    let results = |out: Tensor<4>| {
        let gradients = (out.clone() * incoming.clone()).backward();
        let [q, k, v] = inputs.each_ref().map(|input| input.grad(&gradients).expect("every input has a gradient"));
        [out.inner(), q, k, v]
    };
    let parts = results(split::causal_over(&devices, &Attention::new(), inputs.clone()).0);
    let [q, k, v] = inputs.clone();
    let whole = results(Attention::new().mask(Mask::causal()).forward(q, k, v));

    for (name, (parts, whole)) in
        ["output", "gradient of q", "gradient of k", "gradient of v"].into_iter().zip(parts.into_iter().zip(whole))
    {
        let differences: Vec<f32> = (parts - whole).abs().try_into_vec_as()?;
        println!(
            "{name:<14} differs from one call's by at most {:.1e}",
            differences.into_iter().max_by(f32::total_cmp).unwrap_or(0.0)
        );
    }
    Ok(())
}
