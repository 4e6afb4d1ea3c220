//! Attention with no rule but a causal mask: known answers, and the oracle over shapes and types.

use crate::harness::{Array, Case, Meaning, Pack, Results, Target, assert_equal, assert_rounds_to, vector};
use burn::tensor::{
    DType::{self, BF16, F16},
    Distribution, Int, Tensor,
};
use burn_flash_attention::{Attention, Mask};
use std::iter::repeat_n;

tests! {
    All: ragged_tile, row_with_no_key, f16_overflow_before_scaling, padding_is_not_counted_as_keys,
        causal_alignment, one_key_past_a_tile_edge, every_head_is_computed, grouped_heads_backward,
        gradient_of_the_lse, every_dtype, lengths_around_tile_edges, grouped_and_multi_query_heads,
        zero_and_negative_scales, huge_scores, empty_tensors, nan_in_a_query_shows_in_its_row_only,
        key_with_a_score_of_minus_infinity;
    Engines: grid_limit, only_key_has_no_gradient;
    Gpu: more_tiles_than_multiprocessors, a_million_keys_or_queries, offsets_past_32_bits;
    Portable: double_precision, gradient_of_the_lse_keeps_its_digits;
    Host: planted_faults_break_the_bound;
}

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

/// Each of `rows`, once for every channel.
pub fn spread(rows: impl IntoIterator<Item = f64>, channels: usize) -> impl Iterator<Item = f64> {
    rows.into_iter().flat_map(move |row| repeat_n(row, channels))
}

/// The key is alone in a batch, under `key_lengths`, and in a pack. Rounding would add up over the many queries.
fn only_key_has_no_gradient(target: &Target) {
    let (queries, device) = (target.size(70, 2300), target.plain_device());
    let (sizes, dtype) = (target.size(&[24][..], &[128, 320]), target.dtype());
    let is_zero = |values: &[f64]| values.iter().all(|&value| value == 0.0);
    for &size in sizes {
        let case = Case::cross([1, 2, queries, size], [2, 1, size], dtype);
        let results = case.run(target, &Attention::new());
        case.assert_meets(&results, &Meaning::full());
        assert!(is_zero(&results.k.values));

        // A sink, or a gradient of the log-sum-exp, does give it one.
        let with_sinks = case.clone().learning_random(&[2]);
        with_sinks.verify_learned(
            target,
            |learned| Attention::new().sinks(learned.get(0)),
            &Meaning::full().with_sinks(0),
        );
        case.with_lse_gradient().verify(target, &Attention::new(), &Meaning::full());

        let case = Case::cross([2, 1, queries, size], [1, 150, size], dtype);
        let results = case.run(target, &Attention::new().mask(Mask::key_lengths(vector([1, 2], DType::I32, &device))));
        case.assert_meets(&results, &Meaning::keeping(|at| at.kv <= at.batch));
        assert!(is_zero(results.k.part(&[0])));

        let pack = Pack::cross(&[queries, 30], &[1, 2]);
        let case = pack.case([1, 1], size, dtype);
        let results = case.run_packed(target, &pack.packing(&device), |_| Attention::new());
        case.assert_meets(&results, &Meaning::full().within(&pack));
        assert!(is_zero(results.k.part(&[0, 0, 0])));
    }
}

fn ragged_tile(target: &Target) {
    let case = Case::new([1, 1, 129, 8], BF16);
    case.verify(target, &Attention::new(), &Meaning::full());
    case.verify(target, &causal(), &Meaning::causal());
}

fn row_with_no_key(target: &Target) {
    let attention = causal().mask(Mask::keep(|at| at.kv.ge(2)));
    let results = Case::new([1, 1, 4, 64], F16).ramp().run(target, &attention);
    assert_rounds_to(&results.out.values, spread([0.0, 0.0, 3.0, 3.5], 64), F16);
    assert_eq!(results.lse.values[..2], [f64::NEG_INFINITY; 2]);
    for gradient in [&results.q, &results.k, &results.v] {
        assert_eq!(gradient.values[..128], [0.0; 128]);
        assert!(gradient.values.iter().all(|value| value.is_finite()));
    }
}

