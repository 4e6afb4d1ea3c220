//! Sequences of a cache that share their first keys, which a call then reads once.

use crate::harness::{Array, Case, Meaning, Pack, Target, as_batch, as_pack, launched, write_tokens};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, CachedKeys, KvCacheConfig, Mask, Score};

tests! {
    All: nested_prefixes_in_a_mixed_batch, many_share_a_long_prefix, scores_and_sinks,
        huge_scores_keep_their_counts;
    Engines: rules_that_tell_places_apart_read_their_own, small_savings_are_left, layers_share_both_schedules;
}

/// A sequence: the earlier one that it is forked from with the length of that prefix, its keys, and its queries.
type Member = (Option<(usize, usize)>, usize, usize);

/// A case whose sequences have their parents' prefixes, its pack, and its keys in a cache.
fn family(
    target: &Target,
    members: &[Member],
    heads: [usize; 2],
    size: usize,
    shares_any: bool,
) -> (Case, Pack, CachedKeys) {
    let (lengths, queries): (Vec<_>, Vec<_>) = members.iter().map(|&(_, keys, queries)| (keys, queries)).unzip();
    let (pack, device) = (Pack::cross(&queries, &lengths), target.plain_device());
    let (mut case, mut tokens) = (pack.case(heads, size, target.dtype()), Vec::new());
    for &(parent, keys, _) in members {
        let (first, (parent, prefix)) = (tokens.len(), parent.unwrap_or_default());
        tokens.extend_from_within(pack.key_offsets[parent]..pack.key_offsets[parent] + prefix);
        tokens.extend(first + prefix..first + keys);
    }
    (case.k, case.v) = (case.k.rows(&tokens), case.v.rows(&tokens));

    let config = KvCacheConfig::new(1, heads[1], size, lengths.iter().map(|keys| keys.div_ceil(16)).sum());
    let mut cache = config.with_max_length(lengths.iter().copied().max()).with_dtype(case.dtype).init(&device).unwrap();
    if shares_any {
        cache.share_any_prefix();
    }
    let mut batch: Vec<(_, std::ops::Range<usize>)> = Vec::new();
    for (&(parent, keys, queries), &first) in members.iter().zip(&pack.key_offsets) {
        let (sequence, prefix) = match parent {
            Some((parent, prefix)) => (cache.fork(batch[parent].0, prefix).unwrap(), prefix),
            None => (cache.open(), 0),
        };
        _ = write_tokens(&mut cache, &case, &[(sequence, first + prefix..first + keys - queries)], &device);
        batch.push((sequence, first + keys - queries..first + keys));
    }
    let keys = write_tokens(&mut cache, &case, &batch, &device);
    (case, pack, keys)
}

fn queries(target: &Target, case: &Case) -> Tensor<3> {
    as_pack(case.q.tensor(&target.plain_device(), case.dtype))
}

/// Tells whether the prefixes were read apart.
#[track_caller]
fn verify<'a>(
    target: &Target,
    (case, pack, keys): &'a (Case, Pack, CachedKeys),
    attention: Attention,
    meaning: Meaning<'a>,
) -> bool {
    let (attention, q) = (target.forced(attention), queries(target, case));
    let plan = attention.plan_cached(&q, keys).unwrap().to_string();
    let (out, lse) = attention.forward_cached_with_lse(q.clone(), keys);
    assert!(attention.forward_cached(q, keys).equal(out.clone()).all().into_scalar::<bool>());
    case.assert_outputs_meet(target, as_batch((out, lse)), &meaning.within(pack));
    plan.contains("each shared prefix is read once")
}

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

/// Members of a prefix are not neighbours. One sequence shares nothing, one is in prefill and one has no query.
const MIXED: [Member; 9] = [
    (None, 400, 1),
    (None, 90, 2),
    (Some((0, 37)), 340, 3),
    (Some((0, 390)), 391, 1),
    (Some((2, 320)), 321, 1),
    (Some((0, 200)), 270, 70),
    (Some((2, 330)), 350, 16),
    (Some((0, 100)), 100, 0),
    (Some((0, 384)), 420, 2),
];

fn nested_prefixes_in_a_mixed_batch(target: &Target) {
    let family = family(target, &MIXED, [4, 2], 32, true);
    assert_eq!(verify(target, &family, causal(), Meaning::causal()), target.engine.is_some());
    assert_eq!(verify(target, &family, Attention::new(), Meaning::full()), target.engine.is_some());
}

