//! Figures that have no peer: what rules, tables, long sequences, head sizes and determinism cost.

use crate::{
    cases::{FLEX_SHAPE, dense_shape, document_ids},
    timing::{Tensors, median_ms, sync},
};
use burn::tensor::{DType, Device, Tensor};
use burn_flash_attention::{Attention, Engine, Mask, Score, lookup};

const MIB: f64 = (1 << 20) as f64;

type Measure = fn(&Device);

pub const ALL: [(&str, Measure); 4] =
    [("memory", long_sequence_memory), ("host", host_time), ("rules", rules), ("sizes", head_sizes_and_determinism)];

/// Must run first: the pool's high-water mark stands in for a peak, which Burn does not record.
fn long_sequence_memory(device: &Device) {
    let usage = || {
        sync(device);
        device.memory_pool_usage().expect("CUDA has a memory pool")
    };
    let shape = [1, 16, 131_072, 128];
    let tensors = Tensors::random(shape, DType::BF16, device);
    let attention = Attention::new().mask(Mask::causal());
    let results = tensors.results(|q, k, v| attention.forward(q, k, v));
    let usage = usage();
    assert!(results.iter().all(|result| result.clone().cast(DType::F32).sum().into_scalar::<f32>().is_finite()));
    let tensor = (shape.iter().product::<usize>() * 2) as f64;
    // q, k, v, the output, and a gradient for each.
    let beyond = usage.bytes_reserved as f64 - 8.0 * tensor;
    println!(
        "memory at {shape:?}, causal: {:.0} MiB reserved beyond inputs, output and gradients, {:.2}x q, k and v",
        beyond / MIB,
        beyond / (3.0 * tensor)
    );
}

/// A typical small rule: a mask as a closure, and a learned table by distance.
pub fn learned_table(heads: usize, device: &Device) -> Attention {
    let table = lookup(Tensor::<2>::zeros([heads, 257], &device.clone().autodiff()).require_grad());
    Attention::new()
        .mask(Mask::keep(|at| at.distance.ge(0) | at.kv.eq(1_000_000)))
        .score(Score::from_fn(|score, at| score + table.at((at.head, at.distance.clamp(-128, 128) + 128))))
}

fn rules(device: &Device) {
    let tensors = Tensors::random(FLEX_SHAPE, DType::BF16, device);
    let both_passes = |mask: Mask| {
        let attention = Attention::new().mask(mask);
        (tensors.forward_ms(|| attention.clone()), tensors.backward_ms(&attention))
    };
    let (band, closure) = (both_passes(Mask::causal()), both_passes(Mask::keep(|at| at.distance.ge(0))));
    println!(
        "causal as a closure: {:.3}x the time of Mask::causal() forward, {:.3}x backward",
        closure.0 / band.0,
        closure.1 / band.1
    );

    let ids = document_ids(FLEX_SHAPE[0], device);
    let documents = || Attention::new().mask(Mask::causal() & Mask::documents(ids.clone()));
    let shared = documents();
    let (kept, rebuilt) = (tensors.forward_ms(|| shared.clone()), tensors.forward_ms(documents));
    println!(
        "tables for documents: {:.3} ms, {:.1}% of a forward call of {kept:.3} ms",
        rebuilt - kept,
        (rebuilt / kept - 1.0) * 100.0
    );

    let learned = learned_table(FLEX_SHAPE[1], device);
    let (forward, backward) = (tensors.forward_ms(|| learned.clone()), tensors.backward_ms(&learned));
    println!(
        "a causal closure with a learned table by distance: {:.2}x the time of Mask::causal() forward, {:.2}x backward",
        forward / band.0,
        backward / band.1
    );
}

/// Relative to d128-s4096-causal, on each tensor-core engine that the card has.
fn head_sizes_and_determinism(device: &Device) {
    let tensors = |size| {
        let [batch, heads, length, _] = dense_shape(128, 4096);
        Tensors::random([batch, heads, length, size], DType::BF16, device)
    };
    let whole = tensors(128);
    for engine in [Engine::Hopper, Engine::Ampere] {
        let attention = Attention::new().mask(Mask::causal()).engine(engine);
        if attention.plan(&whole.0[0], &whole.0[1], &whole.0[2]).is_err() {
            continue;
        }
        let both_passes =
            |tensors: &Tensors| (tensors.forward_ms(|| attention.clone()), tensors.backward_ms(&attention));
        let (forward, backward) = both_passes(&whole);
        let deterministic = whole.backward_ms(&attention.clone().deterministic(true));
        println!("{engine}, deterministic backward: {:.2}x the time of the default", deterministic / backward);
        for size in [80, 96] {
            let narrow = both_passes(&tensors(size));
            let (forward, backward) = (narrow.0 / forward, narrow.1 / backward);
            println!("{engine}, head size {size}: {forward:.2}x the time of 128 forward, {backward:.2}x backward");
        }
    }
}

/// On tensors so small that the device keeps up with the host.
fn host_time(device: &Device) {
    let tensors = Tensors::random([1, 1, 64, 64], DType::BF16, device);
    let attention = Attention::new().mask(Mask::causal());
    let ours = median_ms(device, 1000, || (), |()| tensors.forward(&attention)) * 1e3;
    // Fusion would join a run of elementwise ops into one launch.
    let plain = median_ms(device, 1000, || (), |()| tensors.0[0].clone().flip([3])) * 1e3;
    println!("a small call takes {ours:.1} microseconds, and Burn's `flip` {plain:.1}");
}
