//! A cache that gives tokens up: truncation, accepted branches and windows. `properties::pages` mixes them at random.

use crate::{
    harness::{Array, Case, Meaning, Target, as_batch, as_pack, launched, vector},
    kv_cache::{SIZE, assert_means, cache, fill, means, tokens},
};
use burn::tensor::{DType, Tensor, capture};
use burn_flash_attention::{Attention, CacheError, KvCache, KvCacheConfig, Mask, Score, Step, lookup, overwrite};

tests! {
    All: truncation_needs_no_page, branch_moves_its_keys_too, window_equals_one_pass, returned_pages_are_not_read;
    Engines: long_text_in_a_few_pages;
    Host: outdated_steps_are_refused, unwritten_nodes_stay_unwritten, both_caches_or_neither, mistakes_are_named;
}

fn windowed(target: &Target, window: usize, pages: usize) -> KvCacheConfig {
    KvCacheConfig::new(1, 1, SIZE, pages).with_dtype(target.dtype()).with_window(Some(window))
}

fn window_means(target: &Target, window: usize, step: &Step, values: Tensor<3>) -> Tensor<3> {
    step.write(0, values.zeros_like(), values.clone()).unwrap();
    let attention = target.forced(Attention::new().mask(Mask::last_keys(window)));
    attention.forward_cached(values.zeros_like(), &step.keys(0).unwrap())
}

fn truncation_needs_no_page(target: &Target) {
    let mut cache = cache(2, target.dtype(), &target.device);
    let sequence = cache.open();
    fill(target, &mut cache, sequence, 18, 1.0);
    fill(target, &mut cache, sequence, 2, f64::NAN);
    assert_eq!(launched(target, || cache.truncate(sequence, 18)), (Ok(()), Vec::new()));
    assert_means(means(target, &cache.reserve(&[(sequence, 1)]).unwrap(), tokens([20.0], target)), &[2.0]);
}

/// The branch crosses the end of a page that a fork shares, and two heads differ.
fn branch_moves_its_keys_too(target: &Target) {
    let (device, case) = (target.plain_device(), Case::cross([1, 2, 1, SIZE], [2, 36, SIZE], target.dtype()));
    let (prefix, nodes) = (13, [0, 2, 3, 7, 20]);
    let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| as_pack(array.tensor(&device, case.dtype)));
    let mut cache = KvCacheConfig::new(2, 2, SIZE, 6).with_dtype(case.dtype).init(&device).unwrap();
    let write = |cache: &mut KvCache, sequence, first: usize, count: usize| {
        let step = cache.reserve(&[(sequence, count)]).unwrap();
        let [k, v] = [&k, &v].map(|all| all.clone().narrow(0, first, count));
        (0..2).for_each(|layer| step.write(layer, k.clone(), v.clone()).unwrap());
        step
    };
    let sequence = cache.open();
    let _ = write(&mut cache, sequence, 0, 35);
    let fork = cache.fork(sequence, 35).unwrap();
    cache.keep_branch(sequence, prefix, &nodes).unwrap();
    let is_kept = |key: usize| key < prefix || key == 35 || nodes.contains(&(key - prefix));
    for (own, meaning) in [(sequence, Meaning::keeping(|at| is_kept(at.kv as usize))), (fork, Meaning::full())] {
        let step = write(&mut cache, own, 35, 1);
        for layer in 0..2 {
            let results =
                target.forced(Attention::new()).forward_cached_with_lse(q.clone(), &step.keys(layer).unwrap());
            case.assert_outputs_meet(target, as_batch(results), &meaning);
        }
    }
}

