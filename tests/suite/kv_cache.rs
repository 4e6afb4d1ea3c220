//! The paged cache: its pages, its writes, and decoding through it.

use crate::harness::{Array, Case, Meaning, Target, as_batch, as_pack, assert_equal, assert_rounds_to, launched};
use burn::tensor::{DType, Device, Tensor, capture};
use burn_flash_attention::{Attention, CacheError, KvCache, KvCacheConfig, Mask, Score, SequenceId, Step, overwrite};

tests! {
    All: decoding_equals_one_causal_pass, forks_share_their_prefix, running_out_of_pages_changes_nothing,
        refilled_step_ignores_spare_tokens, position_is_the_same_in_decoding;
    Engines: appends_in_place, threads_take_turns, decode_step_in_a_graph;
    Host: freed_pages_are_handed_out_again, mistakes_are_named;
}

pub const SIZE: usize = 16;

pub fn cache(pages: usize, dtype: DType, device: &Device) -> KvCache {
    KvCacheConfig::new(2, 1, SIZE, pages).with_dtype(dtype).init(device).unwrap()
}

/// Tokens whose channels all hold one value.
pub fn tokens(values: impl IntoIterator<Item = f64>, target: &Target) -> Tensor<3> {
    let values: Vec<f64> = values.into_iter().collect();
    Array::from_fn([values.len(), 1, SIZE], |[token, ..]| values[token]).tensor(&target.plain_device(), target.dtype())
}

/// Writes `values` to both layers. With q zero, each output is the mean of its sequence's values so far.
pub fn means(target: &Target, step: &Step, values: Tensor<3>) -> Tensor<3> {
    let zeros = values.zeros_like();
    step.write(0, zeros.clone(), values.clone().neg()).unwrap();
    step.write(1, zeros.clone(), values).unwrap();
    target.forced(Attention::new().mask(Mask::causal())).forward_cached(zeros, &step.keys(1).unwrap())
}

#[track_caller]
pub fn assert_means(got: Tensor<3>, expected: &[f64]) {
    let dtype = got.dtype();
    assert_rounds_to(&Array::of(got).values, expected.iter().flat_map(|&mean| [mean; SIZE]), dtype);
}

/// Gives a sequence `count` tokens of one value.
pub fn fill(target: &Target, cache: &mut KvCache, sequence: SequenceId, count: usize, value: f64) {
    means(target, &cache.reserve(&[(sequence, count)]).unwrap(), tokens(vec![value; count], target));
}

/// A prompt in two chunks and then token by token, beside a sequence that takes every other page.
fn decoding_equals_one_causal_pass(target: &Target) {
    let (device, dtype, length) = (target.plain_device(), target.dtype(), target.size(70, 300));
    let case = Case::cross([1, 4, length, SIZE], [2, length, SIZE], dtype)
        .learning_random(&[4])
        .learning(Array::from_fn([4], |[head]| 0.5f64.powi(head as i32 + 1)));
    let [sinks, slopes] = [0, 1].map(|number| case.learned[number].tensor::<1>(&device, DType::F32));
    let attention = target.forced(Attention::new().mask(Mask::last_keys(24)).score(Score::alibi(slopes)).sinks(sinks));
    let inputs = [&case.q, &case.k, &case.v].map(|array| as_pack(array.tensor(&device, dtype)));

    let mut cache = KvCacheConfig::new(1, 2, SIZE, 2 * length.div_ceil(16)).with_dtype(dtype).init(&device).unwrap();
    let (own, other) = (cache.open(), cache.open());
    let (mut outs, mut lses) = (Vec::new(), Vec::new());
    for count in [17, 13].into_iter().chain(vec![1; length - 30]) {
        let first = cache.length(own).unwrap();
        let [q, k, v] = inputs
            .clone()
            .map(|input| input.narrow(0, first, count))
            .map(|new| Tensor::cat(vec![new.clone().neg(), new], 0));
        let step = cache.reserve(&[(other, count), (own, count)]).unwrap();
        step.write(0, k, v).unwrap();
        let (out, lse) = attention.forward_cached_with_lse(q, &step.keys(0).unwrap());
        outs.push(out.narrow(0, count, count));
        lses.push(lse.narrow(0, count, count));
    }
    let meaning = Meaning::keeping(|at| (0..24).contains(&at.distance))
        .scoring(|score, at, read| score - read.at(1, &[at.head]) * f64::from(at.distance));
    case.assert_outputs_meet(target, as_batch((Tensor::cat(outs, 0), Tensor::cat(lses, 0))), &meaning.with_sinks(0));
}

