//! A cache that stores its keys and values in eight bits.

use crate::{
    cached::multiprocessors,
    harness::{
        Array, Case, Meaning, Pack, Target, as_batch, as_pack, assert_equal, launched, round_to_e4m3, vector,
        write_tokens,
    },
    kv_cache::{assert_means, means, tokens},
};
use burn::tensor::{DType, Tensor};
use burn_flash_attention::{Attention, CachedKeys, KvCacheConfig, Mask, Precision, Rotary, Score};

tests! {
    All: values_round_to_the_nearest_code, decoding_and_prefill, head_sizes, latent_and_wide_heads, under_rules,
        rows_out_of_range_are_nan, rotary_appends;
    Engines: one_launch_appends;
    TensorCores: long_even_weights, f32_at_a_precision_of_16_bits;
    Ampere: four_tiles_for_each_multiprocessor;
    Host: it_takes_half_the_bytes;
}

/// What the cache keeps of each row: e4m3, times the least power of two with which the row fits.
fn dequantized(rows: &Array) -> Array {
    let row = |row: &[f64]| {
        let scale = (row.iter().fold(1e-30, |largest, value| value.abs().max(largest)) / 448.0).log2().ceil().exp2();
        row.iter().map(|value| round_to_e4m3(value / scale) * scale).collect::<Vec<_>>()
    };
    Array { shape: rows.shape.clone(), values: rows.values.chunks(rows.shape[3]).flat_map(row).collect() }
}

/// Neighbouring rows get different scales.
fn uneven(case: Case) -> Case {
    let [k, v] = [(&case.k, 3), (&case.v, 7)].map(|(array, period)| {
        let scale = |head: usize, token: usize| 0.5f64.powi(((token + head) % period) as i32);
        let values = Array::from_fn(array.dims(), |[_, head, token, channel]| {
            array.part(&[0, head, token])[channel] * scale(head, token)
        });
        values.rounded(case.dtype)
    });
    Case { k, v, ..case }
}

/// The keys of a pack, in pages that have held NaN before.
fn stored(target: &Target, case: &Case, pack: &Pack, page_size: usize, is_latent: bool) -> CachedKeys {
    let (device, [_, heads, _, size], value_size) = (target.plain_device(), case.k.dims(), case.v.shape[3]);
    let pages = pack.lengths().map(|length| (length as usize).div_ceil(page_size)).sum();
    let config = KvCacheConfig::new(1, heads, size, pages).with_page_size(page_size).with_value_size(Some(value_size));
    let config =
        config.with_values_in_keys(is_latent.then_some(value_size)).with_dtype(case.dtype).with_fp8(Some(true));
    let mut cache = config.init(&device).unwrap();
    let earlier = cache.open();
    let [k, v] =
        [size, value_size].map(|size| Tensor::full([pages * page_size, heads, size], f32::NAN, (&device, case.dtype)));
    cache.reserve(&[(earlier, pages * page_size)]).unwrap().write(0, k, v).unwrap();
    cache.free(earlier).unwrap();

    let sequences: Vec<_> = pack
        .sequences()
        .map(|(_, queries, keys)| (cache.open(), keys.start, keys.end - queries.len(), keys.end))
        .collect();
    let old: Vec<_> = sequences.iter().map(|&(sequence, first, new, _)| (sequence, first..new)).collect();
    _ = write_tokens(&mut cache, case, &old, &device);
    let new: Vec<_> = sequences.iter().map(|&(sequence, _, new, end)| (sequence, new..end)).collect();
    write_tokens(&mut cache, case, &new, &device)
}

/// Against the oracle on the dequantised cache.
#[track_caller]
fn verify<'a>(
    target: &Target,
    case: &Case,
    pack: &'a Pack,
    keys: &CachedKeys,
    attention: Attention,
    meaning: Meaning<'a>,
) {
    let (q, k) = (as_pack(case.q.tensor(&target.plain_device(), case.dtype)), dequantized(&case.k));
    let results = as_batch(target.forced(attention).precision(case.precision).forward_cached_with_lse(q, keys));
    let is_latent = case.v == first_channels(&case.k, case.v.shape[3].min(case.k.shape[3]));
    let v = if is_latent { first_channels(&k, case.v.shape[3]) } else { dequantized(&case.v) };
    Case { k, v, ..case.clone() }.assert_outputs_meet(target, results, &meaning.within(pack));
}

fn first_channels(rows: &Array, size: usize) -> Array {
    let [batch, heads, tokens, _] = rows.dims();
    Array::from_fn([batch, heads, tokens, size], |[batch, head, token, channel]| {
        rows.part(&[batch, head, token])[channel]
    })
}

