//! Score rules, biases and sinks, with the gradients of what they read.

use crate::{
    dense::spread,
    harness::{Array, At, Case, Learned, Meaning, Target, assert_rounds_to, relative_error},
};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, Mask, Score, lookup, param, rule::Position};
use std::iter::zip;

tests! {
    All: softcap, softcap_before_the_mask, alibi, rules_apply_in_order, lowest_finite_bias, bias_hides_whole_rows,
        learned_scalar, learned_table_by_distance, learned_by_query_key_and_batch, learned_in_16_bits_and_strided,
        sink_gradient, sinks_without_keys, sixteen_learned_tensors, huge_scores_from_a_product,
        any_gradient_into_an_empty_row;
    Engines: sink_gradient_of_few_rows;
}

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

fn head_sizes(target: &Target) -> &'static [usize] {
    target.size(&[16][..], &[64, 128, 256])
}

fn softcap(target: &Target) {
    for &size in head_sizes(target) {
        for cap in [1.5, 50.0] {
            let meaning = Meaning::causal().scoring(|score, _, _| cap * (score / cap).tanh());
            Case::new([1, 2, 200, size], target.dtype()).verify(target, &causal().score(Score::softcap(cap)), &meaning);
        }
    }
}

fn softcap_before_the_mask(target: &Target) {
    let bias = Tensor::from_data([[[[0.0, f32::NEG_INFINITY]]]], &target.device);
    let attention = Attention::new().bias(bias).score(Score::softcap(1.0));
    let results = Case::cross([1, 1, 1, 64], [1, 2, 64], DType::F16).ramp().run(target, &attention);
    assert_rounds_to(&results.out.values, [1.0; 64], DType::F16);
}

fn alibi(target: &Target) {
    let slopes = Array::from_fn([4], |[head]| 0.25f64.powi(head as i32 + 1));
    let case = Case::cross([2, 4, 100, 32], [2, 170, 32], target.dtype()).learning(slopes);
    let meaning =
        Meaning::full().scoring(|score, at, read| score - read.at(0, &[at.head]) * f64::from(at.distance.abs()));
    case.verify_learned(target, |learned| Attention::new().score(Score::alibi(learned.get(0))), &meaning);
}

fn rules_apply_in_order(target: &Target) {
    let case = Case::new([1, 1, 70, 16], target.dtype()).scale(0.5).learning_random(&[1, 1, 70, 70]);
    let meaning =
        Meaning::full().scoring(|score, at, read| (score + 1.0).tanh() * 3.0 + read.at(0, &[0, 0, at.q, at.kv]));
    let build = |learned: &Learned<'_>| {
        let rules =
            [Score::from_fn(|score, _| score + 1.0), Score::softcap(1.0), Score::from_fn(|score, _| score * 3.0)];
        rules.into_iter().fold(Attention::new().bias(learned.get(0)), Attention::score)
    };
    case.verify_learned(target, build, &meaning);
}

/// Added to such a maximum, the logarithm of a row's sum would be lost.
fn lowest_finite_bias(target: &Target) {
    for lowest in [f64::from(f32::MIN), -1e9] {
        let case = Case::cross([1, 1, 2, 64], [1, 256, 64], target.dtype()).ramp();
        let case = Case { out_gradient: case.out_gradient.map(|_| 1.0), ..case };
        let bias = Array::from_fn([1, 1, 2, 256], |[_, _, row, key]| if row == 0 || key < 128 { lowest } else { 0.0 });
        let results = case.run(target, &Attention::new().bias(bias.tensor(&target.device, DType::F32)));
        assert_rounds_to(&results.out.values, spread([128.5, 192.5], 64), case.dtype);
        assert_rounds_to(&results.v.values, spread([1.0 / 256.0, 3.0 / 256.0], 128 * 64), DType::F16);
    }
}

