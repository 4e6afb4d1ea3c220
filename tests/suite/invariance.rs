//! With `batch_invariant`, a query's results are bit-equal however it is batched.

use crate::harness::{Array, Case, Meaning, Pack, Target, as_batch, as_pack, assert_equal, vector, write_tokens};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, AttentionError, KvCacheConfig, Mask, Score};

tests! {
    Engines: in_a_cache, under_rules, in_an_fp8_cache, with_a_window, at_wide_heads, in_batches_and_packs;
    TensorCores: engine_ignores_the_lengths;
    Host: other_backends_refuse;
}

/// The output and the log-sum-exp, with a row for each token.
type Results = [Array; 2];

fn joined(parts: Vec<(Tensor<3>, Tensor<2>)>) -> Results {
    let (outs, lses) = parts.into_iter().unzip();
    [Array::of(Tensor::cat(outs, 0)), Array::of(Tensor::cat(lses, 0))]
}

#[track_caller]
fn assert_same(got: &Results, expected: &Results) {
    got.iter().zip(expected).for_each(|(got, expected)| assert_equal(got, expected));
}

/// Some queries have scores so large that they round in another way, which must not spread to their neighbours.
fn case(target: &Target, size: usize, dtype: DType) -> Case {
    let length = target.size(280, 1100);
    let case = Case::cross([1, 4, length, size], [2, length, size], dtype);
    let loud = |[_, head, token, channel]: [usize; 4]| {
        case.q.part(&[0, head, token])[channel] * if token % 11 == 3 { 256.0 } else { 1.0 }
    };
    Case { q: Array::from_fn(case.q.dims(), loud), ..case }
}

/// The results of a sequence that arrives in `chunks` and then all the rest. From the second step on, it comes after so
/// many `forks` of itself, which go their own ways.
fn served(
    target: &Target,
    case: &Case,
    config: &KvCacheConfig,
    attention: &Attention,
    chunks: &[usize],
    forks: usize,
) -> Results {
    let (device, length) = (target.plain_device(), case.q.shape[2]);
    let mut cache = config.clone().with_dtype(case.dtype).init(&device).unwrap();
    cache.share_any_prefix();
    let (own, mut others, mut parts) = (cache.open(), Vec::new(), Vec::new());
    for &count in chunks.iter().chain([&(length - chunks.iter().sum::<usize>())]) {
        let first = cache.length(own).unwrap();
        let mut batch: Vec<_> = others.iter().enumerate().map(|(fork, &other)| (other, fork..2 * fork + 1)).collect();
        batch.push((own, first..first + count));
        let tokens: Vec<usize> = batch.iter().flat_map(|(_, tokens)| tokens.clone()).collect();
        let (q, keys) = (
            as_pack(case.q.rows(&tokens).tensor(&device, case.dtype)),
            write_tokens(&mut cache, case, &batch, &device),
        );
        let (out, lse) = target.forced(attention.clone()).batch_invariant(true).forward_cached_with_lse(q, &keys);
        parts.push((out.narrow(0, tokens.len() - count, count), lse.narrow(0, tokens.len() - count, count)));
        others.resize_with(forks, || cache.fork(own, count).unwrap());
    }
    joined(parts)
}

/// In one step, token by token after a long chunk, and in odd chunks beside forks. Gives what they agree on.
#[track_caller]
fn assert_invariant(target: &Target, case: &Case, config: KvCacheConfig, attention: Attention) -> Results {
    let (length, whole) = (case.q.shape[2], served(target, case, &config, &attention, &[], 0));
    assert_same(&served(target, case, &config, &attention, &[length - 3, 1, 1], 0), &whole);
    assert_same(&served(target, case, &config, &attention, &[length / 2 + 1, 1, 2, 37, 1], 3), &whole);
    whole
}

fn config(case: &Case) -> KvCacheConfig {
    KvCacheConfig::new(1, 2, case.k.shape[3], case.k.shape[2] / 16 + 30)
}

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

fn in_a_cache(target: &Target) {
    for &dtype in target.dtypes() {
        let case = case(target, if target.has_tensor_cores() { 128 } else { 16 }, dtype);
        let [out, lse] = assert_invariant(target, &case, config(&case), causal());
        if dtype != target.dtype() {
            continue;
        }
        let results = (out.tensor(&target.plain_device(), dtype), lse.tensor(&target.plain_device(), DType::F32));
        case.assert_outputs_meet(target, as_batch(results), &Meaning::causal());
    }
}

