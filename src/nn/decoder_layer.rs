//! One layer of Burn's transformer decoder, with fused attention.

use super::{
    MultiHeadAttention, TransformerDecoderConfig,
    autoregressive::{Keys, Outputs, from_row},
    masks::Masks,
    residual::Residual,
};
use crate::{Attention, Precision};
use burn::{
    module::Module,
    nn::{
        Dropout, LayerNorm,
        transformer::{self as burns, PositionWiseFeedForward},
    },
    tensor::{Bool, Device, Tensor},
};

/// The input of a [`TransformerDecoder`](super::TransformerDecoder) or of one of its layers.
#[derive(Debug, Clone)]
#[must_use]
pub struct TransformerDecoderInput {
    target: Tensor<3>,
    memory: Tensor<3>,
    target_masks: Masks,
    memory_masks: Masks,
}

impl TransformerDecoderInput {
    /// `target` is `[B, S, d_model]`, and `memory`, an encoder's output, is `[B, Sm, d_model]`.
    pub fn new(target: Tensor<3>, memory: Tensor<3>) -> Self {
        Self { target, memory, target_masks: Masks::default(), memory_masks: Masks::default() }
    }

    /// Hides the target's keys where `mask`, `[B, S]`, is `true`.
    pub fn target_mask_pad(mut self, mask: Tensor<2, Bool>) -> Self {
        self.target_masks.padding = Some(mask);
        self
    }

    /// Hides the target's pairs where `mask`, `[B, S, S]`, is `true`.
    pub fn target_mask_attn(mut self, mask: Tensor<3, Bool>) -> Self {
        self.target_masks.pairs = Some(mask);
        self
    }

    /// The masks, score rules and other settings of the self-attention. A causal mask is cheapest here.
    pub fn target_attention(mut self, attention: Attention) -> Self {
        self.target_masks.attention = attention;
        self
    }

    /// Hides the memory's keys where `mask`, `[B, Sm]`, is `true`.
    pub fn memory_mask_pad(mut self, mask: Tensor<2, Bool>) -> Self {
        self.memory_masks.padding = Some(mask);
        self
    }

    /// Hides the pairs where `mask`, `[B, S, Sm]`, is `true`.
    pub fn memory_mask_attn(mut self, mask: Tensor<3, Bool>) -> Self {
        self.memory_masks.pairs = Some(mask);
        self
    }

    /// The masks, score rules and other settings of the cross attention.
    pub fn memory_attention(mut self, attention: Attention) -> Self {
        self.memory_masks.attention = attention;
        self
    }

    /// The target, which after a layer is that layer's output.
    pub fn into_target(self) -> Tensor<3> {
        self.target
    }

    /// With its tensors made into masks once, for all layers.
    pub(super) fn with_shared_tables(self) -> Self {
        let [target_masks, memory_masks] = self.attentions().map(|attention| Masks { attention, ..Masks::default() });
        Self { target_masks, memory_masks, ..self }
    }

    fn attentions(&self) -> [Attention; 2] {
        [&self.target_masks, &self.memory_masks].map(|masks| masks.clone().into_attention())
    }
}

/// One layer of a [`TransformerDecoder`](super::TransformerDecoder).
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct TransformerDecoderLayer {
    /// The attention to the memory.
    pub cross_attn: MultiHeadAttention,
    /// The attention to the target.
    pub self_attn: MultiHeadAttention,
    /// The feed-forward network.
    pub pwff: PositionWiseFeedForward,
    /// The normalisation between the two attentions.
    pub norm_1: LayerNorm,
    /// The normalisation before the feed-forward network.
    pub norm_2: LayerNorm,
    /// The normalisation at the layer's end, or at its start if `norm_first`.
    pub norm_3: LayerNorm,
    /// The dropout of what each part adds to its input.
    pub dropout: Dropout,
    /// Whether each part gets a normalised input, and not a normalised output.
    pub norm_first: bool,
}

impl From<burns::TransformerDecoderLayer> for TransformerDecoderLayer {
    fn from(layer: burns::TransformerDecoderLayer) -> Self {
        let burns::TransformerDecoderLayer { pwff, norm_1, norm_2, norm_3, dropout, norm_first, .. } = layer;
        let (cross_attn, self_attn) = (layer.cross_attn.into(), layer.self_attn.into());
        Self { cross_attn, self_attn, pwff, norm_1, norm_2, norm_3, dropout, norm_first }
    }
}

/// What [`TransformerDecoderLayer::forward_autoregressive_inference`] has computed so far.
#[derive(Debug, Clone)]
pub struct TransformerDecoderLayerAutoregressiveCache {
    /// Of the target, and of the memory.
    keys: [Keys; 2],
    outputs: Outputs,
}

impl TransformerDecoderLayerAutoregressiveCache {
    /// One that holds no token.
    pub fn empty() -> Self {
        Self { keys: Default::default(), outputs: Outputs::default() }
    }
}

impl TransformerDecoderLayer {
    /// A layer with new weights.
    ///
    /// # Panics
    ///
    /// Where [`TransformerDecoderConfig::init`] does.
    #[track_caller]
    pub fn new(config: &TransformerDecoderConfig, device: &Device) -> Self {
        burns::TransformerDecoderLayer::new(&config.burns(), device).into()
    }

    /// The same module at a [precision](super#precision). That is no part of a record.
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        let [cross_attn, self_attn] = [self.cross_attn, self.self_attn].map(|module| module.with_precision(precision));
        Self { cross_attn, self_attn, ..self }
    }

    /// Runs the layer, and gives the input of the next.
    ///
    /// # Panics
    ///
    /// Where [`MultiHeadAttention::forward`] does.
    pub fn forward(&self, input: TransformerDecoderInput) -> TransformerDecoderInput {
        let target = self.run(input.target.clone(), &input.memory, input.attentions(), &mut Default::default());
        TransformerDecoderInput { target, ..input }
    }

    /// Decodes as [`MultiHeadAttention::forward_cache`] does.
    pub fn forward_autoregressive_inference(
        &self,
        input: TransformerDecoderInput,
        cache: &mut TransformerDecoderLayerAutoregressiveCache,
    ) -> TransformerDecoderInput {
        let target = cache.outputs.extend(input.target.clone(), &mut cache.keys, |new, first, keys| {
            let attentions = input.attentions().map(|attention| from_row(&attention, first));
            self.run(new, &input.memory, attentions, keys)
        });
        TransformerDecoderInput { target, ..input }
    }

    /// The rows of `x` follow those that `keys` hold.
    fn run(&self, x: Tensor<3>, memory: &Tensor<3>, attentions: [Attention; 2], keys: &mut [Keys; 2]) -> Tensor<3> {
        let residual = Residual { dropout: &self.dropout, norm_first: self.norm_first };
        let [first, second, third] = match self.norm_first {
            true => [&self.norm_3, &self.norm_1, &self.norm_2],
            false => [&self.norm_1, &self.norm_2, &self.norm_3],
        };
        let (own, cross, memory) = (self.self_attn.heads(), self.cross_attn.heads(), [memory; 2].map(Tensor::clone));
        let x = residual.add(x, first, |x| own.attend(x.clone(), keys[0].push(&own, [x.clone(), x]), &attentions[0]));
        let x = residual.add(x, second, |x| cross.attend(x, keys[1].fixed(&cross, memory), &attentions[1]));
        residual.add(x, third, |x| own.products.feed_forward(&self.pwff, x))
    }
}