/// Rules and their tensors see the positions of the whole sequence.
fn window_equals_one_pass(target: &Target) {
    let (device, length) = (target.plain_device(), 120);
    let case = Case::cross([1, 2, length, SIZE], [1, length, SIZE], target.dtype()).learning_random(&[length]);
    let table = lookup(case.learned[0].tensor::<1>(&device, DType::F32));
    let mask = Mask::last_keys(20) & Mask::key_lengths(vector([110], DType::I32, &device));
    let rule = Score::from_fn(|score, at| score + table.at(at.kv) * table.at(at.position));
    let attention = target.forced(Attention::new().mask(mask).score(rule));
    let inputs = [&case.q, &case.k, &case.v].map(|array| as_pack(array.tensor(&device, case.dtype)));

    let mut cache = windowed(target, 20, 4).init(&device).unwrap();
    let sequence = cache.open();
    let attend = |count: usize| {
        let [q, k, v] = inputs.clone().map(|input| input.narrow(0, cache.length(sequence).unwrap(), count));
        let step = cache.reserve(&[(sequence, count)]).unwrap();
        step.write(0, k, v).unwrap();
        attention.forward_cached_with_lse(q, &step.keys(0).unwrap())
    };
    let (outs, lses) = [50, 1, 1, 15, 1, 30, 1, 1, 20].map(attend).into_iter().unzip();
    let meaning = Meaning::keeping(|at| (0..20).contains(&at.distance) && at.kv < 110)
        .scoring(|score, at, read| score + read.at(0, &[at.kv]) * read.at(0, &[at.position]));
    case.assert_outputs_meet(target, as_batch((Tensor::cat(outs, 0), Tensor::cat(lses, 0))), &meaning);
}

fn returned_pages_are_not_read(target: &Target) {
    let mut cache = windowed(target, 4, 3).init(&target.device).unwrap();
    let (own, other) = (cache.open(), cache.open());
    let mut add = |sequence, values: Vec<f64>| {
        window_means(target, 4, &cache.reserve(&[(sequence, values.len())]).unwrap(), tokens(values, target))
    };
    add(own, vec![1.0; 36]);
    assert_means(add(own, vec![5.0]), &[2.0]);
    add(other, vec![f64::NAN; 32]);
    assert_means(add(own, vec![9.0]), &[4.0]);
}

/// Values repeat every 128 tokens, so every full window has one mean. Two cores get chunks in place of most single tokens.
fn long_text_in_a_few_pages(target: &Target) {
    let (mut cache, room) = (windowed(target, 128, 16).init(&target.device).unwrap(), target.size(100, 1));
    let sequence = cache.open();
    let (step, input) = (cache.reserve(&[(sequence, room)]).unwrap(), tokens(vec![0.0; room], target));
    let mut graph = capture(&target.plain_device(), || window_means(target, 128, &step, input.clone()));
    cache.truncate(sequence, 0).unwrap();
    for first in (0..100_000).step_by(room) {
        cache.reserve_into(&step, &[(sequence, room)]).unwrap();
        overwrite(&input, tokens((first..first + room).map(|position| (position % 128) as f64), target)).unwrap();
        // SAFETY: the tensors that the graph reads are alive, and nothing else uses the device.
        let out = unsafe { graph.replay() }.clone();
        if first % 1000 == 900 {
            assert_means(out, &vec![63.5; room]);
        }
    }
    assert_eq!(cache.length(sequence), Ok(100_000));
}

fn outdated_steps_are_refused(target: &Target) {
    let mut cache = windowed(target, 4, 3).init(&target.device).unwrap();
    let (sequence, attention) = (cache.open(), Attention::new().mask(Mask::last_keys(4)));
    for is_truncated in [true, false] {
        cache.truncate(sequence, 0).unwrap();
        let (step, values) = (cache.reserve(&[(sequence, 20)]).unwrap(), tokens([1.0; 20], target));
        window_means(target, 4, &step, values.clone());
        let keys = step.keys(0).unwrap();
        cache.truncate(sequence, 20).unwrap();
        assert!(attention.try_forward_cached(values.clone(), &keys).is_ok());
        match is_truncated {
            true => cache.truncate(sequence, 19).unwrap(),
            false => drop(cache.reserve(&[(sequence, 1)]).unwrap()),
        }
        let errors = [
            attention.try_forward_cached(values.clone(), &keys).unwrap_err().to_string(),
            step.write(0, values.clone(), values).unwrap_err().to_string(),
        ];
        assert!(errors.iter().all(|error| error.contains("has been truncated or has given up a page")), "{errors:?}");
    }
}

