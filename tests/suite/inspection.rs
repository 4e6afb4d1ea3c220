//! Looking into a call: its weights, its largest scores, and the reference of a pack or a cache.

use crate::harness::{Array, Case, Meaning, Pack, Results, Stored, Target, as_batch, as_pack, panic_message};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, Mask, Precision, Score, merge_packed};

tests! {
    All: largest_scores, largest_scores_of_a_pack, largest_score_at_the_edges, packs_merge;
    Models: weights, reference_of_a_pack_and_a_cache;
}

/// The scaled dot product of a query, `[batch, head, query]`, and a key of its only key head.
fn score(case: &Case, row: [usize; 3], key: usize) -> f64 {
    let product: f64 = case.q.part(&row).iter().zip(case.k.part(&[row[0], 0, key])).map(|(q, k)| q * k).sum();
    product * case.scale.unwrap_or(0.25)
}

fn largest(scores: impl Iterator<Item = f64>) -> f64 {
    scores.fold(f64::NEG_INFINITY, f64::max)
}

/// Products of 16-bit numbers are summed in f32 too, but a rule's functions of the score are approximate.
#[track_caller]
fn assert_close(got: &Array, expected: &Array, allowed: f64) {
    assert_eq!(got.shape, expected.shape);
    for (flat, (got, expected)) in got.values.iter().zip(&expected.values).enumerate() {
        assert!(got == expected || (got - expected).abs() <= allowed, "element {flat} is {got}, not {expected}");
    }
}

fn inputs(case: &Case, target: &Target) -> [Tensor<4>; 3] {
    [&case.q, &case.k, &case.v].map(|array| array.tensor(&target.plain_device(), case.dtype))
}

/// The first ten queries have no key, and the sinks are above every score.
fn largest_scores(target: &Target) {
    for (scale, factor) in [(0.25, None), (-0.5, None), (0.0, None), (0.25, Some(-2.0))] {
        let case = Case::cross([2, 2, 280, 16], [1, 270, 16], target.dtype()).scale(scale);
        let rule = factor.map(|factor: f64| Score::from_fn(|score, _| score * factor + 1.0));
        let attention = target.forced(rule.into_iter().fold(Attention::new(), Attention::score));
        let attention = attention.scale(scale).mask(Mask::causal());
        let rewritten = |score: f64| factor.map_or(score, |factor| score * factor + 1.0);
        let expected = Array::from_fn([2, 2, 280], |row| {
            largest((0..(row[2] + 1).saturating_sub(10)).map(|key| rewritten(score(&case, row, key))))
        });
        let [q, k, v] = inputs(&case, target);
        let sinks = Tensor::full([2], 50.0, &target.plain_device());
        assert_close(&Array::of(attention.clone().sinks(sinks).forward_with_max_score(q, k, v).1), &expected, 1e-5);

        // In training, the output has its gradients as ever.
        let results = case.run_with(target, |_, [q, k, v]| {
            let (out, top) = attention.forward_with_max_score(q.clone(), k.clone(), v.clone());
            assert!(!top.is_tracked());
            assert_close(&Array::of(top), &expected, 1e-5);
            (out, attention.forward_with_lse(q, k, v).1)
        });
        case.assert_meets(&results, &Meaning::causal().scoring(|score, _, _| rewritten(score)));
    }
}

fn largest_scores_of_a_pack(target: &Target) {
    let pack = Pack::cross(&[70, 3, 9], &[140, 0, 4]).between(2, 3);
    let case = pack.case([2, 1], 16, target.dtype());
    let [q, k, v] = inputs(&case, target).map(as_pack);
    let packing = pack.packing(&target.plain_device());
    let (_, top) = target.forced(Attention::new()).forward_packed_with_max_score(q, k, v, &packing);
    let expected = Array::from_fn([pack.tokens()[0], 2], |[token, head]| {
        let keys = pack.sequence_of(token).map_or(0..0, |(_, _, keys)| keys);
        largest(keys.map(|key| score(&case, [0, head, token], key)))
    });
    assert_close(&Array::of(top), &expected, 1e-5);
}

