//! The two attentions that the model can train with.

use burn::tensor::{DType, Tensor, module, ops::AttentionModuleOptions};
use burn_flash_attention::{Attention, AttentionError, Mask};
use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Choice {
    /// This crate's
    Fused,
    /// Burn's own, which stores the score matrix
    Burn,
}

/// Causal attention in `dtype`, between f32 inputs and an f32 output.
pub struct CausalAttention {
    /// `None` stands for Burn's.
    fused: Option<Attention>,
    dtype: DType,
}

impl CausalAttention {
    pub fn new(choice: Choice, dtype: DType) -> Self {
        let fused = match choice {
            Choice::Fused => Some(Attention::new().mask(Mask::causal())),
            Choice::Burn => None,
        };
        Self { fused, dtype }
    }

    pub fn forward(&self, inputs: [Tensor<4>; 3]) -> Tensor<4> {
        let [q, k, v] = inputs.map(|input| input.cast(self.dtype));
        let out = match &self.fused {
            Some(attention) => attention.forward(q, k, v),
            None => {
                module::attention(q, k, v, None, None, AttentionModuleOptions { is_causal: true, ..Default::default() })
            }
        };
        out.cast(DType::F32)
    }

    /// What would run if q, k and v were all like `input`.
    pub fn plan(&self, input: &Tensor<4>) -> Result<String, AttentionError> {
        Ok(match &self.fused {
            Some(attention) => attention.plan(input, input, input)?.to_string(),
            None => "Burn's own, unfused".to_owned(),
        })
    }
}
