//! Weights of zero that meet an infinity or a NaN, and settings at the ends of their range.

use crate::harness::{Array, Case, Learned, Meaning, Pack, Target, assert_rounds_to, panic_message, vector};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, CacheError, KvCacheConfig, Mask, Packing, Score, lookup, select};

tests! {
    All: hidden_by_a_score_that_is_then_scaled, huge_hidden_value, nan_stays_in_its_part_of_a_table, largest_scales;
    Host: largest_sizes;
}

fn hidden_by_a_score_that_is_then_scaled(target: &Target) {
    let case = Case::new([1, 2, 70, 16], target.dtype()).learning(Array::full(&[2], 0.75));
    let build = |learned: &Learned<'_>| {
        let gains = lookup(learned.get::<1>(0));
        let rule = Score::from_fn(|score, at| select(at.distance.ge(0), score, f64::NEG_INFINITY) * gains.at(at.head));
        Attention::new().score(rule)
    };
    case.verify_learned(target, build, &Meaning::causal().scoring(|score, at, read| score * read.at(0, &[at.head])));
}

/// Its product with the incoming gradient overflows. On tensor cores, where that is a stated limit, it only just fits.
fn huge_hidden_value(target: &Target) {
    let (dtype, exponent) = if target.has_tensor_cores() { (DType::BF16, 122) } else { (DType::F32, 127) };
    let mut case = Case::new([1, 1, 200, 16], dtype);
    for key in [5, 130] {
        case.v.part_mut(&[0, 0, key]).fill(2f64.powi(exponent));
    }
    let masked = Attention::new().mask(Mask::keep(|at| (at.kv % 125).ne(5)));
    let meaning = || Meaning::keeping(|at| at.kv % 125 != 5);
    case.verify(target, &masked, &meaning());
    let biased = Score::from_fn(|score, at| select((at.kv % 125).ne(5), score, f64::NEG_INFINITY));
    case.verify(target, &Attention::new().score(biased), &meaning());
    let capped = meaning().scoring(|score, _, _| 4.0 * (score / 4.0).tanh());
    case.verify(target, &masked.score(Score::softcap(4.0)).deterministic(true), &capped);
}

/// A tile has more keys than the first sequence, and at those the rule reads the second's part of the table.
fn nan_stays_in_its_part_of_a_table(target: &Target) {
    let build = |learned: &Learned<'_>| {
        let table = lookup(learned.get::<1>(0));
        Attention::new().score(Score::from_fn(|score, at| score + table.at(at.batch * 3 + at.kv)))
    };
    let packing = Pack::of(&[3, 3]).packing(&target.device);
    for is_packed in [true, false] {
        let shape = if is_packed { [1, 1, 6, 16] } else { [2, 1, 3, 16] };
        let mut case = Case::new(shape, target.dtype()).learning_random(&[6]);
        let gradient = |case: &Case| match is_packed {
            true => case.run_packed(target, &packing, build).learned.remove(0).values,
            false => case.run_learned(target, build).learned.remove(0).values,
        };
        let clean = gradient(&case);
        case.v.part_mut(&[0, 0, 1])[0] = f64::NAN;
        let spoiled = gradient(&case);
        assert!(spoiled[..3].iter().all(|value| value.is_nan()), "{spoiled:?}");
        assert_rounds_to(&spoiled[3..], clean[3..].iter().copied(), DType::F32);
    }
}

/// Each query takes the value of the one key with the largest score, though that score overflows.
fn largest_scales(target: &Target) {
    let case = Case::cross([1, 1, 3, 16], [1, 150, 16], target.dtype()).ramp();
    let case = Case { q: case.q.map(|_| 1.0), k: case.v.clone(), ..case };
    for (scale, expected) in [(1e38, 150.0), (2.5e38, 150.0), (f32::MAX.into(), 150.0), (-2.5e38, 1.0)] {
        let results = case.clone().scale(scale).run(target, &Attention::new());
        assert_rounds_to(&results.out.values, [expected; 48], case.dtype);
        assert_eq!(results.lse.values, [scale.signum() * f64::INFINITY; 3]);
        assert!(results.v.values.iter().all(|value| value.is_finite()));
    }
}

fn largest_sizes(target: &Target) {
    let config = KvCacheConfig::new(1, 1, 16, 4);
    let mut cache = config.init(&target.device).unwrap();
    let batch: Vec<_> = (0..17).map(|_| (cache.open(), usize::MAX)).collect();
    assert!(matches!(cache.reserve(&batch[..16]), Err(CacheError::OutOfPages { free: 4, .. })));
    assert!(matches!(cache.reserve(&batch), Err(CacheError::OutOfPages { free: 4, .. })));
    assert_eq!(cache.free_pages(), 4);

    let huge = usize::MAX;
    let configs = [[huge, 1, 16, 4], [1, huge, 16, 4], [1, 1, huge, 4], [1, 1 << 32, 1 << 32, 4]]
        .map(|[layers, heads, size, pages]| KvCacheConfig::new(layers, heads, size, pages));
    for config in configs.into_iter().chain([config.with_value_size(Some(huge))]) {
        assert!(config.init(&target.device).unwrap_err().to_string().contains("size in bytes"));
    }

    let (packing, x) =
        (Packing::lengths(vector([1, 2], DType::I32, &target.device)), Tensor::<2>::ones([3, 4], &target.device));
    let messages = [
        panic_message(|| packing.positions(huge)),
        panic_message(|| packing.unpack::<3, 2, _>(x.clone(), [2, huge])),
        panic_message(|| packing.pack::<2, 3, _>(x.clone().reshape([2, 2, 3]), huge)),
    ];
    assert!(messages.iter().all(|message| message.contains("above the limit")), "{messages:?}");
}