fn bias_hides_whole_rows(target: &Target) {
    let hides = |row: usize, key: usize| row.is_multiple_of(3) || key < 140;
    let bias =
        Array::from_fn([1, 1, 70, 200], |[_, _, row, key]| if hides(row, key) { f64::NEG_INFINITY } else { 0.5 });
    let case = Case::cross([1, 2, 70, 16], [2, 200, 16], target.dtype()).learning(bias);
    let meaning = Meaning::full().scoring(|score, at, read| score + read.at(0, &[0, 0, at.q, at.kv]));
    case.verify_learned(target, |learned| Attention::new().bias(learned.get(0)), &meaning);
}

fn learned_scalar(target: &Target) {
    let case = Case::new([1, 2, 130, 64], DType::F16).learning(Array::full(&[1], 1.5));
    let build = |learned: &Learned<'_>| {
        let gain = lookup(learned.get::<1>(0));
        Attention::new().score(Score::from_fn(|score, _| score * gain.at(0)))
    };
    case.verify_learned(target, build, &Meaning::full().scoring(|score, _, read| score * read.at(0, &[0])));
}

fn learned_table_by_distance(target: &Target) {
    for &size in target.size(&[64][..], &[64, 128, 256]) {
        let case = Case::new([1, 2, 130, size], DType::F16).learning(Array::full(&[1], 1.5)).learning_random(&[2, 259]);
        let build = |learned: &Learned<'_>| {
            let (gain, table) = (lookup(learned.get::<1>(0)), lookup(learned.get::<2>(1)));
            Attention::new()
                .score(Score::from_fn(|score, at| score * gain.at(0) + table.at((at.head, at.distance + 129))))
        };
        let meaning = Meaning::full()
            .scoring(|score, at, read| score * read.at(0, &[0]) + read.at(1, &[at.head, at.distance + 129]));
        case.verify_learned(target, build, &meaning);
    }
}

/// Each of the ways in which a tile sums a gradient, with grouped heads, and indices that are clamped.
fn learned_by_query_key_and_batch(target: &Target) {
    let case = Case::cross([2, 4, 90, 32], [2, 150, 32], target.dtype());
    let shapes: [&[usize]; 4] = [&[2, 80], &[4, 150], &[2, 4, 1], &[7, 5]];
    let case = shapes.into_iter().fold(case, Case::learning_random);
    let build = |learned: &Learned<'_>| {
        let [by_query, by_key, by_pair] = [0, 1, 3].map(|number| lookup(learned.get::<2>(number)));
        let by_head = lookup(learned.get::<3>(2));
        causal().score(Score::from_fn(|score, at: Position| {
            let gain = by_query.at((at.batch, at.q - 4)) * by_head.at((at.batch, at.head, at.kv));
            score * gain.tanh() + by_key.at((at.head, at.kv)) + by_pair.at((at.q % 7, at.kv / 30))
        }))
    };
    let meaning = Meaning::causal().scoring(|score, at: At, read| {
        let gain = read.at(0, &[at.batch, at.q - 4]) * read.at(2, &[at.batch, at.head, at.kv]);
        score * gain.tanh() + read.at(1, &[at.head, at.kv]) + read.at(3, &[at.q % 7, at.kv / 30])
    });
    case.verify_learned(target, build, &meaning);
}

fn learned_in_16_bits_and_strided(target: &Target) {
    let bias = Array::random(&[1, 2, 90, 40], 9).rounded(DType::F16);
    let case = Case::cross([3, 2, 40, 16], [2, 90, 16], DType::F16).learning(bias);
    let build = |learned: &Learned<'_>| Attention::new().bias(learned.get::<4>(0).cast(DType::F16).transpose());
    let meaning = Meaning::full().scoring(|score, at, read| score + read.at(0, &[0, at.head, at.kv, at.q]));
    case.verify_learned(target, build, &meaning);
}

fn sink_gradient(target: &Target) {
    let case = Case::new([2, 4, target.size(200, 1024), 64], DType::BF16).learning_random(&[4]);
    case.verify_learned(target, |learned| causal().sinks(learned.get(0)), &Meaning::causal().with_sinks(0));
}

