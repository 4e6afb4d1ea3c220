//! Short benchmarks that show whether a change made the op faster or slower. `BURN_DEVICE` chooses the
//! device. The scoreboard is the one that compares with other libraries.

#[path = "../examples/common/device.rs"]
mod device;

use burn::tensor::{DType, Device, Distribution, Tensor};
use burn_flash_attention::{Attention, Mask, Score, param};
use criterion::{Criterion, SamplingMode};
use std::{
    process::ExitCode,
    sync::Once,
    time::{Duration, Instant},
};

/// `[B, H, S, D]` and the element type.
const GPU_INPUTS: ([usize; 4], DType) = ([4, 16, 4096, 128], DType::BF16);
const CPU_INPUTS: ([usize; 4], DType) = ([1, 2, 256, 64], DType::F32);

/// Enough to hide the cost of waiting, and few enough that their results fit in memory.
const CALLS_PER_WAIT: usize = 8;

type Pass = fn(&Attention, &[Tensor<4>; 3]) -> Vec<Tensor<4>>;

fn variants(length: usize) -> [(&'static str, Attention); 4] {
    let chunk = length / 4;
    let same_chunk = Mask::keep(|at| (at.q / param(chunk)).eq(at.kv / param(chunk)));
    let recency = Score::from_fn(|score, at| score - at.distance.abs().float() * param(0.01));
    [
        ("dense", Attention::new()),
        ("causal", Attention::new().mask(Mask::causal())),
        ("closure_mask", Attention::new().mask(same_chunk)),
        ("score_rule", Attention::new().score(recency)),
    ]
}

fn forward(attention: &Attention, inputs: &[Tensor<4>; 3]) -> Vec<Tensor<4>> {
    let [q, k, v] = inputs.clone();
    vec![attention.forward(q, k, v)]
}

fn forward_backward(attention: &Attention, inputs: &[Tensor<4>; 3]) -> Vec<Tensor<4>> {
    let leaves = inputs.clone().map(|input| input.autodiff().require_grad());
    let [q, k, v] = leaves.clone();
    let gradients = attention.forward(q, k, v).sum().backward();
    leaves.iter().map(|leaf| leaf.grad(&gradients).expect("every input has a gradient")).collect()
}

/// The time of `calls` calls.
fn time(calls: u64, device: &Device, call: impl Fn() -> Vec<Tensor<4>>) -> Duration {
    let start = Instant::now();
    for done in (0..calls).step_by(CALLS_PER_WAIT) {
        // Fusion skips work whose results are dropped, so they are held until the device is done.
        let _results: Vec<_> = (done..calls).take(CALLS_PER_WAIT).map(|_| call()).collect();
        device.sync().expect("the device has not faulted");
    }
    start.elapsed()
}

fn main() -> ExitCode {
    let device = match device::choose() {
        Ok(device) => device,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    let (shape, dtype) = if device::is_gpu(&device) { GPU_INPUTS } else { CPU_INPUTS };
    eprintln!("{shape:?} in {} on {}", dtype.name(), device::name(&device));
    let inputs = std::array::from_fn(|_| Tensor::random(shape, Distribution::Normal(0.0, 1.0), (&device, dtype)));

    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for (pass_name, pass) in [("forward", forward as Pass), ("forward_backward", forward_backward)] {
        let mut group = criterion.benchmark_group(pass_name);
        group.sampling_mode(SamplingMode::Flat);
        for (name, attention) in variants(shape[2]) {
            let call = || pass(&attention, &inputs);
            // The first call compiles, which would fill the warm-up and skew Criterion's choice of counts.
            // A failed launch shows only when its result is read.
            let first_call = Once::new();
            group.bench_function(name, |bencher| {
                first_call.call_once(|| call().into_iter().for_each(|result| drop(result.into_data())));
                bencher.iter_custom(|calls| time(calls, &device, call));
            });
        }
    }
    criterion.final_summary();
    ExitCode::SUCCESS
}
