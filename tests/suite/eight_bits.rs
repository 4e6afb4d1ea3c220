//! The forward pass at `Precision::Fp8`.

use crate::harness::{Array, Case, Pack, Target, as_pack, relative_error, round_to_e4m3, vector};
use burn::tensor::{DType, Device, Tensor};
use burn_flash_attention::{Attention, AttentionError, CachedKeys, Engine, Mask, Precision, Score};

tests! {
    Hopper: each_type_and_head_size, masks_and_rules, exact_values_stay_exact, long_sums_keep_their_terms,
        outliers_do_half_the_harm, hidden_keys_do_no_harm, nan_shows, keys_of_uneven_sizes, maxima_that_creep_up;
    All: calls_that_are_refused;
}

/// e4m3 rounds a value by 2.7% in the root mean square, and an output has one such error from its weights and one from
/// its values: 3.8%. Each of q and k adds 0.7% to a score.
const BOUND: f64 = 0.045;

fn inputs(case: &Case, device: &Device, dtype: DType) -> [Tensor<4>; 3] {
    [&case.q, &case.k, &case.v].map(|array| array.tensor(device, dtype))
}

fn in_fp8(target: &Target, case: &Case, attention: &Attention) -> [Array; 2] {
    let [q, k, v] = inputs(case, &target.plain_device(), case.dtype);
    let (out, lse) = attention.clone().precision(Precision::Fp8).forward_with_lse(q, k, v);
    assert_eq!(out.dtype(), case.dtype);
    [Array::of(out), Array::of(lse)]
}

/// In f32, on the host. `build` makes the attention for a device.
fn exact(case: &Case, build: impl Fn(&Device) -> Attention) -> [Array; 2] {
    let [q, k, v] = inputs(case, &Device::flex(), DType::F32);
    let (out, lse) = build(&Device::flex()).forward_with_lse(q, k, v);
    [Array::of(out), Array::of(lse)]
}

#[track_caller]
fn verify(target: &Target, case: &Case, build: impl Fn(&Device) -> Attention) {
    let ([out, lse], [exact_out, exact_lse]) =
        (in_fp8(target, case, &build(&target.plain_device())), exact(case, build));
    let error = relative_error(&out, &exact_out);
    assert!(error < BOUND, "{:?} {:?} is off by {error}", case.dtype, case.q.shape);
    for (got, expected) in lse.values.iter().zip(&exact_lse.values) {
        assert!(got == expected || (got - expected).abs() < 0.1, "a log-sum-exp is {got}, not {expected}");
    }
}

fn each_type_and_head_size(target: &Target) {
    let shapes = [
        (DType::BF16, 128, 128),
        (DType::F16, 256, 256),
        (DType::F32, 64, 64),
        (DType::BF16, 20, 36),
        (DType::F32, 192, 136),
    ];
    for (dtype, size, value_size) in shapes {
        for [queries, keys] in [[1, 1], [200, target.size(333, 3333)]] {
            let case = Case::cross([2, 4, queries, size], [2, keys, value_size], dtype);
            verify(target, &case, |_| Attention::new().mask(Mask::causal()));
        }
    }
}

fn masks_and_rules(target: &Target) {
    let case = Case::cross([2, 2, 400, 128], [1, 304, 128], DType::BF16);
    let bias = Array::random(&[1, 2, 400, 304], 9).rounded(DType::BF16);
    verify(target, &case, |_| Attention::new().mask(Mask::last_keys(100)).scale(-0.05));
    verify(target, &case, |device| Attention::new().bias(bias.tensor(device, DType::BF16)));
    verify(target, &case, |device| {
        Attention::new()
            .mask(Mask::keep(|at| (at.q / 128).ne(at.kv / 128) & (at.kv % 7).ne(at.head)))
            .mask(Mask::key_lengths(vector([0, 290], DType::I32, device)))
            .score(Score::softcap(3.0))
            .score(Score::alibi(Tensor::from_data([0.01, 0.003], device)))
            .sinks(Tensor::from_data([1.0, -1.0], device))
    });
}

