//! Heads of more than 256 channels on tensor cores, and caches whose values lie in their keys.

use crate::harness::{Array, Case, Learned, Meaning, Pack, Stored, Target, as_batch, as_pack, launched, vector};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{
    Attention, AttentionError, CacheError, CachedKeys, Engine, KvCacheConfig, Mask, Score, lookup,
};

tests! {
    TensorCores: splits_merge_in_the_kernel, one_query_of_many_heads, each_size, uneven_sizes, under_rules, in_packs, in_caches, few_queries_and_few_keys, on_a_small_card,
        backward_need_not_fit;
    All: latent_cache, latent_cache_misused;
}

const SIZES: [(usize, usize); 4] = [(320, 320), (384, 384), (512, 512), (576, 512)];

fn causal() -> Attention {
    Attention::new().mask(Mask::causal())
}

fn verify_sizes(target: &Target, sizes: &[(usize, usize)], attention: &Attention) {
    let [queries, keys] = target.size([70, 135], [200, 333]);
    for (&(size, value_size), &dtype) in sizes.iter().zip(target.dtypes().iter().cycle()) {
        let case = Case::cross([1, 2, queries, size], [1, keys, value_size], dtype).with_lse_gradient();
        case.verify(target, attention, &Meaning::causal());
    }
}

fn each_size(target: &Target) {
    verify_sizes(target, &SIZES, &causal());
}

fn uneven_sizes(target: &Target) {
    verify_sizes(target, &[(576, 576), (259, 13), (24, 300)], &causal());
}

fn on_a_small_card(target: &Target) {
    let x = Tensor::<4>::empty([1, 1, 500, 576], (&target.device, target.dtype()));
    let attention = causal().shared_memory_limit(99 << 10);
    assert_eq!(attention.plan(&x, &x, &x).unwrap().engine(), Some(Engine::Ampere));
    if target.engine == Some(Engine::Ampere) {
        verify_sizes(target, &[(576, 512), (384, 384), (576, 576)], &attention);
    }
}

/// Hopper's backward needs more than this.
fn backward_need_not_fit(target: &Target) {
    verify_sizes(target, &[(512, 512)], &causal().shared_memory_limit(150 << 10));
}

fn under_rules(target: &Target) {
    let case =
        Case::cross([2, 2, 70, 320], [1, 300, 320], target.dtype()).learning_random(&[2]).learning_random(&[2, 99]);
    let lengths = [300, 77];
    let build = |learned: &Learned<'_>| {
        let table = lookup(learned.get::<2>(1));
        Attention::new()
            .mask(Mask::keep(|at| ((at.kv / 70 + at.head) % 3).ne(0)))
            .mask(Mask::key_lengths(vector(lengths.map(i64::from), DType::I32, &target.device)))
            .score(Score::from_fn(|score, at| score * 0.5 + table.at((at.head, at.distance))))
            .sinks(learned.get(0))
    };
    let meaning = Meaning::keeping(|at| (at.kv / 70 + at.head) % 3 != 0 && at.kv < lengths[at.batch as usize])
        .scoring(|score, at, read| score * 0.5 + read.at(1, &[at.head, at.distance]));
    case.verify_learned(target, build, &meaning.with_sinks(0));
}

fn case_of(pack: &Pack, heads: [usize; 2], (size, value_size): (usize, usize), dtype: DType) -> Case {
    let [queries, keys] = pack.tokens();
    Case::cross([1, heads[0], queries, size], [heads[1], keys, value_size], dtype)
}

fn in_packs(target: &Target) {
    let pack = Pack::of(&[70, 0, 1, 130, 5]).between(3, 2);
    let mut case = case_of(&pack, [2, 1], (384, 320), target.dtype());
    let clean = case.run_packed(target, &pack.packing(&target.device), |_| causal());
    case.assert_meets(&clean, &Meaning::causal().within(&pack));
    for array in [&mut case.q, &mut case.k, &mut case.v] {
        [2, 209].into_iter().for_each(|token| array.part_mut(&[0, 0, token]).fill(f64::NAN));
    }
    case.run_packed(target, &pack.packing(&target.device), |_| causal()).assert_equal(&clean);
}

fn in_caches(target: &Target) {
    let pack = Pack::cross(&[1, 2, 37, 1], &[target.size(700, 3000), 64, 90, 0]);
    let case = case_of(&pack, [6, 2], (512, 384), target.dtype());
    for stored in
        [Stored::contiguous(&case, &pack, 3003), Stored::paged(&case, &pack, 16), Stored::paged(&case, &pack, 128)]
    {
        let (keys, q) = (
            stored.keys_of(&pack, case.dtype, &target.plain_device()),
            case.q.tensor(&target.plain_device(), case.dtype),
        );
        let results = as_batch(target.forced(causal()).forward_cached_with_lse(as_pack(q), &keys));
        case.assert_outputs_meet(target, results, &Meaning::causal().within(&pack));
    }
}

fn few_queries_and_few_keys(target: &Target) {
    for (queries, keys, merge) in [(9, 1500, "attention_combine"), (600, 40, "attention_sum_splits")] {
        let case = Case::cross([1, 2, queries, 320], [1, keys, 320], target.dtype());
        let (results, kernels) = launched(target, || case.run(target, &Attention::new()));
        case.assert_meets(&results, &Meaning::full());
        assert!(kernels.contains(&merge), "{kernels:?}");
    }
}

