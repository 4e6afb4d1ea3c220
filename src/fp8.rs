//! The rows of an FP8 cache on the host, for backends that have none of this crate's kernels, and for the reference.
//!
//! Burn has no type of eight bits, so each element of an f32 tensor holds four codes.

use burn::tensor::{DType, Tensor, TensorData};
use burn_flash_attention_kernels::fp8::{HIGHEST_SCALE, LARGEST_E4M3, e4m3_byte, e4m3_words, lowest_scale};
use std::{array, sync::LazyLock};

const SIGN: u8 = 0x80;

/// What each code without its sign stands for. The last is NaN, which no row holds.
static MAGNITUDES: LazyLock<[f32; 127]> = LazyLock::new(|| {
    array::from_fn(|code| match (code as i32 / 8, code % 8) {
        (0, mantissa) => mantissa as f32 / 512.0,
        (exponent, mantissa) => (8 + mantissa) as f32 * 2f32.powi(exponent - 10),
    })
});

/// The nearest code, and of two the even one.
fn encode(value: f32) -> u8 {
    let above = MAGNITUDES.partition_point(|&magnitude| magnitude < value.abs()).max(1);
    let middle = (MAGNITUDES[above - 1] + MAGNITUDES[above]) / 2.0;
    let is_below = value.abs() < middle || (value.abs() == middle && above % 2 == 1);
    (above - usize::from(is_below)) as u8 | if value.is_sign_negative() { SIGN } else { 0 }
}

fn decode(code: u8) -> f32 {
    MAGNITUDES[usize::from(code & !SIGN)] * if code & SIGN == 0 { 1.0 } else { -1.0 }
}

/// The codes of `[.., .., .., channels]`, and the scale of each row.
pub(crate) fn quantize(rows: Tensor<4>) -> [Tensor<4>; 2] {
    let ([batch, heads, tokens, size], device) = (rows.dims(), rows.device());
    let exponents = lowest_scale(crate::check::float_type(rows.dtype()))..=HIGHEST_SCALE;
    let (mut words, mut scales) = (Vec::new(), Vec::new());
    for row in rows.into_data().iter::<f32>().collect::<Vec<_>>().chunks(size) {
        let largest = row.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap_or(0.0);
        let scale = exponents.clone().map(|exponent| 2f32.powi(exponent)).find(|scale| largest <= LARGEST_E4M3 * scale);
        let mut bytes = vec![[0; 4]; e4m3_words(size)];
        for (channel, value) in row.iter().enumerate() {
            bytes.as_flattened_mut()[e4m3_byte(channel)] = scale.map_or(0, |scale| encode(value / scale));
        }
        words.extend(bytes.into_iter().map(f32::from_le_bytes));
        scales.push(scale.unwrap_or(f32::NAN));
    }
    [(words, e4m3_words(size)), (scales, 1)].map(|(values, width)| {
        Tensor::from_data(TensorData::new(values, [batch, heads, tokens, width]), (&device, DType::F32))
    })
}

/// The first `size` channels that some rows of `codes` stand for, with one of the `scales` each, in f32.
pub(crate) fn dequantize(codes: Tensor<4>, scales: Tensor<4>, size: usize) -> Tensor<4> {
    let ([batch, heads, tokens, width], device) = (codes.dims(), codes.device());
    let (codes, scales) = (codes.into_data(), scales.into_data());
    let rows = codes.as_bytes().chunks(4 * width).zip(scales.iter::<f32>());
    let values = rows.flat_map(|(row, scale)| (0..size).map(move |channel| decode(row[e4m3_byte(channel)]) * scale));
    Tensor::from_data(TensorData::new(values.collect(), [batch, heads, tokens, size]), (&device, DType::F32))
}
