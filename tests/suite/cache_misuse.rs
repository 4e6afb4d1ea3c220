//! What the host can know to be wrong with a cached call is an error.

use crate::harness::{Array, Target, assert_rounds_to, vector};
use burn::tensor::{Bool, DType, Tensor};
use burn_flash_attention::{Attention, AttentionError, CachedKeys, KvCache, KvCacheConfig, Mask, SequenceId, Step};

tests! {
    All: keys_of_a_freed_sequence, keys_follow_their_step, keys_that_were_never_written, queries_that_do_not_fit,
        earlier_tokens_that_were_never_written, skipped_step_among_several, other_queries_on_unwritten_tokens, pools_that_do_not_fit,
        tensors_shorter_than_a_sequence, value_size_stays_with_other_tensors;
}

fn cache(target: &Target) -> KvCache {
    KvCacheConfig::new(2, 1, 16, 2).with_dtype(target.dtype()).init(&target.device).unwrap()
}

fn tokens(values: &[f64], target: &Target) -> Tensor<3> {
    Array::from_fn([values.len(), 1, 16], |[token, ..]| values[token]).tensor(&target.plain_device(), target.dtype())
}

fn write(target: &Target, step: &Step, values: &[f64]) {
    step.write(0, tokens(values, target), tokens(values, target)).unwrap();
}

fn written(target: &Target, cache: &mut KvCache, batch: &[(SequenceId, usize)], values: &[f64]) -> Step {
    let step = cache.reserve(batch).unwrap();
    write(target, &step, values);
    step
}

/// For so many queries of zeros, the mean of the values that each sees.
fn means(target: &Target, attention: Attention, queries: usize, keys: &CachedKeys) -> Result<Vec<f64>, AttentionError> {
    let out = target.forced(attention).try_forward_cached(tokens(&vec![0.0; queries], target), keys)?;
    Ok(Array::of(out).values.into_iter().step_by(16).collect())
}