fn forks_share_their_prefix(target: &Target) {
    let mut cache = cache(6, target.dtype(), &target.device);
    let parent = cache.open();
    fill(target, &mut cache, parent, 39, 1.0);
    let (whole, short) = (cache.fork(parent, 39).unwrap(), cache.fork(parent, 16).unwrap());
    assert_eq!(cache.free_pages(), 2, "only the page in which a prefix ends is copied");

    let step = cache.reserve(&[(parent, 1), (whole, 1), (short, 1)]).unwrap();
    assert_eq!(step.positions().into_data().iter::<i32>().collect::<Vec<_>>(), [39, 39, 16]);
    assert_means(means(target, &step, tokens([41.0, 81.0, 69.0], target)), &[2.0, 3.0, 5.0]);

    cache.free(parent).unwrap();
    assert_eq!(cache.free_pages(), 2, "shared pages stay");
    let newcomer = cache.open();
    fill(target, &mut cache, newcomer, 32, f64::NAN);
    let step = cache.reserve(&[(whole, 1), (short, 1)]).unwrap();
    assert_means(means(target, &step, tokens([3.0, 5.0], target)), &[3.0, 5.0]);
    [whole, short, newcomer].into_iter().for_each(|sequence| cache.free(sequence).unwrap());
    assert_eq!(cache.free_pages(), 6);
}

fn running_out_of_pages_changes_nothing(target: &Target) {
    let mut cache = cache(3, target.dtype(), &target.device);
    let (first, second) = (cache.open(), cache.open());
    fill(target, &mut cache, first, 16, 1.0);
    fill(target, &mut cache, second, 15, 2.0);
    let error = cache.reserve(&[(first, 1), (second, 2)]).unwrap_err();
    assert!(matches!(error, CacheError::OutOfPages { needed: 2, free: 1, .. }), "{error}");
    assert_eq!((cache.length(first), cache.length(second), cache.free_pages()), (Ok(16), Ok(15), 1));

    let step = cache.reserve(&[(first, 1), (second, 1)]).unwrap();
    assert!(matches!(cache.fork(first, 3), Err(CacheError::OutOfPages { .. })));
    // A write may be repeated.
    (0..2).for_each(|_| assert_means(means(target, &step, tokens([18.0, 34.0], target)), &[2.0, 4.0]));
}

fn refilled_step_ignores_spare_tokens(target: &Target) {
    let mut cache = cache(4, target.dtype(), &target.device);
    let (first, second) = (cache.open(), cache.open());
    let step = cache.reserve(&[(first, 1), (second, 2)]).unwrap();
    assert_means(means(target, &step, tokens([1.0, 2.0, 4.0], target)), &[1.0, 2.0, 3.0]);
    cache.reserve_into(&step.clone(), &[(second, 1)]).unwrap();
    assert_means(means(target, &step, tokens([6.0, f64::NAN, f64::NAN], target)), &[4.0, 0.0, 0.0]);
    cache.reserve_into(&step, &[(second, 1), (first, 1)]).unwrap();
    assert_means(means(target, &step, tokens([8.0, 3.0, f64::NAN], target)), &[5.0, 2.0, 0.0]);
}

/// Tokens attend within pairs. `at.q` would put every decoded token into the first.
fn position_is_the_same_in_decoding(target: &Target) {
    let in_pairs = Mask::keep(|at| (at.position / 2).eq(at.kv / 2) & (at.position - at.kv).ge(0));
    let (attention, expected) = (target.forced(Attention::new().mask(in_pairs)), [1.0, 1.5, 3.0, 3.5]);
    let values = tokens([1.0, 2.0, 3.0, 4.0], target);
    let [zeros, batch] = [values.zeros_like(), values.clone()].map(|pack| pack.unsqueeze_dim::<4>(0).swap_dims(1, 2));
    assert_means(as_pack(attention.forward(zeros.clone(), zeros, batch)), &expected);

    let mut cache = cache(1, target.dtype(), &target.device);
    let sequence = cache.open();
    for (token, expected) in expected.into_iter().enumerate() {
        let (step, new) = (cache.reserve(&[(sequence, 1)]).unwrap(), values.clone().narrow(0, token, 1));
        step.write(0, new.zeros_like(), new.clone()).unwrap();
        assert_means(attention.forward_cached(new.zeros_like(), &step.keys(0).unwrap()), &[expected]);
    }
}

/// One launch writes a token, and none copies a pool.
fn appends_in_place(target: &Target) {
    let mut cache = cache(64, target.dtype(), &target.device);
    let sequence = cache.open();
    let step = cache.reserve(&[(sequence, 1)]).unwrap();
    let (earlier, new) = (step.keys(0).unwrap(), tokens([7.0], target));
    let ((), kernels) = launched(target, || step.write(0, new.clone(), new.clone()).unwrap());
    assert_eq!(kernels, ["attention_append"]);
    assert_means(target.forced(Attention::new()).forward_cached(new, &earlier), &[7.0]);
}