/// A scale that these keys shared would leave the small ones nothing, and the large ones are hidden.
fn keys_of_uneven_sizes(target: &Target) {
    let case = Case::cross([1, 1, 128, 64], [1, 512, 64], DType::BF16);
    let k = Array::from_fn(case.k.dims(), |[.., token, channel]| {
        case.k.part(&[0, 0, token])[channel] * if token % 200 == 7 { 256.0 } else { 1.0 }
    });
    verify(target, &Case { k, ..case }, |_| Attention::new().mask(Mask::keep(|at| (at.kv % 200).ne(7))));
}

/// Each step's scores are a little larger than the last one's, so maxima lag, and catch up every few steps.
fn maxima_that_creep_up(target: &Target) {
    for (size, rise) in [(64, 0.3), (256, 0.5), (256, 3.0)] {
        let case = Case::cross([1, 1, 100, size], [1, 1280, size], DType::F32);
        let with_first = |array: &Array, first: &dyn Fn(usize) -> f64| {
            Array::from_fn(
                array.dims(),
                |[.., token, i]| if i == 0 { first(token) } else { array.part(&[0, 0, token])[i] / 2.0 },
            )
        };
        let q = with_first(&case.q, &|_| (size as f64).sqrt());
        let case = Case { q, k: with_first(&case.k, &|key| rise * (key as f64 / 128.0 - 9.0)), ..case };
        verify(target, &case, |_| Attention::new());
        let largest = |device: &Device, precision| {
            let [q, k, v] = inputs(&case, device, DType::F32);
            Array::of(Attention::new().precision(precision).forward_with_max_score(q, k, v).1).values
        };
        let (got, expected) =
            (largest(&target.plain_device(), Precision::Fp8), largest(&Device::flex(), Precision::Exact));
        assert!(got.iter().zip(&expected).all(|(got, expected)| (got - expected).abs() < 0.1), "{got:?} {expected:?}");
    }
}

/// Each query has one key, whose value is a code of its step's scale. So a value in the wrong place cannot hide.
fn exact_values_stay_exact(target: &Target) {
    let case = Case::new([1, 1, 300, 256], DType::F16);
    let v = Array::from_fn(case.v.dims(), |[.., token, channel]| {
        let code = if channel % 64 == 0 { 448.0 } else { round_to_e4m3(case.v.part(&[0, 0, token])[channel] * 8.0) };
        code * 0.25f64.powi(token as i32 / 128 + channel as i32 / 128)
    });
    let case = Case { v, ..case };
    assert_eq!(in_fp8(target, &case, &Attention::new().mask(Mask::last_keys(1)))[0].values, case.v.values);
}

/// All terms have one sign, and the errors of rounding them cancel. The tensor cores' own sums would lose most of them.
fn long_sums_keep_their_terms(target: &Target) {
    let case = Case::cross([1, 1, 8, 128], [1, target.size(4096, 131_072), 128], DType::F32);
    let case = Case { q: case.q.map(|value| value / 2.0), v: case.v.map(|value| value + 3.0), ..case };
    let error = relative_error(&in_fp8(target, &case, &Attention::new())[0], &exact(&case, |_| Attention::new())[0]);
    assert!(error < 0.005, "{error}");
}