/// This saves enough for the cache to share it unasked.
fn many_share_a_long_prefix(target: &Target) {
    let (count, prefix) = target.size((12, 700), (40, 4100));
    let forks = (1..count).map(|fork| (Some((0, prefix)), prefix + 1 + fork * 7 % 40, 1));
    let members: Vec<Member> = [(None, prefix + 1, 1)].into_iter().chain(forks).collect();
    let family = family(target, &members, [4, 2], target.size(16, 128), target.is_gpu && target.size(true, false));
    assert_eq!(verify(target, &family, causal(), Meaning::causal()), target.engine.is_some());
}

/// A sink must count once.
fn scores_and_sinks(target: &Target) {
    let (case, pack, keys) = family(target, &MIXED, [4, 2], 32, true);
    let case = case.learning_random(&[4]);
    let sinks = case.learned[0].tensor(&target.plain_device(), DType::F32);
    let attention =
        causal().score(Score::softcap(3.0)).score(Score::from_fn(|score, at| score - at.head.float())).sinks(sinks);
    let meaning =
        Meaning::causal().scoring(|score, at, _| 3.0 * (score / 3.0).tanh() - f64::from(at.head)).with_sinks(0);
    assert_eq!(verify(target, &(case, pack, keys), attention, meaning), target.engine.is_some());
}

/// All scores are equal, so a prefix weighs as much as it has keys. A sink outweighs them all.
fn huge_scores_keep_their_counts(target: &Target) {
    let (case, pack, keys) = family(target, &MIXED, [4, 2], 32, true);
    let flat = causal().score(Score::from_fn(|score, _| score.clamp(-2e9, -1e9)));
    let out = |attention: Attention| {
        Array::of(
            target.forced(attention).forward_cached(queries(target, &case), &keys).swap_dims(0, 1).unsqueeze::<4>(),
        )
    };
    let (means, drained) = (out(flat.clone()), out(flat.sinks(Tensor::zeros([4], &target.plain_device()))));
    for (_, queries, keys) in pack.sequences().filter(|(_, queries, _)| !queries.is_empty()) {
        let mean = keys.clone().map(|key| case.v.part(&[0, 0, key])[0]).sum::<f64>() / keys.len() as f64;
        let error = means.part(&[0, 0, queries.end - 1])[0] - mean;
        assert!(error.abs() < 2e-3, "{error}");
    }
    assert!(drained.values.iter().all(|&value| value == 0.0));
}

fn rules_that_tell_places_apart_read_their_own(target: &Target) {
    let family = family(target, &MIXED, [2, 1], 16, true);
    let by_place = Score::from_fn(|score, at| score + (at.kv % 3 * at.batch).float() / 8.0);
    let calls = [
        (Attention::new().mask(Mask::last_keys(300)), Meaning::keeping(|at| (0..300).contains(&at.distance))),
        (Attention::new().mask(Mask::keep(|at| (at.kv % 2).eq(0))), Meaning::keeping(|at| at.kv % 2 == 0)),
        (
            causal().score(by_place),
            Meaning::causal().scoring(|score, at, _| score + f64::from(at.kv % 3 * at.batch) / 8.0),
        ),
    ];
    for (attention, meaning) in calls {
        assert!(!verify(target, &family, attention, meaning));
    }
}

fn small_savings_are_left(target: &Target) {
    let family = family(target, &[(None, 40, 1), (Some((0, 32)), 40, 1)], [2, 1], 16, false);
    assert!(!verify(target, &family, causal(), Meaning::causal()));
}

fn layers_share_both_schedules(target: &Target) {
    let (case, _, keys) = family(target, &MIXED, [2, 1], 16, true);
    let (attention, q) = (target.forced(causal()), queries(target, &case));
    let (_outs, kernels) = launched(target, || [(); 3].map(|()| attention.forward_cached(q.clone(), &keys)));
    let count =
        |names: &[&str]| kernels.iter().filter(|kernel| names.iter().any(|name| kernel.ends_with(name))).count();
    assert_eq!([count(&["_schedule"]), count(&["_forward", "_decode"]), count(&["_merge"])], [2, 6, 3], "{kernels:?}");
}