#[track_caller]
fn verify_causal(target: &Target, case: &Case, pack: &Pack, page_size: usize, is_latent: bool) {
    let keys = stored(target, case, pack, page_size, is_latent);
    verify(target, case, pack, &keys, Attention::new().mask(Mask::causal()), Meaning::causal());
}

/// A sequence of one key gives its value as it is stored. The rows hold every code, and every tie between two.
fn values_round_to_the_nearest_code(target: &Target) {
    let pack = Pack::of(&[1; 12]);
    let v = Array::from_fn([1, 1, 12, 256], |[.., token, channel]| {
        let magnitude = match (channel / 16, channel % 16) {
            (0, sixteenths) => sixteenths as f64 / 1024.0,
            (exponent, sixteenths) => ((16 + sixteenths) as f64 * 2f64.powi(exponent as i32 - 11)).min(448.0),
        };
        magnitude
            * [1.0, -128.0, 1.0 / 16.0, 1.125, -1.25, 0.0][token % 6]
            * if token / 6 == channel % 2 { -1.0 } else { 1.0 }
    });
    for &dtype in target.dtypes() {
        let case = Case { v: v.rounded(dtype), ..Case::cross([1, 1, 12, 16], [1, 12, 256], dtype).ramp() };
        let q = as_pack(case.q.tensor(&target.plain_device(), dtype));
        let out = target.forced(Attention::new()).forward_cached(q, &stored(target, &case, &pack, 16, false));
        assert_eq!(Array::of(out).values, dequantized(&case.v).values);
    }
}

fn decoding_and_prefill(target: &Target) {
    let decoding = Pack::cross(&[1; 4], &[target.size(1500, 9000), 1, 64, 130]);
    let mixed = Pack::cross(&[1, 5, 0, 70, 131], &[target.size(300, 1500), 21, 40, 200, 131]);
    for &dtype in target.dtypes() {
        for (pack, page_size) in [(&decoding, 16), (&mixed, 32)] {
            let size = if target.has_tensor_cores() { 128 } else { 32 };
            verify_causal(target, &uneven(pack.case([8, 2], size, dtype)), pack, page_size, false);
        }
    }
}

/// Such a step gets small cubes and short steps, though its sequences are not short.
fn four_tiles_for_each_multiprocessor(target: &Target) {
    let sequences = multiprocessors(target);
    let lengths: Vec<_> = (0..sequences).map(|sequence| 1030 + sequence % 40).collect();
    let pack = Pack::cross(&vec![1; sequences], &lengths);
    verify_causal(target, &uneven(pack.case([8, 4], 32, DType::BF16)), &pack, 16, false);
}

fn head_sizes(target: &Target) {
    let shapes = [([3, 3], 8, 8), ([7, 1], 20, 36), ([4, 2], 64, 80), ([32, 1], 192, 128), ([6, 2], 256, 256)];
    for ([heads, key_heads], size, value_size) in shapes {
        for pack in [Pack::cross(&[1, 1], &[300, 17]), Pack::cross(&[20, 2], &[90, 17])] {
            let [queries, keys] = pack.tokens();
            let case = Case::cross([1, heads, queries, size], [key_heads, keys, value_size], target.dtype());
            verify_causal(target, &uneven(case), &pack, 16, false);
        }
    }
}

fn latent_and_wide_heads(target: &Target) {
    let pack = Pack::cross(&[1, 3], &[target.size(200, 3000), 70]);
    let [queries, keys] = pack.tokens();
    for (size, value_size, is_latent) in [(576, 512, true), (72, 40, true), (320, 320, false)] {
        for &dtype in target.dtypes().iter().step_by(2) {
            let case = uneven(Case::cross([1, 4, queries, size], [1, keys, value_size], dtype));
            let v = if is_latent { first_channels(&case.k, value_size) } else { case.v.clone() };
            verify_causal(target, &Case { v, ..case }, &pack, 16, is_latent);
        }
    }
}