/// Each write is left queued on a thread that has ended.
fn threads_take_turns(target: &Target) {
    let mut cache = cache(4, target.dtype(), &target.device);
    let sequence = cache.open();
    let step = cache.reserve(&[(sequence, 1)]).unwrap();
    for value in [2.0, 4.0, 6.0] {
        std::thread::scope(|scope| {
            scope.spawn(|| step.write(1, tokens([0.0], target), tokens([value], target)).unwrap());
        });
        cache.reserve_into(&step, &[(sequence, 1)]).unwrap();
    }
    assert_means(means(target, &step, tokens([8.0], target)), &[5.0]);
}

/// It is replayed across the ends of pages, and for a sequence that came later.
fn decode_step_in_a_graph(target: &Target) {
    let mut cache = cache(8, target.dtype(), &target.device);
    let (first, second) = (cache.open(), cache.open());
    fill(target, &mut cache, first, 14, 1.0);
    let (step, values) = (cache.reserve(&[(first, 1), (second, 1)]).unwrap(), tokens([1.0, 2.0], target));
    let mut graph = capture(&target.plain_device(), || means(target, &step, values.clone()));
    assert_eq!(graph.is_hardware(), target.records_graphs());
    let mut replay = |new: [f64; 2]| {
        overwrite(&values, tokens(new, target)).unwrap();
        // SAFETY: the tensors that the graph reads are alive, and nothing else uses the device.
        unsafe { graph.replay() }.clone()
    };
    assert_means(replay([1.0, 2.0]), &[1.0, 2.0]);
    for (new, expected) in [([17.0, 4.0], [2.0, 3.0]), ([19.0, 6.0], [3.0, 4.0])] {
        cache.reserve_into(&step, &[(first, 1), (second, 1)]).unwrap();
        assert_means(replay(new), &expected);
    }
    cache.free(first).unwrap();
    let third = cache.open();
    cache.reserve_into(&step, &[(second, 1), (third, 1)]).unwrap();
    assert_means(replay([8.0, 9.0]), &[5.0, 9.0]);
}

fn freed_pages_are_handed_out_again(target: &Target) {
    let mut cache = cache(2, target.dtype(), &target.device);
    for value in [f64::NAN, 3.0] {
        let sequence = cache.open();
        let count = if value.is_nan() { 32 } else { 17 };
        let out = means(target, &cache.reserve(&[(sequence, count)]).unwrap(), tokens(vec![value; count], target));
        if !value.is_nan() {
            assert_equal(&Array::of(out.round()), &Array::full(&[17, 1, SIZE], 3.0));
        }
        assert_eq!(cache.free_pages(), 0);
        cache.free(sequence).unwrap();
    }
}

fn mistakes_are_named(target: &Target) {
    let config = KvCacheConfig::new(1, 1, SIZE, 4).with_max_length(Some(20));
    let (mut cache, mut other) = (config.init(&target.device).unwrap(), config.init(&target.device).unwrap());
    let (sequence, freed) = (cache.open(), cache.open());
    let (step, stale) = (cache.reserve(&[(sequence, 1)]).unwrap(), cache.reserve(&[(freed, 1)]).unwrap());
    cache.free(freed).unwrap();
    let one = || tokens([1.0], target);
    let mistakes = [
        (config.clone().with_page_size(12).init(&target.device).err(), "a page holds 12 keys"),
        (config.clone().with_value_size(Some(0)).init(&target.device).err(), "`value_size` is 0"),
        (config.clone().with_dtype(DType::I32).init(&target.device).err(), "pass a float type"),
        (cache.reserve(&[(sequence, 20)]).err(), "would have 21 tokens, above the cache's `max_length` of 20"),
        (cache.reserve(&[(sequence, 1), (sequence, 1)]).err(), "stands twice"),
        (cache.reserve(&[(other.open(), 1)]).err(), "belongs to another cache"),
        (cache.free(freed).err(), "has been freed"),
        (cache.fork(sequence, 2).err(), "has 1 tokens, so it has no prefix of 2"),
        (cache.reserve_into(&step, &[(sequence, 2)]).err(), "has 2 tokens and the step has room for 1"),
        (other.reserve_into(&step, &[]).err(), "the step belongs to another cache"),
        (stale.write(0, one(), one()).err(), "has been freed"),
        (stale.keys(0).err(), "has been freed"),
        (step.keys(1).err(), "no layer 1 in a cache of 1"),
        (
            step.write(0, one(), tokens([1.0, 2.0], target)).err(),
            "v is F32 [2, 1, 16], but this step takes F32 [1, 1, 16]",
        ),
        (step.write(0, one(), one().autodiff().require_grad()).err(), "v is tracked by autodiff"),
        (step.write(0, one().cast(DType::F16), one()).err(), "k is F16"),
    ];
    for (error, expected) in mistakes {
        let message = error.unwrap_or_else(|| panic!("no error says `{expected}`")).to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!((cache.length(sequence), cache.free_pages()), (Ok(1), 3));
}