/// It has none of the rounding of O, as the last case shows, whose one key gives a closed form.
fn sink_gradient_of_few_rows(target: &Target) {
    let sinks = Array { shape: vec![4], values: vec![f64::NEG_INFINITY, -1.0, 0.5, 200.0] };
    for (queries, keys, size) in [(2, 64, 128), (9, 5, 24), (1, 700, 64), (3, 70, 320)] {
        let case = Case::cross([2, 4, queries, size], [1, keys, size], target.dtype()).learning(sinks.clone());
        for case in [case.clone(), case.with_lse_gradient()] {
            case.verify_learned(target, |learned| causal().sinks(learned.get(0)), &Meaning::causal().with_sinks(0));
        }
    }

    let case = Case::cross([1, 4, 1, 64], [4, 1, 64], DType::BF16).learning_random(&[4]);
    let exact = Array::from_fn([4], |[head]| {
        let dot =
            |a: &Array, b: &Array| -> f64 { zip(a.part(&[0, head]), b.part(&[0, head])).map(|(a, b)| a * b).sum() };
        let weight = 1.0 / (1.0 + (case.learned[0].values[head] - dot(&case.q, &case.k) / 8.0).exp());
        -(1.0 - weight) * weight * dot(&case.v, &case.out_gradient)
    });
    let results = case.run_learned(target, |learned| Attention::new().sinks(learned.get(0)));
    assert!(relative_error(&results.learned[0], &exact) < 1e-5, "{:?}", results.learned[0].values);
}

/// The first rows see nothing but their sinks, which range from absent to overwhelming.
fn sinks_without_keys(target: &Target) {
    let sinks = Array { shape: vec![4], values: vec![f64::NEG_INFINITY, -30.0, 0.5, 200.0] };
    for keys in [0, 70] {
        let case =
            Case::cross([1, 4, 100, 16], [2, keys, 16], target.dtype()).learning(sinks.clone()).with_lse_gradient();
        case.verify_learned(target, |learned| causal().sinks(learned.get(0)), &Meaning::causal().with_sinks(0));
    }
}

fn sixteen_learned_tensors(target: &Target) {
    let case = (0..16).fold(Case::new([1, 2, 40, 16], target.dtype()), |case, _| case.learning_random(&[2]));
    let build = |learned: &Learned<'_>| {
        let gains: Vec<_> = (0..16).map(|number| lookup(learned.get::<1>(number))).collect();
        let gain = |at: Position| gains.iter().map(|gain| gain.at(at.head)).reduce(|a, b| a + b).unwrap();
        Attention::new().score(Score::from_fn(|score, at| score * (gain(at) / 4.0)))
    };
    let meaning = Meaning::full()
        .scoring(|score, at, read| score * (0..16).map(|gain| read.at(gain, &[at.head])).sum::<f64>() / 4.0);
    case.verify_learned(target, build, &meaning);
}

/// Backward must round a score exactly as forward did, or the difference is a huge exponent.
fn huge_scores_from_a_product(target: &Target) {
    let case = Case::cross([1, 1, 2, 64], [1, 256, 64], target.dtype()).ramp();
    let case = Case { out_gradient: case.out_gradient.map(|_| 1.0), ..case };
    for shift in [-1e9, 3e12] {
        let rule = Score::from_fn(|score, _| (score + param(shift)) * 0.7);
        let results = case.run(target, &Attention::new().score(rule));
        assert_rounds_to(&results.out.values, [128.5; 128], case.dtype);
        assert_rounds_to(&results.v.values, spread([2.0 / 256.0], 256 * 64), DType::F16);
    }
}

/// What follows a log-sum-exp of minus infinity may well send NaN back.
fn any_gradient_into_an_empty_row(target: &Target) {
    let clean = Case::cross([1, 1, 100, 16], [1, 70, 16], target.dtype()).with_lse_gradient();
    let mut case = clean.clone();
    case.lse_gradient.as_mut().unwrap().values[..3].copy_from_slice(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]);
    clean.assert_meets(&case.run(target, &causal()), &Meaning::causal());
}
