//! The distribution of the `random` suite. A value that stands twice in a list is twice as likely.

use super::shape::{Float, Kind, Rule, Shape};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

const LONGEST: usize = 32_768;
/// A case is drawn anew if one batch entry exceeds these, and its batch keeps within them.
const MOST_FLOPS: usize = 500_000_000_000;
const MOST_ELEMENTS: usize = 1 << 27;
const MOST_BIAS_ELEMENTS: usize = 1 << 26;
const LARGEST_BATCH: usize = 2048;

const KINDS: [Kind; 8] =
    [Kind::Train, Kind::Train, Kind::Train, Kind::Pack, Kind::Infer, Kind::Infer, Kind::Cache, Kind::Cache];
const KEY_HEADS: [usize; 9] = [1, 2, 4, 8, 8, 12, 16, 20, 32];
const GROUPS: [usize; 10] = [1, 1, 1, 1, 2, 4, 4, 7, 8, 16];
const MOST_HEADS: usize = 64;
const SIZES: [usize; 14] = [32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 128, 192, 256];
const FLOATS: [Float; 7] = [Float::Bf16, Float::Bf16, Float::Bf16, Float::Bf16, Float::F16, Float::F16, Float::F32];
const BATCH_RULES: [Rule; 9] = [
    Rule::None,
    Rule::None,
    Rule::None,
    Rule::Causal,
    Rule::Causal,
    Rule::Causal,
    Rule::Window,
    Rule::Padding,
    Rule::Bias,
];

/// Each doubling is equally likely.
fn up_to(most: usize, rng: &mut StdRng) -> usize {
    ((most as f64 + 1.0).powf(rng.random()) as usize).clamp(1, most)
}

fn pick<T: Copy>(list: &[T], rng: &mut StdRng) -> T {
    *list.choose(rng).expect("no list is empty")
}

fn attempt(name: String, kind: Kind, rng: &mut StdRng) -> Option<Shape> {
    let (key_heads, group, size) = (pick(&KEY_HEADS, rng), pick(&GROUPS, rng), pick(&SIZES, rng));
    // The longer of two draws, since few calls have only a few keys.
    let keys = up_to(LONGEST, rng).max(up_to(LONGEST, rng));
    let queries = match (kind, rng.random_range(0..10)) {
        (Kind::Pack, _) | (Kind::Train, ..7) | (Kind::Infer, ..4) => keys,
        (Kind::Cache, ..5) | (Kind::Infer, ..7) => 1,
        (Kind::Cache, _) => up_to(keys, rng),
        _ => up_to(LONGEST, rng),
    };
    let rule = match kind {
        Kind::Cache => pick(&[Rule::Causal, Rule::Causal, Rule::Causal, Rule::Window], rng),
        Kind::Pack => pick(&[Rule::None, Rule::Causal, Rule::Causal], rng),
        _ => pick(&BATCH_RULES, rng),
    };
    let (heads, float) = (key_heads * group, pick(&FLOATS, rng));
    let by_flops = MOST_FLOPS / (4 * heads * queries * keys * size);
    let by_memory = MOST_ELEMENTS / ((heads * queries + 2 * key_heads * keys) * size);
    let largest = by_flops.min(by_memory).min(LARGEST_BATCH);
    let is_sound = match rule {
        Rule::Causal | Rule::Window => queries <= keys,
        Rule::Bias => heads * queries * keys <= MOST_BIAS_ELEMENTS,
        _ => true,
    };
    // PyTorch has no packs in f32.
    (largest > 0 && heads <= MOST_HEADS && is_sound && (kind, float) != (Kind::Pack, Float::F32)).then(|| Shape {
        name,
        kind,
        batch: up_to(largest, rng),
        heads: [heads, key_heads],
        lengths: [queries, keys],
        sizes: [size, if size == 192 { 128 } else { size }],
        float,
        rule,
    })
}

pub fn draw(seed: u64, count: usize) -> Vec<Shape> {
    let rng = &mut StdRng::seed_from_u64(seed);
    let one = |number: usize| {
        let kind = pick(&KINDS, rng);
        std::iter::repeat_with(|| attempt(format!("s{seed}-{number:03}"), kind, rng))
            .flatten()
            .next()
            .expect("it is endless")
    };
    (0..count).map(one).collect()
}
