//! How long a new rule takes to be ready.

use crate::{
    costs::learned_table,
    large_rule::LargeRule,
    timing::{Tensors, sync},
};
use burn::tensor::{DType, Device, Tensor};
use std::{env, process::Command, time::Instant};

const SHAPE: [usize; 4] = [1, 8, 1024, 128];
const SMALL: &str = "small";

/// Prints the seconds from the first call of the rule `name` until its forward and backward passes have run. Nothing
/// of this crate has run before, so they include finding and loading the compiler.
pub fn measure(name: &str, device: &Device) -> Result<(), String> {
    let [_, heads, length, _] = SHAPE;
    let attention = match LargeRule::ALL.into_iter().find(|rule| rule.name() == name) {
        Some(rule) => {
            let learned = |shape| Tensor::zeros(shape, &device.clone().autodiff()).require_grad();
            rule.attention(rule.learned_shapes(heads, length).into_iter().map(learned).collect(), length)
        }
        None => learned_table(heads, device),
    };
    let tensors = Tensors::random(SHAPE, DType::BF16, device);
    // This compiles the kernels of Burn's own that the measurement needs.
    let _results = tensors.results(|q, k, v| q + k + v);
    sync(device);
    let start = Instant::now();
    let results = tensors.results(|q, k, v| attention.forward(q, k, v));
    sync(device);
    let seconds = start.elapsed().as_secs_f64();
    results.into_iter().try_for_each(|result| result.try_into_data().map(drop)).map_err(|error| error.to_string())?;
    println!("{seconds:.2}");
    Ok(())
}

/// Each rule gets two processes in turn, which share a new disk cache. Tells whether any rule's name holds `filter`.
pub fn print_table(filter: &str) -> Result<bool, String> {
    let mut names: Vec<_> = [SMALL.to_owned()].into_iter().chain(LargeRule::ALL.map(LargeRule::name)).collect();
    names.retain(|name| name.contains(filter));
    if !names.is_empty() {
        println!("\n| rule | first process, s | later process, s |\n| --- | ---: | ---: |");
    }
    for name in &names {
        let cache = tempfile::tempdir().map_err(|error| error.to_string())?;
        let seconds = || {
            let mut command = Command::new(env::current_exe().map_err(|error| error.to_string())?);
            let output =
                command.args(["--compile-case", name]).env("FLASH_ATTENTION_KERNEL_CACHE", cache.path()).output();
            let output = output.map_err(|error| error.to_string())?;
            match output.status.success() {
                true => Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned()),
                false => Err(format!("{name} failed:\n{}", String::from_utf8_lossy(&output.stderr))),
            }
        };
        println!("| {name} | {} | {} |", seconds()?, seconds()?);
    }
    Ok(!names.is_empty())
}