fn f16_overflow_before_scaling(target: &Target) {
    let case = Case::new([1, 1, 4, 64], F16).ramp();
    let case = Case { q: case.q.map(|_| 40.0), k: case.k.map(|_| 40.0), ..case };
    let results = case.run(target, &Attention::new());
    assert_rounds_to(&results.out.values, [2.5; 256], F16);
    assert!(results.named().all(|(_, array)| array.values.iter().all(|value| value.is_finite())));

    let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| array.tensor(&target.device, F16));
    assert_rounds_to(&Array::of(Attention::new().reference(q, k, v)).values, [2.5; 256], F16);
}

fn padding_is_not_counted_as_keys(target: &Target) {
    let results = Case::cross([1, 1, 1, 64], [1, 129, 64], F16).ramp().run(target, &Attention::new());
    assert_rounds_to(&results.out.values, [65.0; 64], F16);
    assert_rounds_to(&results.lse.values, [129f64.ln()], DType::F32);
}

fn causal_alignment(target: &Target) {
    let cases: [(Mask, usize, &[f64]); 4] = [
        (Mask::causal(), 5, &[2.5, 3.0]),
        (Mask::causal(), 2, &[0.0, 0.0, 0.0, 1.0, 1.5]),
        (Mask::causal_top_left(), 5, &[1.0, 1.5]),
        (Mask::causal_top_left(), 2, &[1.0, 1.5, 1.5, 1.5, 1.5]),
    ];
    for (mask, keys, rows) in cases {
        let case = Case::cross([1, 1, rows.len(), 64], [1, keys, 64], F16).ramp();
        assert_rounds_to(&case.run(target, &Attention::new().mask(mask)).out.values, spread(rows.to_vec(), 64), F16);
    }
}

/// The last of 64 queries sees up to the edge of a tile of keys, or one key more. Hopper leaves out that step if it can.
fn one_key_past_a_tile_edge(target: &Target) {
    let queries = target.size(64, 192);
    for (size, edge) in target.size([(8, 0), (8, 16)], [(64, 0), (256, 16)]) {
        for earlier_keys in [edge, edge + 1] {
            let case = Case::cross([1, 1, queries, size], [1, earlier_keys + queries, size], F16).ramp();
            let lse = case.run(target, &causal()).lse;
            let counted: Vec<_> = lse.values.iter().map(|lse| lse.exp().round() as usize).collect();
            assert_eq!(counted, (earlier_keys + 1..=earlier_keys + queries).collect::<Vec<_>>());
        }
    }
}

fn every_head_is_computed(target: &Target) {
    let results = Case::new([2, 4, 16, 32], F16).ramp().run(target, &causal());
    assert_rounds_to(&results.out.values, spread((0..128).map(|row| f64::from(row % 16 + 2) / 2.0), 32), F16);
}

fn grouped_heads_backward(target: &Target) {
    let out_gradient = Array::from_fn([1, 6, 32, 64], |[_, head, ..]| head as f64 + 1.0);
    let case = Case { out_gradient, ..Case::cross([1, 6, 32, 64], [2, 32, 64], F16).ramp() };
    assert_rounds_to(&case.run(target, &Attention::new()).v.values, spread([6.0, 15.0], 32 * 64), F16);
}

fn gradient_of_the_lse(target: &Target) {
    let ramp = Case::cross([1, 1, 1, 16], [1, 4, 16], F16).ramp();
    let [q, k, v] = [&ramp.q, &ramp.v, &ramp.k].map(|array| array.tensor::<4>(&target.device, F16).require_grad());
    let (_, lse) = target.forced(Attention::new()).forward_with_lse(q.clone(), k.clone(), v.clone());
    let gradients = lse.clone().backward();
    assert_rounds_to(&Array::of(lse).values, [4f64.ln()], DType::F32);
    assert_rounds_to(&Array::of(q.grad(&gradients).unwrap()).values, [0.625; 16], F16);
    assert_rounds_to(&Array::of(k.grad(&gradients).unwrap()).values, [0.0; 64], F16);
    // Plain ops never reach v from the log-sum-exp.
    if target.engine.is_some() {
        assert_rounds_to(&Array::of(v.grad(&gradients).unwrap()).values, [0.0; 64], F16);
    }

    let with_empty_rows = Case::cross([2, 2, 150, 64], [1, 131, 64], target.dtype()).with_lse_gradient();
    with_empty_rows.verify(target, &causal(), &Meaning::causal());
}