/// The batch seems to need few splits, but one sequence has them all. They take several rounds, and a round's last group
/// may have a single member.
fn splits_merge_in_the_kernel(target: &Target) {
    let device = target.plain_device();
    for steps in [17, 66] {
        let pack = Pack::cross(&[[3].as_slice(), &[0; 60]].concat(), &[[steps * 64].as_slice(), &[0; 60]].concat());
        let case = case_of(&pack, [2, 1], (320, 264), target.dtype()).learning_random(&[2]);
        let keys = Stored::paged(&case, &pack, 16).keys_of(&pack, case.dtype, &device);
        let attention = target.forced(causal()).sinks(case.learned[0].tensor(&device, DType::F32));
        for _ in 0..2 {
            let q = as_pack(case.q.tensor(&device, case.dtype));
            let (results, kernels) = launched(target, || attention.forward_cached_with_lse(q, &keys));
            case.assert_outputs_meet(target, as_batch(results), &Meaning::causal().with_sinks(0).within(&pack));
            assert!(
                !kernels.contains(&"attention_combine") && keys.splits()[0][0] > 16,
                "{kernels:?} {:?}",
                keys.splits()
            );
        }
    }
}

fn latent_cache(target: &Target) {
    let sizes = if target.has_tensor_cores() { &[(576, 512), (328, 264), (72, 64)][..] } else { &[(24, 16)] };
    for (&(size, value_size), &dtype) in sizes.iter().zip(target.dtypes().iter().cycle()) {
        let (lengths, device) = ([target.size(150, 2100), 33], target.plain_device());
        let pack = Pack::cross(&[2, 1], &lengths);
        let case = case_of(&pack, [target.size(5, 40), 1], (size, value_size), dtype);
        let v = Array::from_fn(case.v.dims(), |[_, _, token, channel]| case.k.part(&[0, 0, token])[channel]);
        let case = Case { v, ..case };
        let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| as_pack(array.tensor(&device, dtype)));

        let config = KvCacheConfig::new(2, 1, size, 140).with_values_in_keys(Some(value_size)).with_dtype(dtype);
        let mut cache = config.init(&device).unwrap();
        let batch = lengths.map(|length| (cache.open(), length));
        let step = cache.reserve(&batch).unwrap();
        step.write_keys(0, k.clone()).unwrap();
        step.write(1, k, v).unwrap();
        for layer in [0, 1] {
            let keys = step.keys(layer).unwrap().query_offsets(pack.offsets(&device)[0].clone());
            let (results, kernels) =
                launched(target, || target.forced(causal()).forward_cached_with_lse(q.clone(), &keys));
            case.assert_outputs_meet(target, as_batch(results), &Meaning::causal().within(&pack));
            let loads_once = target.engine == Some(Engine::Hopper) && size > 256;
            assert_eq!(kernels.contains(&"attention_hopper_latent_forward"), loads_once, "{kernels:?}");
            assert!(!kernels.contains(&"attention_copy"), "{kernels:?}");
        }
    }
}

/// With one query, a slot holds two heads. Values in the keys let a step start before the last has ended.
fn one_query_of_many_heads(target: &Target) {
    let device = target.plain_device();
    for (heads, lengths) in [(128, vec![target.size(700, 4000), 0, 64, 65]), (36, vec![130; target.size(3, 20)])] {
        let pack = Pack::cross(&vec![1; lengths.len()], &lengths);
        let case = case_of(&pack, [heads, 1], (576, 512), target.dtype());
        let v = Array::from_fn(case.v.dims(), |[_, _, token, channel]| case.k.part(&[0, 0, token])[channel]);
        let case = Case { v, ..case };
        let (stored, q) = (Stored::paged(&case, &pack, 16), as_pack(case.q.tensor(&device, case.dtype)));
        let pool = stored.pools[0].tensor::<4>(&device, case.dtype);
        let keys =
            stored.keys(vector(pack.lengths(), DType::I32, &device), case.dtype).with_tensors(pool.clone(), pool);
        let results = target.forced(causal()).forward_cached_with_lse(q, &keys.value_size(512));
        case.assert_outputs_meet(target, as_batch(results), &Meaning::causal().within(&pack));
    }
    Case::cross([2, 68, 1, 320], [2, 150, 320], target.dtype()).verify(target, &causal(), &Meaning::causal());
}

fn latent_cache_misused(target: &Target) {
    let (device, config) = (target.plain_device(), KvCacheConfig::new(1, 1, 16, 2).with_dtype(target.dtype()));
    let ones = |size| Tensor::<3>::ones([1, 1, size], (&device, target.dtype()));
    let is_refused = |result: Result<(), CacheError>| {
        matches!(result, Err(CacheError::InvalidSetting { setting: "values_in_keys", .. }))
    };
    for (size, value_size) in [(0, None), (17, None), (8, Some(4))] {
        assert!(is_refused(
            config.clone().with_values_in_keys(Some(size)).with_value_size(value_size).init(&device).map(drop)
        ));
    }
    let [plain, latent] = [None, Some(8)].map(|size| {
        let mut cache = config.clone().with_values_in_keys(size).init(&device).unwrap();
        let batch = [(cache.open(), 1)];
        cache.reserve(&batch).unwrap()
    });
    assert!(is_refused(plain.write_keys(0, ones(16))));
    assert!(matches!(latent.write(0, ones(16), ones(16)), Err(CacheError::TensorMismatch { tensor: "v", .. })));
    latent.write(0, ones(16), ones(8) * 2).unwrap();
    let out = Array::of(target.forced(causal()).forward_cached(ones(16), &latent.keys(0).unwrap()));
    assert!(out.shape == [1, 1, 8] && out.values.iter().all(|value| value.is_nan()), "{:?}", out.values);

    let pool = ones(16).unsqueeze::<4>();
    let keys = CachedKeys::contiguous(pool.clone(), pool, vector([1], DType::I32, &device)).value_size(17);
    assert!(matches!(
        causal().try_forward_cached(ones(16), &keys),
        Err(AttentionError::ValueSize { size: 17, channels: 16, .. })
    ));
}