/// The node that stays comes from a step that begins past the sequence's new end.
fn unwritten_nodes_stay_unwritten(target: &Target) {
    let mut cache = cache(2, target.dtype(), &target.device);
    let sequence = cache.open();
    fill(target, &mut cache, sequence, 10, 1.0);
    let _ = cache.reserve(&[(sequence, 3)]).unwrap();
    cache.keep_branch(sequence, 2, &[0, 9]).unwrap();
    cache.truncate(sequence, 4).unwrap();
    let (step, one) = (cache.reserve(&[(sequence, 1)]).unwrap(), tokens([1.0], target));
    step.write(0, one.clone(), one.clone()).unwrap();
    assert!(Attention::new().try_forward_cached(one, &step.keys(0).unwrap()).is_err());
    cache.truncate(sequence, 3).unwrap();
    assert_means(means(target, &cache.reserve(&[(sequence, 1)]).unwrap(), tokens([5.0], target)), &[2.0]);
}

fn both_caches_or_neither(target: &Target) {
    let mut local = windowed(target, 4, 4).init(&target.device).unwrap();
    let mut global = cache(2, target.dtype(), &target.device);
    let (near, far) = (local.open(), global.open());
    let [first, second] = KvCache::reserve_all([(&mut local, &[(near, 20)]), (&mut global, &[(far, 20)])]).unwrap();
    let errors = [
        KvCache::reserve_all([(&mut local, &[(near, 13)]), (&mut global, &[(far, 13)])]).err(),
        KvCache::reserve_all_into([(&mut local, &first, &[(near, 13)]), (&mut global, &second, &[(far, 13)])]).err(),
    ];
    assert!(errors.iter().all(|error| matches!(error, Some(CacheError::OutOfPages { .. }))), "{errors:?}");
    assert_eq!((local.length(near), local.free_pages(), global.length(far)), (Ok(20), 2, Ok(20)));
    assert_eq!(Array::of(window_means(target, 4, &first, tokens([2.0; 20], target))).largest(), 2.0);
    KvCache::reserve_all_into([(&mut local, &first, &[(near, 12)]), (&mut global, &second, &[(far, 12)])]).unwrap();
    assert_eq!((local.length(near), local.free_pages(), global.length(far)), (Ok(32), 3, Ok(32)));
}

fn mistakes_are_named(target: &Target) {
    let config = windowed(target, 8, 4).with_window_slack(Some(2));
    let mut cache = config.init(&target.device).unwrap();
    let (sequence, one) = (cache.open(), tokens([1.0], target));
    window_means(target, 8, &cache.reserve(&[(sequence, 30)]).unwrap(), tokens([1.0; 30], target));
    let step = cache.reserve(&[(sequence, 1)]).unwrap();
    window_means(target, 8, &step, one.clone());
    let keys = step.keys(0).unwrap();
    let attend = |mask, keys| Attention::new().mask(mask).try_forward_cached(one.clone(), keys).err().map(Into::into);
    let requeried = keys.clone().query_offsets(vector([0, 1], DType::I32, &target.device));
    let mistakes: [(Option<CacheError>, &str); 12] = [
        (attend(Mask::causal(), &keys), "window of 8 keys, and the mask has no band"),
        (attend(Mask::last_keys(9), &keys), "`Mask::last_keys(8)`"),
        (attend(Mask::last_keys(8) & Mask::causal_top_left(), &keys), "leave out `causal_top_left`"),
        (attend(Mask::last_keys(8), &requeried), "leave out `query_offsets`"),
        (cache.truncate(sequence, 27).err(), "back to 27 tokens, since its window has kept only what 28 or more need"),
        (cache.fork(sequence, 27).err(), "`window_slack`"),
        (cache.truncate(sequence, 32).err(), "has 31 tokens, so it has no prefix of 32"),
        (cache.keep_branch(sequence, 28, &[1, 1]).err(), "the nodes are [1, 1]"),
        (cache.keep_branch(sequence, 28, &[3]).err(), "has 3 tokens after the prefix"),
        (cache.reserve(&[(sequence, usize::MAX)]).err(), "`max_length` of 536870912"),
        (config.clone().with_window(Some(0)).init(&target.device).err(), "`window` is 0"),
        (config.with_window(None).init(&target.device).err(), "`window_slack` is 2; pass a `window`"),
    ];
    for (error, expected) in mistakes {
        let message = error.unwrap_or_else(|| panic!("no error says `{expected}`")).to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(cache.truncate(sequence, 28), Ok(()));
}