fn under_rules(target: &Target) {
    let (case, device) = (case(target, 32, target.dtype()), target.plain_device());
    let attention = Attention::new()
        .mask(Mask::last_keys(200) & Mask::keep(|at| (at.kv / 70 % 3).ne(1)))
        .score(Score::softcap(20.0))
        .score(Score::alibi(Tensor::from_data([0.3, 0.1, 0.03, 0.01], &device)))
        .sinks(Tensor::from_data([0.5, -1.0, 2.0, 0.0], &device));
    assert_invariant(target, &case, config(&case), attention);
}

fn in_an_fp8_cache(target: &Target) {
    let case = case(target, 32, target.dtype());
    assert_invariant(target, &case, config(&case).with_fp8(Some(true)), causal());
}

/// Which pages a sequence still has depends on its chunks.
fn with_a_window(target: &Target) {
    let case = case(target, 32, target.dtype());
    assert_invariant(target, &case, config(&case).with_window(Some(100)), Attention::new().mask(Mask::last_keys(100)));
}

fn at_wide_heads(target: &Target) {
    let case = Case::cross([1, 2, 150, 320], [2, 150, 320], target.dtype());
    assert_invariant(target, &case, config(&case), causal());
}

/// Alone, padded in a batch, in a pack, and as the last queries alone. A cache gives the same, as a sampler and a trainer
/// need it to.
fn in_batches_and_packs(target: &Target) {
    let (case, device) = (case(target, 64, target.dtype()), target.plain_device());
    let (attention, length) = (target.forced(causal()).batch_invariant(true), case.q.shape[2]);
    let inputs = [&case.q, &case.k, &case.v].map(|array| array.tensor::<4>(&device, case.dtype));
    let of_batch = |attention: Attention, [q, k, v]: [Tensor<4>; 3], entry: usize, rows: usize| {
        let (out, lse) = attention.forward_with_lse(q, k, v);
        let (out, lse) = (out.narrow(0, entry, 1).narrow(2, 0, rows), lse.narrow(0, entry, 1).narrow(2, 0, rows));
        (as_pack(out), lse.squeeze_dim::<2>(0).transpose())
    };
    let alone = joined(vec![of_batch(attention.clone(), inputs.clone(), 0, length)]);

    let padded = inputs.clone().map(|own| {
        let with = |other: Tensor<4>| Tensor::cat(vec![own.clone(), other.narrow(2, 0, 99)], 2);
        Tensor::cat(vec![with(own.clone()).neg(), with(own.clone() * f32::NAN)], 0)
    });
    let lengths = Mask::key_lengths(vector([length as i64 + 99, length as i64], DType::I32, &device));
    assert_same(&joined(vec![of_batch(attention.clone().mask(lengths), padded, 1, length)]), &alone);

    let chunk = |first: usize, end: usize| {
        let [q, k, v] = inputs.clone().map(|all| all.narrow(2, 0, end));
        of_batch(attention.clone(), [q.narrow(2, first, end - first), k, v], 0, end - first)
    };
    assert_same(&joined(vec![chunk(0, 9), chunk(9, length - 1), chunk(length - 1, length)]), &alone);

    let [q, k, v] = inputs.map(as_pack).map(|own| Tensor::cat(vec![own.clone().narrow(0, 0, 53).neg(), own], 0));
    let (out, lse) = attention.forward_packed_with_lse(q, k, v, &Pack::of(&[50, 3, length]).packing(&device));
    assert_same(&joined(vec![(out.narrow(0, 53, length), lse.narrow(0, 53, length))]), &alone);

    assert_same(&served(target, &case, &config(&case), &causal(), &[length - 1], 0), &alone);
}

/// On a small card, only a short sequence's backward pass may fit the faster engine.
fn engine_ignores_the_lengths(target: &Target) {
    for kibibytes in (48..200).step_by(16) {
        let engines = [16, 64, 1000].map(|length| {
            let x = Tensor::<4>::empty([1, 2, length, 128], (&target.plain_device(), DType::BF16));
            causal().batch_invariant(true).shared_memory_limit(kibibytes << 10).plan(&x, &x, &x).unwrap().engine()
        });
        assert_eq!(engines, [engines[0]; 3], "in {kibibytes} KiB");
    }
}

fn other_backends_refuse(target: &Target) {
    let x = Tensor::<4>::zeros([1, 1, 2, 8], &target.device);
    let error = Attention::new().batch_invariant(true).try_forward(x.clone(), x.clone(), x).unwrap_err();
    assert!(matches!(error, AttentionError::NotBatchInvariant { .. }), "{error}");
}
