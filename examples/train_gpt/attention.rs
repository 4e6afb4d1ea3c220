//! The two attentions that the model can train with.

use burn::tensor::{DType, Device, Tensor, module, ops::AttentionModuleOptions};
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
    /// Where the fused kernels run, which need not be where the model is.
    device: Device,
}

impl CausalAttention {
    pub fn new(choice: Choice, dtype: DType, device: &Device) -> Self {
        let fused = match choice {
            Choice::Fused => Some(Attention::new().mask(Mask::causal())),
            Choice::Burn => None,
        };
        Self { fused, dtype, device: device.clone() }
    }

    pub fn forward(&self, inputs: [Tensor<4>; 3]) -> Tensor<4> {
        let [q, k, v] = inputs.map(|input| input.cast(self.dtype));
        let out = match &self.fused {
            Some(attention) => {
                let home = q.device();
                let device = if home.is_autodiff() { self.device.clone().autodiff() } else { self.device.clone() };
                attention.forward(q.to_device(&device), k.to_device(&device), v.to_device(&device)).to_device(&home)
            }
            None => {
                module::attention(q, k, v, None, None, AttentionModuleOptions { is_causal: true, ..Default::default() })
            }
        };
        out.cast(DType::F32)
    }

    /// What would run in training if q, k and v all had this shape.
    pub fn plan(&self, shape: [usize; 4]) -> Result<String, AttentionError> {
        let input = &Tensor::empty(shape, (&self.device, self.dtype)).autodiff().require_grad();
        Ok(match &self.fused {
            Some(attention) => attention.plan(input, input, input)?.to_string(),
            None => "Burn's own, unfused".to_owned(),
        })
    }
}
