//! The serving suite: what eight bits, a shared prefix and batch invariance each do to the time of a call.
//!
//! PyTorch has none of them, so each stands beside the same call without it.

use crate::{
    report::Times,
    sequences::{HEADS, KEY_HEADS, PAGE_SIZE, SIZE, random},
    shapes::graph_ms,
    timing::{CALLS, assert_close, assert_within, median_ms},
};
use burn::tensor::{DType, Device, Tensor};
use burn_flash_attention::{Attention, CachedKeys, KvCache, KvCacheConfig, Mask, Precision, SequenceId};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

/// e4m3 rounds by 2.7% in the root mean square, and a result passes through two such roundings.
pub const FP8_ERROR: f32 = 0.05;

/// A cache of one layer, whose pages are handed out in no order.
fn shuffled_cache(config: KvCacheConfig, device: &Device) -> KvCache {
    let mut cache = config.with_dtype(DType::BF16).init(device).expect("the sizes are sound");
    let mut holders: Vec<_> = (0..cache.free_pages()).map(|_| (cache.open(), 1)).collect();
    holders.chunks(64).for_each(|batch| _ = cache.reserve(batch).expect("each takes one page"));
    holders.shuffle(&mut StdRng::seed_from_u64(0));
    holders.into_iter().for_each(|(holder, _)| cache.free(holder).expect("it is open"));
    cache
}

/// Adds as many of the packed keys and values to each of the `sequences`.
fn add(cache: &mut KvCache, sequences: &[SequenceId], [k, v]: [Tensor<3>; 2]) -> CachedKeys {
    let batch: Vec<_> = sequences.iter().map(|&sequence| (sequence, k.dims()[0] / sequences.len())).collect();
    let step = cache.reserve(&batch).expect("there are pages enough");
    step.write(0, k, v).and_then(|()| step.keys(0)).expect("the tokens are the step's")
}

/// The keys and values of a batch in an FP8 cache, for a query of each sequence.
pub fn in_fp8_cache(batch: [Tensor<4>; 2]) -> CachedKeys {
    let [count, heads, length, size] = batch[0].dims();
    let config = KvCacheConfig::new(1, heads, size, count * length / PAGE_SIZE).with_max_length(Some(length));
    let mut cache = shuffled_cache(config.with_fp8(Some(true)), &batch[0].device());
    let sequences: Vec<_> = (0..count).map(|_| cache.open()).collect();
    let tokens = |first, len| batch.clone().map(|all| all.narrow(2, first, len).swap_dims(1, 2).flatten(0, 1));
    _ = add(&mut cache, &sequences, tokens(0, length - 1));
    add(&mut cache, &sequences, tokens(length - 1, 1))
}

/// A step of so many `groups` of `sequences`. Those of a group have the same first keys, and then some of their own.
#[derive(Clone, Copy)]
struct Batch {
    groups: usize,
    sequences: usize,
    prefix: usize,
    own: usize,
    queries: usize,
    /// 16 heads have one latent head of 576 channels.
    is_latent: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Feature {
    Fp8Cache,
    SharedPrefix,
    Invariance,
}

impl Batch {
    fn of(groups: usize, keys: usize, queries: usize) -> Self {
        Self { groups, sequences: 1, prefix: keys - queries - PAGE_SIZE, own: PAGE_SIZE, queries, is_latent: false }
    }