/// With one key, all that reaches q and k comes from the log-sum-exp, however large the values are.
fn gradient_of_the_lse_keeps_its_digits(target: &Target) {
    let case = Case::cross([1, 1, 90, 24], [1, 1, 24], DType::F32).with_lse_gradient();
    Case { v: case.v.map(|value| value * 1024.0), ..case }.verify(target, &Attention::new(), &Meaning::full());
}

fn every_dtype(target: &Target) {
    for &dtype in target.dtypes() {
        for size in [64, 128, 256] {
            let case = Case::new([1, 2, target.size(70, 333), size], dtype);
            case.verify(target, &Attention::new(), &Meaning::full());
            case.verify(target, &causal(), &Meaning::causal());
        }
    }
}

fn lengths_around_tile_edges(target: &Target) {
    let small = [(1, 1), (63, 65), (64, 64), (65, 3), (129, 127), (2, 200)];
    let large = [(128, 128), (192, 81), (193, 160), (191, 257), (385, 79), (256, 513), (577, 577)];
    for &size in target.size(&[16][..], &[64, 128, 256]) {
        for &(queries, keys) in small.iter().chain(target.size(&[][..], &large)) {
            // The accuracy rule compares largest errors, and the largest of one or two is a matter of luck.
            let heads = 32usize.div_ceil(queries);
            let case = Case::cross([1, heads, queries, size], [heads, keys, size], target.dtype());
            case.verify(target, &Attention::new(), &Meaning::full());
            case.verify(target, &causal(), &Meaning::causal());
            case.verify(target, &Attention::new().mask(Mask::causal_top_left()), &Meaning::keeping(|at| at.kv <= at.q));
        }
    }
}

fn grouped_and_multi_query_heads(target: &Target) {
    for (size, key_heads) in [(64, 1), (128, 2), (256, 3)] {
        let [queries, keys] = target.size([20, 70], [140, 270]);
        Case::cross([2, 6, queries, size], [key_heads, keys, size], F16).verify(target, &causal(), &Meaning::causal());
    }
}

fn zero_and_negative_scales(target: &Target) {
    for scale in [0.0, -0.0, -0.3, 1.0] {
        let case = Case::cross([1, 1, 140, 32], [1, 300, 32], target.dtype()).scale(scale);
        case.verify(target, &Attention::new(), &Meaning::full());
        case.verify(target, &causal(), &Meaning::causal());
    }
}

/// Each query is a key of its own, and its score for that key is so large that no other counts.
fn huge_scores(target: &Target) {
    let case = Case::new([1, 1, 200, 64], BF16);
    let signs = case.k.map(|value| 1024.0f64.copysign(value));
    let case = Case { q: signs.clone(), k: signs, ..case }.scale(1.7);
    let results = case.run(target, &Attention::new());
    assert_equal(&results.out, &case.v);
    assert_equal(&results.v, &case.out_gradient);
}

fn empty_tensors(target: &Target) {
    for (q, keys) in
        [([0, 2, 5, 16], 5), ([2, 2, 0, 16], 5), ([2, 2, 5, 16], 0), ([2, 0, 5, 16], 5), ([1, 2, 0, 16], 0)]
    {
        let case = Case::cross(q, [2, keys, 16], target.dtype());
        case.verify(target, &Attention::new(), &Meaning::full());
        case.verify(target, &causal().mask(Mask::keep(|at| at.kv.ge(2))), &Meaning::full());
    }
}

fn nan_in_a_query_shows_in_its_row_only(target: &Target) {
    let mut case = Case::new([1, 1, 70, 64], target.dtype());
    case.q.part_mut(&[0, 0, 33])[5] = f64::NAN;
    let out = case.run(target, &causal()).out;
    for row in 0..70 {
        assert!(out.part(&[0, 0, row]).iter().all(|value| value.is_nan() == (row == 33)), "row {row}");
    }
}

fn key_with_a_score_of_minus_infinity(target: &Target) {
    let case = Case::cross([1, 1, 2, 64], [1, 4, 64], target.dtype()).ramp();
    let mut case = Case { q: case.q.map(|_| 1.0), k: case.k.map(|_| 1.0), ..case };
    case.k.part_mut(&[0, 0, 3])[5] = f64::NEG_INFINITY;
    assert_rounds_to(&case.run(target, &Attention::new()).out.values, [2.0; 128], case.dtype);
}