#[track_caller]
fn assert_refused(result: Result<Vec<f64>, AttentionError>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

fn keys_of_a_freed_sequence(target: &Target) {
    let mut cache = cache(target);
    let (first, second) = (cache.open(), cache.open());
    let keys = written(target, &mut cache, &[(first, 1)], &[1.0]).keys(0).unwrap();
    let pool = Tensor::ones([2, 1, 16, 16], (&target.plain_device(), target.dtype()));
    let offsets = vector([0, 1], DType::I32, &target.plain_device());
    let all = [keys.with_tensors(pool.clone(), pool), keys.clone().query_offsets(offsets), keys];
    all.iter().for_each(|keys| assert_eq!(means(target, Attention::new(), 1, keys), Ok(vec![1.0])));

    cache.free(first).unwrap();
    let kept = written(target, &mut cache, &[(second, 1)], &[7.0]).keys(0).unwrap();
    for keys in &all {
        assert_refused(means(target, Attention::new(), 1, keys), &format!("{first} has been freed"));
        assert!(keys.validate(1).is_err());
    }
    // Nothing can take the pages of a cache that is gone.
    drop(cache);
    assert_eq!(means(target, Attention::new(), 1, &kept), Ok(vec![7.0]));
}

fn keys_follow_their_step(target: &Target) {
    let mut cache = cache(target);
    let (first, second) = (cache.open(), cache.open());
    let step = cache.reserve(&[(first, 2)]).unwrap();
    let keys = step.keys(0).unwrap();
    write(target, &step, &[1.0, 3.0]);
    assert_eq!(means(target, Attention::new(), 2, &keys), Ok(vec![2.0, 2.0]));

    cache.free(first).unwrap();
    cache.reserve_into(&step, &[(second, 1)]).unwrap();
    assert_refused(means(target, Attention::new(), 2, &keys), "has not written layer 0");
    write(target, &step, &[7.0, f64::NAN]);
    assert_eq!(means(target, Attention::new(), 2, &keys), Ok(vec![7.0, 0.0]));
    assert_eq!(means(target, Attention::new(), 1, &keys), Ok(vec![7.0]));
    cache.free(second).unwrap();
    assert_refused(means(target, Attention::new(), 2, &keys), &format!("{second} has been freed"));
}

/// The page still holds the first sequence's.
fn keys_that_were_never_written(target: &Target) {
    let mut cache = cache(target);
    let (first, second) = (cache.open(), cache.open());
    let step = written(target, &mut cache, &[(first, 1)], &[1.0]);
    assert_refused(means(target, Attention::new(), 1, &step.keys(1).unwrap()), "has not written layer 1");
    cache.free(first).unwrap();
    let keys = cache.reserve(&[(second, 1)]).unwrap().keys(0).unwrap();
    assert_refused(means(target, Attention::new(), 1, &keys), "has not written layer 0");
}

fn earlier_tokens_that_were_never_written(target: &Target) {
    let mut cache = cache(target);
    let sequence = cache.open();
    let _ = written(target, &mut cache, &[(sequence, 1)], &[1.0]);
    let late = cache.reserve(&[(sequence, 1)]).unwrap();
    let fork = cache.fork(sequence, 2).unwrap();
    let [own, forked] = [sequence, fork].map(|one| written(target, &mut cache, &[(one, 1)], &[6.0]).keys(0).unwrap());
    assert_refused(means(target, Attention::new(), 1, &own), &format!("{sequence} has earlier tokens"));
    // Steps may write in any order, but the fork's page is a copy.
    write(target, &late, &[2.0]);
    assert_rounds_to(&means(target, Attention::new(), 1, &own).unwrap(), [3.0], target.dtype());
    assert_refused(means(target, Attention::new(), 1, &forked), &format!("{fork} has earlier tokens"));
}

fn skipped_step_among_several(target: &Target) {
    let mut cache = cache(target);
    let sequence = cache.open();
    let [first, skipped, last] = [(); 3].map(|()| cache.reserve(&[(sequence, 1)]).unwrap());
    [&first, &last].into_iter().for_each(|step| write(target, step, &[1.0]));
    assert_refused(means(target, Attention::new(), 1, &last.keys(0).unwrap()), "has earlier tokens");
    write(target, &skipped, &[4.0]);
    assert_rounds_to(&means(target, Attention::new(), 1, &last.keys(0).unwrap()).unwrap(), [2.0], target.dtype());
}

/// As cross attention reads a cache: through a step that adds nothing.
fn other_queries_on_unwritten_tokens(target: &Target) {
    let mut cache = cache(target);
    let sequence = cache.open();
    let _ = written(target, &mut cache, &[(sequence, 2)], &[1.0, 3.0]);
    let (step, offsets) =
        (cache.reserve(&[(sequence, 0)]).unwrap(), vector([0, 1], DType::I32, &target.plain_device()));
    let read = |layer| means(target, Attention::new(), 1, &step.keys(layer).unwrap().query_offsets(offsets.clone()));
    assert_rounds_to(&read(0).unwrap(), [2.0], target.dtype());
    assert_refused(read(1), "has earlier tokens");
}

fn pools_that_do_not_fit(target: &Target) {
    let mut cache = cache(target);
    let batch = [(cache.open(), 20)];
    let keys = written(target, &mut cache, &batch, &[1.0; 20]).keys(0).unwrap();
    for shape in [[2, 1, 32, 16], [1, 1, 16, 16]] {
        let pool = Tensor::ones(shape, (&target.plain_device(), target.dtype()));
        let other = keys.with_tensors(pool.clone(), pool);
        assert_refused(means(target, Attention::new(), 20, &other), "at least 2 pages of 16 keys");
    }
}

fn queries_that_do_not_fit(target: &Target) {
    let mut cache = cache(target);
    let batch = [(cache.open(), 3), (cache.open(), 3)];
    let keys = written(target, &mut cache, &batch, &[1.0, 1.0, 1.0, 2.0, 2.0, 2.0]).keys(0).unwrap();
    for queries in [0, 2, 5, 7] {
        let expected = format!("q has {queries} tokens, but its step takes 6");
        assert_refused(means(target, Attention::new(), queries, &keys), &expected);
    }
    let one_each = keys.query_offsets(vector([0, 1, 2], DType::I32, &target.plain_device()));
    assert_rounds_to(&means(target, Attention::new(), 2, &one_each).unwrap(), [1.0, 2.0], target.dtype());
}

fn tensors_shorter_than_a_sequence(target: &Target) {
    let (mut cache, device) = (cache(target), target.plain_device());
    let sequence = cache.open();
    let _ = written(target, &mut cache, &[(sequence, 1)], &[1.0]);
    let keys = written(target, &mut cache, &[(sequence, 3)], &[2.0, 3.0, 6.0]).keys(0).unwrap();
    let hiding = |queries, keys| {
        Attention::new().mask(Mask::hide(Tensor::<4, Bool>::full([1, 1, queries, keys], false, &device)))
    };
    let biased = |queries, keys| Attention::new().bias(Tensor::zeros([1, 1, queries, keys], &device));
    let documents = |keys| Attention::new().mask(Mask::documents(Tensor::zeros([1, keys], &device)));
    for attention in [hiding(1, 2), hiding(3, 3), biased(3, 2), documents(3), documents(1)] {
        assert_refused(means(target, attention, 3, &keys), "keys, but a sequence has 4");
    }
    for attention in [hiding(2, 4), biased(2, 1)] {
        assert_refused(means(target, attention, 3, &keys), "covers 2 queries, but a sequence has 3");
    }
    for attention in [hiding(3, 4), hiding(5, 9), biased(1, 1), documents(4)] {
        assert_rounds_to(&means(target, attention, 3, &keys).unwrap(), [3.0; 3], target.dtype());
    }

    let last = keys.query_offsets(vector([0, 1], DType::I32, &device));
    assert_refused(means(target, hiding(1, 2), 1, &last), "keys, but a sequence has 4");

    // Of a user's own cache, the host knows only how the queries divide.
    let pool = Tensor::ones([1, 1, 4, 16], (&device, target.dtype()));
    let own = CachedKeys::contiguous(pool.clone(), pool, vector([4], DType::I32, &device));
    assert_refused(means(target, biased(2, 4), 3, &own), "covers 2 queries, but a sequence has 3");
}

/// A size that the user has named stays. That of a latent cache belongs to its own pools.
fn value_size_stays_with_other_tensors(target: &Target) {
    let config = KvCacheConfig::new(1, 1, 16, 2).with_dtype(target.dtype()).with_values_in_keys(Some(12));
    let mut cache = config.init(&target.device).unwrap();
    let sequence = cache.open();
    let step = cache.reserve(&[(sequence, 1)]).unwrap();
    step.write_keys(0, tokens(&[1.0], target)).unwrap();
    let (own, pool) = (step.keys(0).unwrap(), Tensor::ones([2, 1, 16, 16], (&target.plain_device(), target.dtype())));
    let other = |keys: CachedKeys| keys.with_tensors(pool.clone(), pool.clone());
    let size = |keys| Array::of(target.forced(Attention::new()).forward_cached(tokens(&[0.0], target), &keys)).shape[2];
    assert_eq!([own.clone(), other(own.clone()), other(own.value_size(8))].map(size), [12, 16, 8]);
}