fn under_rules(target: &Target) {
    let device = target.plain_device();
    for queries in [[1, 2, 1], [90, 1, 7]] {
        let pack = Pack::cross(&queries, &[1100, 70, 300]);
        let case = uneven(pack.case([6, 2], 32, target.dtype()).learning_random(&[6]));
        let attention = Attention::new()
            .mask(Mask::last_keys(600) & Mask::keep(|at| (at.kv / 100 % 3).ne(1)))
            .mask(Mask::key_lengths(vector([1100, 0, 290], DType::I32, &device)))
            .score(Score::softcap(3.0))
            .sinks(case.learned[0].tensor(&device, DType::F32));
        let meaning = Meaning::keeping(|at| {
            (0..600).contains(&at.distance) && at.kv / 100 % 3 != 1 && at.kv < [1100, 0, 290][at.batch as usize]
        });
        let meaning = meaning.scoring(|score, _, _| 3.0 * (score / 3.0).tanh()).with_sinks(0);
        verify(target, &case, &pack, &stored(target, &case, &pack, 16, false), attention, meaning);
    }
}

/// A sum that is too coarse would lose the later keys, since all terms have one sign.
fn long_even_weights(target: &Target) {
    for queries in [1, 40] {
        let pack = Pack::cross(&[queries], &[target.size(4096, 131_072)]);
        let case = pack.case([1, 1], 64, DType::F16);
        let [q, v] =
            [case.q.map(|value| value / 32.0), case.v.map(|value| value + 3.0)].map(|array| array.rounded(case.dtype));
        verify_causal(target, &Case { q, v, ..case }, &pack, 16, false);
    }
}

/// Only q has to be copied for that.
fn f32_at_a_precision_of_16_bits(target: &Target) {
    for pack in [Pack::cross(&[1], &[500]), Pack::cross(&[70], &[200])] {
        let case = Case { precision: Precision::Bf16, ..uneven(pack.case([4, 2], 64, DType::F32)) };
        verify_causal(target, &case, &pack, 16, false);
    }
}

fn rows_out_of_range_are_nan(target: &Target) {
    let config = KvCacheConfig::new(2, 1, 16, 5).with_dtype(target.dtype()).with_fp8(Some(true));
    let mut cache = config.init(&target.device).unwrap();
    let batch = [(); 5].map(|()| (cache.open(), 1));
    let values = tokens([-57_344.0, 58_000.0, f64::INFINITY, f64::NAN, 0.0], target);
    let out = Array::of(means(target, &cache.reserve(&batch).unwrap(), values));
    assert_eq!([0, 4].map(|row| out.part(&[row])[0]), [-57_344.0, 0.0]);
    assert!(out.values[16..64].iter().all(|value| value.is_nan()), "{out:?}");
}

fn rotary_appends(target: &Target) {
    let (device, case) = (target.plain_device(), Case::new([1, 2, 20, 16], target.dtype()));
    let [q, k, v] = [&case.q, &case.k, &case.v].map(|array| as_pack(array.tensor(&device, case.dtype)));
    let mut cache = KvCacheConfig::new(2, 2, 16, 2).with_dtype(case.dtype).with_fp8(Some(true)).init(&device).unwrap();
    let (sequence, rotary) = (cache.open(), Rotary::new(Tensor::from_data([1.0, 0.1], &device)));
    let step = cache.reserve(&[(sequence, 20)]).unwrap();
    let turned = rotary.forward_cached([q.clone(), k.clone(), v.clone()], step.positions(), &step, 0).unwrap();
    step.write(1, rotary.forward(q, k, step.positions()).1, v).unwrap();
    let [got, expected] =
        [0, 1].map(|layer| target.forced(Attention::new()).forward_cached(turned.clone(), &step.keys(layer).unwrap()));
    assert_equal(&Array::of(got), &Array::of(expected));
}

fn one_launch_appends(target: &Target) {
    let config = KvCacheConfig::new(2, 1, 16, 1).with_dtype(target.dtype()).with_fp8(Some(true));
    let mut cache = config.init(&target.device).unwrap();
    let sequence = cache.open();
    let (step, new) = (cache.reserve(&[(sequence, 1)]).unwrap(), tokens([17.0], target));
    let ((), kernels) = launched(target, || step.write(0, new.clone(), new.clone()).unwrap());
    assert_eq!(kernels, ["attention_append_fp8"]);
    assert_means(means(target, &step, new), &[16.0]);
}

/// A cache that is too large names its size: here 2^44 keys and values, each with a scale of four bytes.
fn it_takes_half_the_bytes(target: &Target) {
    let config = KvCacheConfig::new(1 << 12, 1 << 12, 128, 1 << 16).with_dtype(DType::BF16);
    for (fp8, bytes) in [(None, 512u64), (Some(false), 512), (Some(true), 264)] {
        let message = config.clone().with_fp8(fp8).init(&target.device).unwrap_err().to_string();
        assert!(message.contains(&(bytes << 44).to_string()), "{message}");
    }
}