    /// Its queries and keys, with the same values whatever the `feature`.
    fn step(self, feature: Option<Feature>, device: &Device) -> (Tensor<3>, CachedKeys) {
        let Self { groups, sequences, prefix, own, queries, is_latent } = self;
        let (heads, key_heads, size) = if is_latent { (16, 1, 576) } else { (HEADS, KEY_HEADS, SIZE) };
        let (count, length) = (groups * sequences, prefix + own + queries);
        let config = KvCacheConfig::new(1, key_heads, size, count * length.div_ceil(PAGE_SIZE))
            .with_max_length(Some(length))
            .with_values_in_keys(is_latent.then_some(512))
            .with_fp8(Some(feature == Some(Feature::Fp8Cache)));
        let mut cache = shuffled_cache(config, device);
        device.seed(0);
        let tokens = |count: usize| {
            let k = random([count, key_heads, size], device);
            [k.clone(), if is_latent { k.narrow(2, 0, 512) } else { random([count, key_heads, size], device) }]
        };
        let mut all = Vec::new();
        for _ in 0..groups {
            let (shared, first) = (tokens(prefix), all.len());
            for member in 0..sequences {
                if member > 0 && feature == Some(Feature::SharedPrefix) {
                    all.push(cache.fork(all[first], prefix).expect("there are pages enough"));
                } else {
                    all.push(cache.open());
                    _ = add(&mut cache, &all[first + member..], shared.clone());
                }
            }
        }
        _ = add(&mut cache, &all, tokens(count * own));
        let keys = add(&mut cache, &all, tokens(count * queries));
        (random([count * queries, heads, size], device), keys)
    }
}

fn steps() -> Vec<(&'static str, Feature, Batch)> {
    let shared = |groups, sequences, prefix, own| Batch { sequences, prefix, own, ..Batch::of(groups, 64, 1) };
    vec![
        ("fp8-cache-b1-kv131072", Feature::Fp8Cache, Batch::of(1, 131_072, 1)),
        ("fp8-cache-b16-kv8192", Feature::Fp8Cache, Batch::of(16, 8192, 1)),
        ("fp8-cache-b64-kv2048", Feature::Fp8Cache, Batch::of(64, 2048, 1)),
        ("fp8-cache-chunk-2048", Feature::Fp8Cache, Batch::of(1, 16_384, 2048)),
        ("fp8-cache-latent", Feature::Fp8Cache, Batch { is_latent: true, ..Batch::of(32, 4096, 1) }),
        ("shared-1x64-kv16384", Feature::SharedPrefix, shared(1, 64, 16_384, 63)),
        ("shared-16x8-kv2048", Feature::SharedPrefix, shared(16, 8, 2048, 255)),
        ("invariant-b1-kv131072", Feature::Invariance, Batch::of(1, 131_072, 1)),
        ("invariant-b16-kv8192", Feature::Invariance, Batch::of(16, 8192, 1)),
        ("invariant-b64-kv2048", Feature::Invariance, Batch::of(64, 2048, 1)),
        ("invariant-chunk-2048", Feature::Invariance, Batch::of(1, 16_384, 2048)),
    ]
}

/// A line of the table.
fn line(times: &Times, name: &str, flops: Option<f64>) -> String {
    let [plain, own] = ["without", "with"].map(|who| times.get(name, "fwd", who).expect("both were timed") * 1e3);
    let rate = flops.map(|flops| format!("{:.0}", flops / own / 1e6)).unwrap_or_default();
    let eager = times.get(name, "fwd-eager", "with").map(|ms| format!("{:.1}", ms * 1e3)).unwrap_or_default();
    format!("| {name} | {plain:.1} | {own:.1} | {:.2}x | {eager} | {rate} |", plain / own)
}

fn time_step(name: &str, feature: Feature, batch: Batch, device: &Device, times: &mut Times) {
    let [expected, got] = [("without", None), ("with", Some(feature))].map(|(who, feature)| {
        let (q, keys) = batch.step(feature, device);
        let attention = Attention::new().mask(Mask::causal()).batch_invariant(feature == Some(Feature::Invariance));
        let call = || attention.forward_cached(q.clone(), &keys);
        times.record(name, "fwd-eager", who, median_ms(device, 5 * CALLS, || (), |()| call()));
        times.record(name, "fwd", who, graph_ms(device, call));
        call()
    });
    if feature == Feature::Fp8Cache {
        assert_within(name, got, expected, FP8_ERROR)
    } else {
        assert_close(name, got, expected)
    }
}

/// A case of the dense suite. Gives its operations.
fn time_fp8(name: &str, size: usize, length: usize, is_causal: bool, device: &Device, times: &mut Times) -> f64 {
    let [q, k, v] = [(); 3].map(|()| random([16_384 / length, 2048 / size, length, size], device));
    let attention = if is_causal { Attention::new().mask(Mask::causal()) } else { Attention::new() };
    let [expected, got] =
        [("without", attention.clone()), ("with", attention.precision(Precision::Fp8))].map(|(who, own)| {
            let call = || own.forward(q.clone(), k.clone(), v.clone());
            times.record(name, "fwd", who, median_ms(device, CALLS, || (), |()| call()));
            call()
        });
    assert_within(name, got, expected, FP8_ERROR);
    (4 * 16_384 * 2048 * length / if is_causal { 2 } else { 1 }) as f64
}

/// Whether any case contains `filter`. The products of eight bits run where the card has them.
pub fn print_table(filter: &str, device: &Device) -> bool {
    let (mut times, mut lines) = (Times::new("serving"), Vec::new());
    for (name, feature, batch) in steps().into_iter().filter(|(name, ..)| name.contains(filter)) {
        time_step(name, feature, batch, device, &mut times);
        lines.push(line(&times, name, None));
        device.memory_cleanup();
    }
    let probe = random([1; 4], device);
    let has_fp8 = Attention::new().precision(Precision::Fp8).plan(&probe, &probe, &probe);
    for (size, length, is_causal) in [
        (256, 16_384, false),
        (256, 16_384, true),
        (256, 4096, false),
        (128, 16_384, false),
        (128, 16_384, true),
        (128, 4096, false),
        (64, 16_384, false),
    ] {
        let name = format!("fp8-d{size}-s{length}-{}", if is_causal { "causal" } else { "full" });
        match &has_fp8 {
            _ if !name.contains(filter) => (),
            Ok(_) => {
                let flops = time_fp8(&name, size, length, is_causal, device, &mut times);
                lines.push(line(&times, &name, Some(flops)));
            }
            Err(error) => eprintln!("{name} is left out: {error}"),
        }
    }
    if !lines.is_empty() {
        println!("\n| serving | microseconds without | with | ratio | with, outside a graph | TFLOP/s |");
        println!("| --- | ---: | ---: | ---: | ---: | ---: |\n{}\n", lines.join("\n"));
    }
    !lines.is_empty()
}