/// One value in a thousand gets a second term that is ten times as large. The other side rounds q, k and v with one scale
/// each, and nothing else.
fn outliers_do_half_the_harm(target: &Target) {
    for size in [64, 128, 256] {
        let case = Case::new([1, target.size(1, 4), target.size(1024, 4096), size], DType::F32);
        let [q, k, v] = [(&case.q, 20), (&case.k, 30), (&case.v, 40)].map(|(array, seed)| {
            let [chance, term] = [seed, seed + 1].map(|seed| Array::random(&array.shape, seed).values);
            let with_outlier =
                |flat: usize| array.values[flat] + if chance[flat] > 3.09 { 10.0 * term[flat] } else { 0.0 };
            Array { shape: array.shape.clone(), values: (0..chance.len()).map(with_outlier).collect() }
        });
        let case = Case { q, k, v, ..case };
        let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| {
            let scale = array.largest() / 448.0;
            array.map(|value| round_to_e4m3(value / scale) * scale)
        });
        let [[truth, _], [per_tensor, _]] =
            [&case, &Case { q, k, v, ..case.clone() }].map(|case| exact(case, |_| Attention::new()));
        let errors = [&in_fp8(target, &case, &Attention::new())[0], &per_tensor].map(|out| relative_error(out, &truth));
        println!("head size {size}: {errors:.4?}");
        assert!(errors[0] <= errors[1] / 2.0, "head size {size}: {errors:?}");
    }
}

/// Past `key_lengths` there may be anything. A key that another mask hides spoils no other.
fn hidden_keys_do_no_harm(target: &Target) {
    let (clean, device) = (Case::new([1, 1, 200, 64], DType::BF16), target.plain_device());
    let mut spoiled = clean.clone();
    for (token, junk) in (150..200).zip([f64::NAN, f64::INFINITY, 1e30].into_iter().cycle()) {
        spoiled.v.part_mut(&[0, 0, token]).fill(junk);
        [token, token - 150].into_iter().for_each(|token| spoiled.k.part_mut(&[0, 0, token]).fill(junk));
    }
    let build = |device: &Device| {
        Attention::new().mask(Mask::key_lengths(vector([150], DType::I32, device)) & Mask::keep(|at| at.kv.ge(50)))
    };
    let attention = build(&device);
    let error = relative_error(&in_fp8(target, &spoiled, &attention)[0], &exact(&clean, build)[0]);
    assert!(error < BOUND, "{error}");
}

/// Integers have no NaN, and neither format has an infinity.
fn nan_shows(target: &Target) {
    for junk in [f64::NAN, f64::INFINITY] {
        let mut case = Case::new([1, 3, 4, 64], DType::BF16);
        for (head, array) in [&mut case.q, &mut case.k, &mut case.v].into_iter().enumerate() {
            array.part_mut(&[0, head, 1])[9] = junk;
        }
        let [out, _] = in_fp8(target, &case, &Attention::new());
        let count = |head: usize| out.part(&[0, head]).iter().filter(|value| value.is_nan()).count();
        assert_eq!([0, 1, 2].map(count), [64, 4 * 64, 4]);
    }
}

fn calls_that_are_refused(target: &Target) {
    let (device, fp8) = (&target.device, target.forced(Attention::new().precision(Precision::Fp8)));
    let x = |size: usize| Tensor::<4>::zeros([1, 1, 16, size], (device, DType::F16));
    let of_batch = |attention: Attention, q: Tensor<4>| attention.try_forward(q.clone(), q.clone(), q).map(drop);
    let (pack, cached) = (as_pack(x(64)), CachedKeys::contiguous(x(64), x(64), vector([16], DType::I32, device)));
    let calls = match target.engine {
        Some(Engine::Hopper) => vec![
            (of_batch(fp8.clone(), x(64).require_grad()), "it has no backward pass"),
            (of_batch(fp8.clone(), x(320)), "head sizes up to 256, not 320"),
            (of_batch(fp8.clone().batch_invariant(true), x(64)), "not `batch_invariant`"),
            (fp8.try_forward_cached(pack.clone(), &cached).map(drop), "`KvCacheConfig::with_fp8`"),
            (
                fp8.try_forward_packed(pack.clone(), pack.clone(), pack, &Pack::of(&[16]).packing(device)).map(drop),
                "not a pack",
            ),
        ],
        _ => vec![(of_batch(fp8, x(64)), "only the Hopper engine has it")],
    };
    for (outcome, expected) in calls {
        let error = outcome.unwrap_err();
        assert!(matches!(error, AttentionError::Fp8Unfit { .. }) && error.to_string().contains(expected), "{error}");
    }
}