fn grid_limit(target: &Target) {
    for [batch, heads] in [[65_537, 1], [1, 65_537]] {
        let case = Case::new([batch, heads, 2, 16], F16).ramp();
        let case = Case { out_gradient: case.out_gradient.map(|_| 1.0), ..case };
        let results = case.run(target, &Attention::new());
        assert!(results.out.values.iter().all(|&value| value == 1.5));
        assert!(results.v.values.iter().all(|&value| value == 1.0));
        assert!(results.k.values.iter().all(|&value| value == 0.0));
        assert!(results.q.values.iter().all(|value| value.is_finite()));
    }
}

/// A cube that stays on its multiprocessor goes through tiles of every length, none included.
fn more_tiles_than_multiprocessors(target: &Target) {
    for size in [64, 128, 256] {
        let case = Case::cross([5, 28, 400, size], [14, 130, size], BF16);
        let attention = Attention::new().mask(Mask::last_keys(20));
        case.verify(target, &attention, &Meaning::keeping(|at| (0..20).contains(&at.distance)));
    }
}

/// Sums of a million terms: the output and the gradient of q, and then the gradients of k and v.
fn a_million_keys_or_queries(target: &Target) {
    for (queries, keys) in [(8, 1 << 20), (1 << 20, 8)] {
        Case::cross([1, 1, queries, 8], [1, keys, 8], BF16).verify(target, &Attention::new(), &Meaning::full());
    }
}

/// k and v are stored with the batch innermost, so that one sequence spans the whole allocation.
fn offsets_past_32_bits(target: &Target) {
    const BATCH: usize = 8192;
    let device = target.plain_device();
    for keys in [2100, 4200] {
        let random = |shape: [usize; 4]| Tensor::<4>::random(shape, Distribution::Normal(0.0, 1.0), (&device, BF16));
        // Burn's generator indexes in 32 bits.
        let stored = || (random([keys, 1, 1, 128]) * random([1, BATCH, 1, 128]).sign()).permute([1, 2, 0, 3]);
        let leaves = [random([BATCH, 1, 1, 128]), stored(), stored()].map(|tensor| tensor.autodiff().require_grad());
        let incoming = random([BATCH, 1, 1, 128]);
        let [q, k, v] = leaves.clone();
        let (out, lse) = target.forced(Attention::new()).forward_with_lse(q, k, v);
        let gradients = crate::backward_from::seeded(out.clone(), incoming.clone()).backward();

        let ends = Tensor::<1, Int>::from_data([0, BATCH as i32 - 1], &device);
        let sample = |tensor: Tensor<4>| Array::of(tensor.without_autodiff().select(0, ends.clone()));
        let [q, k, v] = leaves.clone().map(sample);
        let case = Case { q, k, v, out_gradient: sample(incoming), ..Case::new([0; 4], BF16) };
        let sampled = leaves.map(|leaf| sample(leaf.grad(&gradients).unwrap()));
        let lse = Array::of(lse.without_autodiff().select(0, ends.clone()));
        case.assert_meets(&Results::new(sample(out), lse, sampled), &Meaning::full());
        drop(gradients);
        device.memory_cleanup();
    }
}

fn double_precision(target: &Target) {
    Case::new([1, 2, 70, 24], DType::F64).verify(target, &causal(), &Meaning::causal());
}

fn planted_faults_break_the_bound(target: &Target) {
    for dtype in [BF16, F16, DType::F32] {
        let case = Case::new([1, 1, 129, 64], dtype);
        let is_caught =
            |attention: Attention| !case.faults(&case.run(target, &attention), &Meaning::causal()).is_empty();
        assert!(!is_caught(causal()));
        assert!(is_caught(causal().scale(0.125 * 1.05)), "a scale that is 5% off");
        assert!(is_caught(causal().mask(Mask::keep(|at| at.kv.ne(64)))), "a key is lost");

        let mut results = case.run(target, &causal());
        results.k.values[777] = f64::NAN;
        assert_eq!(case.faults(&results, &Meaning::causal()).len(), 1);
    }
}
