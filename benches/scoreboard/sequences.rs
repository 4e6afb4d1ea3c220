//! Our side of the packed and decode suites. `peers.py` builds the same cases from their names.

use crate::{
    backward_from::seeded,
    cases::DOCUMENTS,
    report::{Line, Times},
    serving::{FP8_ERROR, in_fp8_cache},
    timing::{CALLS, Tensors, assert_close, assert_within, median_ms},
};
use burn::tensor::{DType, Device, Distribution, Int, Tensor};
use burn_flash_attention::{Attention, CachedKeys, Mask, Packing};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

pub const HEADS: usize = 32;
pub const KEY_HEADS: usize = 8;
pub const SIZE: usize = 128;
pub const PAGE_SIZE: usize = 16;
const DECODE_CALLS: usize = 50;

/// Sequences of these lengths.
pub struct Case {
    pub line: Line,
    lengths: Vec<usize>,
}

/// Checks our side of a case, and records its times.
pub type Timer = fn(&Case, &Device, &mut Times);

pub fn packed() -> Vec<Case> {
    let case = |name: &str, lengths: Vec<usize>| {
        let pairs: usize = lengths.iter().map(|length| length * length / 2).sum();
        Case { line: Line { name: name.into(), work: (4 * HEADS * SIZE * pairs) as f64 }, lengths }
    };
    vec![case("mixed", DOCUMENTS.repeat(2)), case("long-tail", [vec![12_288], vec![64; 64]].concat())]
}

pub fn decode() -> Vec<Case> {
    let case = |(batch, length): (usize, usize)| Case {
        // The bytes of k and v.
        line: Line { name: format!("b{batch}-kv{length}"), work: (batch * length * KEY_HEADS * SIZE * 4) as f64 },
        lengths: vec![length; batch],
    };
    [(1, 131_072), (16, 8192), (64, 2048)].map(case).into()
}

pub fn random<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::random(shape, Distribution::Normal(0.0, 1.0), (device, DType::BF16))
}

fn ints(values: impl IntoIterator<Item = usize>, device: &Device) -> Tensor<1, Int> {
    Tensor::from_data(values.into_iter().map(|value| value as i32).collect::<Vec<_>>().as_slice(), device)
}

pub fn time_packed(Case { line, lengths }: &Case, device: &Device, times: &mut Times) {
    let offsets: Vec<usize> = (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect();
    let (packing, causal) = (Packing::offsets(ints(offsets.clone(), device)), Attention::new().mask(Mask::causal()));
    let [q, k, v, incoming] =
        [HEADS, KEY_HEADS, KEY_HEADS, HEADS].map(|heads| random([offsets[lengths.len()], heads, SIZE], device));
    let tracked = || {
        let leaves = [&q, &k, &v].map(|input| input.clone().autodiff().require_grad());
        let [q, k, v] = leaves.clone();
        let out = causal.forward_packed(q, k, v, &packing);
        (out.clone().inner(), leaves, seeded(out, incoming.clone()))
    };

    // The second sequence has a neighbour on either side.
    let second = |pack: Tensor<3>| pack.narrow(0, offsets[1], lengths[1]).unsqueeze_dim::<4>(0).swap_dims(1, 2);
    let expected =
        Tensors([&q, &k, &v, &incoming].map(|pack| second(pack.clone()))).results(|q, k, v| causal.reference(q, k, v));
    let (out, leaves, loss) = tracked();
    let gradients = loss.backward();
    let got = [out].into_iter().chain(leaves.map(|leaf| leaf.grad(&gradients).expect("every input has a gradient")));
    got.zip(expected).for_each(|(got, expected)| assert_close(&line.name, second(got), expected));

    let forward = |()| causal.forward_packed(q.clone(), k.clone(), v.clone(), &packing);
    times.record(&line.name, "fwd", "ours", median_ms(device, CALLS, || (), forward));
    times.record(&line.name, "bwd", "ours", median_ms(device, CALLS, || tracked().2, |loss| loss.backward()));
}

pub fn time_decode(Case { line, lengths }: &Case, device: &Device, times: &mut Times) {
    let (batch, length) = (lengths.len(), lengths[0]);
    let (q, [k, v]) =
        (random([batch, HEADS, SIZE], device), [(); 2].map(|()| random([batch, KEY_HEADS, length, SIZE], device)));
    let (causal, lengths) = (Attention::new().mask(Mask::causal()), ints(lengths.clone(), device));
    let expected = causal.reference(q.clone().unsqueeze_dim(2), k.clone(), v.clone()).squeeze_dim::<3>(2);

    // Page `i` of the pools holds run `shuffled[i]` of all sequences' runs of keys.
    let mut shuffled: Vec<usize> = (0..batch * length / PAGE_SIZE).collect();
    shuffled.shuffle(&mut StdRng::seed_from_u64(0));
    let mut table = vec![0; shuffled.len()];
    shuffled.iter().enumerate().for_each(|(page, &run)| table[run] = page);
    let pool = |all: &Tensor<4>| {
        let runs = all
            .clone()
            .reshape([batch, KEY_HEADS, length / PAGE_SIZE, PAGE_SIZE, SIZE])
            .swap_dims(1, 2)
            .flatten::<4>(0, 1);
        runs.select(0, ints(shuffled.clone(), device))
    };
    let paged = CachedKeys::paged(
        pool(&k),
        pool(&v),
        ints(table, device).reshape([batch, length / PAGE_SIZE]),
        lengths.clone(),
    );

    let fp8 = in_fp8_cache([k.clone(), v.clone()]);
    for (who, keys) in [("ours", CachedKeys::contiguous(k, v, lengths)), ("ours-paged", paged), ("ours-fp8", fp8)] {
        match (who, causal.forward_cached(q.clone(), &keys)) {
            ("ours-fp8", got) => assert_within(&line.name, got, expected.clone(), FP8_ERROR),
            (_, got) => assert_close(&line.name, got, expected.clone()),
        }
        times.record(
            &line.name,
            "fwd",
            who,
            median_ms(device, DECODE_CALLS, || (), |()| causal.forward_cached(q.clone(), &keys)),
        );
    }
}
