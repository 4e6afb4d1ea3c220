//! The masks that Burn's attention modules take.

use crate::{Attention, Mask};
use burn::tensor::{Bool, Tensor};

#[derive(Debug, Clone, Default)]
pub(super) struct Masks {
    pub padding: Option<Tensor<2, Bool>>,
    pub pairs: Option<Tensor<3, Bool>>,
    pub attention: Attention,
}

impl Masks {
    /// Layers that share the result share its tile tables.
    pub fn into_attention(self) -> Attention {
        let hidden = [
            self.padding.map(|padding| padding.unsqueeze_dims(&[1, 2])),
            self.pairs.map(|pairs| pairs.unsqueeze_dim(1)),
        ];
        hidden.into_iter().flatten().map(Mask::hide).fold(self.attention, Attention::mask)
    }
}

/// Gives an input type, whose field `masks` holds them, the setters of Burn's.
macro_rules! mask_setters {
    () => {
        /// Hides the keys where `mask_pad`, `[B, Sk]`, is `true`.
        pub fn mask_pad(mut self, mask_pad: Tensor<2, Bool>) -> Self {
            self.masks.padding = Some(mask_pad);
            self
        }

        /// Hides the pairs where `mask_attn`, `[B, Sq, Sk]`, is `true`. For a causal mask, pass
        /// [`Mask::causal`](crate::Mask::causal) through [`attention`](Self::attention), which needs no such tensor.
        pub fn mask_attn(mut self, mask_attn: Tensor<3, Bool>) -> Self {
            self.masks.pairs = Some(mask_attn);
            self
        }

        /// Starts from the masks, score rules and other settings of `attention`. The dropout stays the module's,
        /// and another rate is reported through `log`.
        pub fn attention(mut self, attention: Attention) -> Self {
            self.masks.attention = attention;
            self
        }
    };
}
pub(super) use mask_setters;