fn largest_score_at_the_edges(target: &Target) {
    let top = |case: &Case| {
        let [q, k, v] = inputs(case, target);
        Array::of(target.forced(Attention::new().mask(Mask::causal())).forward_with_max_score(q, k, v).1)
    };
    let mut case = Case::new([1, 1, 70, 16], target.dtype());
    case.k.part_mut(&[0, 0, 33])[5] = f64::NAN;
    assert!(top(&case).values.iter().enumerate().all(|(row, top)| top.is_nan() == (row >= 33)));
    for [queries, keys] in [[5, 0], [0, 5]] {
        let case = Case::cross([1, 2, queries, 16], [1, keys, 16], target.dtype());
        assert_eq!(top(&case), Array::full(&[1, 2, queries], f64::NEG_INFINITY));
    }
}

fn weights(target: &Target) {
    let (case, device) = (Case::cross([2, 2, 12, 16], [1, 10, 16], DType::F16), target.plain_device());
    let bias = Array::random(&[1, 2, 12, 10], 5).rounded(DType::F32);
    let attention = Attention::new().mask(Mask::last_keys(4)).score(Score::softcap(2.0));
    let attention = attention.bias(bias.tensor(&device, DType::F32)).sinks(Tensor::from_data([0.5, -1.0], &device));
    let weight = |[batch, head, query, key]: [usize; 4]| {
        let term = |key: usize| {
            let capped = 2.0 * (score(&case, [batch, head, query], key) / 2.0).tanh();
            if (key + 2..key + 6).contains(&query) { (capped + bias.part(&[0, head, query])[key]).exp() } else { 0.0 }
        };
        term(key) / ((0..10).map(term).sum::<f64>() + [0.5f64, -1.0][head].exp())
    };
    let [q, k, _] = inputs(&case, target);
    assert_close(&Array::of(attention.weights(q.clone(), k.clone())), &Array::from_fn([2, 2, 12, 10], weight), 1e-6);
    for chosen in [&[11, 0, 5, 5][..], &[]] {
        let expected = Array::from_fn([2, 2, chosen.len(), 10], |[b, h, row, key]| weight([b, h, chosen[row], key]));
        assert_close(&Array::of(attention.weights_for(q.clone(), k.clone(), chosen.iter().copied())), &expected, 1e-6);
    }
    let message = panic_message(|| attention.weights_for(q, k, 0..usize::MAX));
    assert!(message.contains("query 12") && message.contains("12 queries"), "{message}");
}

fn reference_of_a_pack_and_a_cache(target: &Target) {
    let (pack, attention) = (Pack::cross(&[9, 0, 1], &[20, 3, 7]), Attention::new().mask(Mask::causal()));
    let (case, meaning) = (pack.case([2, 1], 16, DType::F32), Meaning::causal().within(&pack));
    let (packing, device) = (pack.packing(&target.device), target.plain_device());
    let exact = attention.clone().precision(Precision::Exact);
    let results = case.run_with(target, |_, inputs| {
        let [q, k, v] = inputs.map(as_pack);
        let (_, lse) = exact.forward_packed_with_lse(q.clone(), k.clone(), v.clone(), &packing);
        as_batch((attention.reference_packed(q, k, v, &packing), lse))
    });
    // On a GPU, Burn's matrix products round to TF32.
    let results = Results { rounding: if target.is_gpu { Precision::Tf32 } else { Precision::Exact }, ..results };
    case.assert_meets(&results, &meaning);
    for stored in [Stored::contiguous(&case, &pack, 32), Stored::paged(&case, &pack, 16)] {
        let keys = stored.keys_of(&pack, case.dtype, &device);
        let out = attention.reference_cached(as_pack(case.q.tensor(&device, case.dtype)), &keys);
        case.assert_meets(
            &Results { out: Array::of(out.swap_dims(0, 1).unsqueeze::<4>()), ..results.clone() },
            &meaning,
        );
    }
}

/// One part has the even keys and one the odd, of which a sequence of one has none.
fn packs_merge(target: &Target) {
    let pack = Pack::of(&[70, 1, 20]).between(0, 2);
    let (case, packing) = (pack.case([2, 1], 16, target.dtype()).with_lse_gradient(), pack.packing(&target.device));
    let results = case.run_with(target, |_, inputs| {
        as_batch(merge_packed([0, 1].map(|parity| {
            let [q, k, v] = inputs.clone().map(as_pack);
            let mask = Mask::keep(|at| (at.kv % 2).eq(burn_flash_attention::param(parity)));
            target.forced(Attention::new().mask(mask)).forward_packed_with_lse(q, k, v, &packing)
        })))
    });
    case.assert_meets(&results, &Meaning::full().within(&pack));
}
