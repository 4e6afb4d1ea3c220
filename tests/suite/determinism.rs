//! `deterministic(true)`: right gradients, and the same bits every time.

use crate::{
    backward_from::seeded,
    harness::{Array, Case, Learned, Meaning, Target},
    masks::ints,
};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, Mask, Score, lookup};

tests! {
    Engines: gradients_are_right, nan_past_key_lengths, many_runs, captured_gradients, captured_gradient_that_is_not_finite;
    Portable: capture_too_large_to_sum_exactly, small_capture_is_summed_exactly_in_f32;
}

fn causal() -> Attention {
    Attention::new().mask(Mask::causal()).deterministic(true)
}

fn gradients_are_right(target: &Target) {
    for &size in target.size(&[16][..], &[64, 128, 256]) {
        for (queries, keys) in [(150, 333), (270, 70)] {
            let case = Case::cross([2, 4, queries, size], [2, keys, size], target.dtype()).with_lse_gradient();
            case.verify(target, &causal(), &Meaning::causal());
        }
    }
}

fn nan_past_key_lengths(target: &Target) {
    let lengths = [0, 1, 129, 200];
    let mut case = Case::cross([4, 1, 70, 64], [1, 200, 64], target.dtype());
    for (batch, length) in lengths.into_iter().enumerate() {
        for array in [&mut case.k, &mut case.v] {
            array.part_mut(&[batch, 0])[length as usize * 64..].fill(f64::NAN);
        }
    }
    let attention = Attention::new().mask(Mask::key_lengths(ints(&lengths, [4], &target.device))).deterministic(true);
    case.verify(target, &attention, &Meaning::keeping(|at| at.kv < lengths[at.batch as usize]));
}

fn many_runs(target: &Target) {
    let (length, runs) = target.size((70, 3), (1024, 200));
    let case = Case::cross([2, 8, length, 64], [2, length, 64], DType::BF16);
    let leaves = [&case.q, &case.k, &case.v].map(|array| array.tensor::<4>(&target.device, case.dtype).require_grad());
    let incoming = case.out_gradient.tensor::<4>(&target.plain_device(), case.dtype);
    let run = || {
        let [q, k, v] = leaves.clone();
        let out = target.forced(Attention::new().deterministic(true)).forward(q, k, v);
        let gradients = seeded(out, incoming.clone()).backward();
        leaves.each_ref().map(|leaf| leaf.grad(&gradients).unwrap().into_data())
    };
    let first = run();
    for number in 1..runs {
        assert!(run().iter().zip(&first).all(|(a, b)| a.as_bytes() == b.as_bytes()), "run {number} differs");
    }
}

/// Sums over everything, over diagonals and over nothing, and the sinks.
fn captured_gradients(target: &Target) {
    let length = target.size(70, 400);
    let shapes: [&[usize]; 4] = [&[1], &[4, 99], &[2, 4, length, length], &[4]];
    let case = Case::cross([2, 4, length, 32], [2, length, 32], target.dtype());
    let case = shapes.into_iter().fold(case, Case::learning_random);
    let build = |learned: &Learned<'_>| {
        let (gain, table) = (lookup(learned.get::<1>(0)), lookup(learned.get::<2>(1)));
        let rule = Score::from_fn(|score, at| score * gain.at(0) + table.at((at.head, at.distance)));
        causal().score(rule).bias(learned.get(2)).sinks(learned.get(3))
    };
    let meaning = Meaning::causal().with_sinks(3).scoring(|score, at, read| {
        score * read.at(0, &[0]) + read.at(1, &[at.head, at.distance]) + read.at(2, &[at.batch, at.head, at.q, at.kv])
    });
    let first = case.run_learned(target, build);
    case.assert_meets(&first, &meaning);
    (0..target.size(2, 10)).for_each(|_| case.run_learned(target, build).assert_equal(&first));
}

fn captured_gradient_that_is_not_finite(target: &Target) {
    let mut case = Case::new([1, 2, 70, 16], target.dtype()).learning(Array::full(&[2], 0.1));
    case.out_gradient.part_mut(&[0, 1, 33])[0] = f64::NAN;
    let results = case.run_learned(target, |learned| causal().score(Score::alibi(learned.get(0))));
    assert!(matches!(results.learned[0].values[..], [first, second] if first.is_finite() && second.is_nan()));
}

/// Without being asked to. Hundreds of rounded adds would give other bits.
fn small_capture_is_summed_exactly_in_f32(target: &Target) {
    let case = Case::cross([2, 72, 2, 16], [24, 5, 16], DType::F32).learning_random(&[4]);
    let [unasked, asked] = [false, true].map(|is_deterministic| {
        case.run_learned(target, |learned| {
            let table = lookup(learned.get::<1>(0));
            causal().deterministic(is_deterministic).score(Score::from_fn(|score, at| score + table.at(at.distance)))
        })
    });
    unasked.assert_equal(&asked);
}

fn capture_too_large_to_sum_exactly(target: &Target) {
    let empty = |shape: [usize; 4]| Tensor::<4>::empty(shape, &target.device);
    let x = empty([2, 1, 2050, 16]);
    let plan = |bias: Tensor<4>| target.forced(causal().bias(bias)).plan(&x, &x, &x);
    let message = plan(empty([1, 1, 2050, 2050]).require_grad()).unwrap_err().to_string();
    assert!(
        ["`bias`", "[1, 1, 2050, 2050]", "4194304 elements"].iter().all(|part| message.contains(part)),
        "{message}"
    );
    // Both of the remedies that it names.
    plan(empty([1, 1, 2050, 2050])).unwrap();
    plan(empty([2, 1, 2050, 2050]).require_grad()).unwrap();
}
