//! The size of a run.

use burn::tensor::DType;

/// A size that Hopper's kernels take without padding.
pub const HEAD_SIZE: usize = 64;

pub struct Settings {
    pub layers: usize,
    pub heads: usize,
    /// Tokens in one window.
    pub context: usize,
    /// Windows in one step.
    pub batch: usize,
    pub steps: usize,
    pub learning_rate: f64,
    /// Of q, k and v. The weights and all other arithmetic are f32.
    pub attention_dtype: DType,
    pub sample_length: usize,
}

impl Settings {
    pub const GPU: Self = Self {
        layers: 4,
        heads: 4,
        context: 512,
        batch: 16,
        steps: 400,
        learning_rate: 2e-3,
        attention_dtype: DType::BF16,
        sample_length: 300,
    };

    /// Small enough for two cores.
    pub const CPU: Self = Self {
        layers: 2,
        heads: 1,
        context: 32,
        batch: 8,
        steps: 200,
        learning_rate: 5e-3,
        attention_dtype: DType::F32,
        sample_length: 120,
    };

    pub fn width(&self) -> usize {
        self.heads * HEAD_SIZE
    }
}
