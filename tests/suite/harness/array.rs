//! Tensors on the host, in f64.

use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_flash_attention::Precision;
use half::{bf16, f16};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::StandardNormal;

/// Row-major.
#[derive(Debug, Clone, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

pub fn round(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::from_f32(value as f32).to_f64(),
        DType::BF16 => bf16::from_f32(value as f32).to_f64(),
        DType::F64 => value,
        _ => f64::from(value as f32),
    }
}

/// As an operand of a product.
pub fn round_operand(value: f64, precision: Precision) -> f64 {
    match precision {
        Precision::Tf32 => f32::from_bits(((value as f32).to_bits() + (1 << 12)) & (u32::MAX << 13)).into(),
        Precision::Bf16 => round(value, DType::BF16),
        Precision::F16 => round(value, DType::F16),
        _ => value,
    }
}

/// The nearest value of e4m3, and of two the one whose last bit is zero.
pub fn round_to_e4m3(value: f64) -> f64 {
    let step = (value.abs().log2().floor().max(-6.0) - 3.0).exp2();
    (value / step).round_ties_even() * step
}

impl Array {
    pub fn from_fn<const D: usize>(shape: [usize; D], mut value: impl FnMut([usize; D]) -> f64) -> Self {
        let index = |mut flat: usize| {
            let mut index = [0; D];
            for axis in (0..D).rev() {
                (index[axis], flat) = (flat % shape[axis], flat / shape[axis]);
            }
            index
        };
        Self { shape: shape.into(), values: (0..shape.iter().product()).map(|flat| value(index(flat))).collect() }
    }

    pub fn full(shape: &[usize], value: f64) -> Self {
        Self { shape: shape.into(), values: vec![value; shape.iter().product()] }
    }

    /// Standard normal.
    pub fn random(shape: &[usize], seed: u64) -> Self {
        let values = StdRng::seed_from_u64(seed).sample_iter(StandardNormal).take(shape.iter().product()).collect();
        Self { shape: shape.into(), values }
    }

    pub fn of<const D: usize>(tensor: Tensor<D>) -> Self {
        Self { shape: tensor.dims().into(), values: tensor.into_data().iter().collect() }
    }

    pub fn tensor<const D: usize>(&self, device: &Device, dtype: DType) -> Tensor<D> {
        let data = TensorData::new(self.rounded(dtype).values, self.shape.clone());
        Tensor::from_data(data, (device, dtype))
    }

    pub fn map(&self, change: impl Fn(f64) -> f64) -> Self {
        Self { shape: self.shape.clone(), values: self.values.iter().copied().map(change).collect() }
    }

    pub fn rounded(&self, dtype: DType) -> Self {
        self.map(|value| round(value, dtype))
    }

    pub fn dims(&self) -> [usize; 4] {
        self.shape[..].try_into().expect("four axes")
    }

    /// Where the elements under the leading indices `index` lie.
    pub fn range(&self, index: &[usize]) -> std::ops::Range<usize> {
        let len: usize = self.shape[index.len()..].iter().product();
        let start = index.iter().zip(&self.shape).fold(0, |start, (index, size)| start * size + index) * len;
        start..start + len
    }

    pub fn part(&self, index: &[usize]) -> &[f64] {
        &self.values[self.range(index)]
    }

    pub fn part_mut(&mut self, index: &[usize]) -> &mut [f64] {
        let range = self.range(index);
        &mut self.values[range]
    }

    /// These tokens of a batch of one.
    pub fn rows(&self, tokens: &[usize]) -> Self {
        let [_, heads, _, size] = self.dims();
        let values = (0..heads).flat_map(|head| tokens.iter().flat_map(move |&token| self.part(&[0, head, token])));
        Self { shape: vec![1, heads, tokens.len(), size], values: values.copied().collect() }
    }

    /// The largest magnitude among the finite values.
    pub fn largest(&self) -> f64 {
        self.values.iter().filter(|value| value.is_finite()).fold(0.0, |largest, value| value.abs().max(largest))
    }
}
