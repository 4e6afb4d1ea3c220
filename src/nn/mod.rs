//! Ready modules.
//!
//! [`MultiHeadAttention`], [`CrossAttention`], [`TransformerEncoder`] and [`TransformerDecoder`] stand in for Burn's own:
//! change the import, and load the same records. [`GroupedQueryAttention`] is the attention of a decoder such as Llama,
//! and [`MultiHeadLatentAttention`] that of DeepSeek.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! // Was: use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
//! use burn_flash_attention::nn::{TransformerEncoderConfig, TransformerEncoderInput};
//!
//! # let device = Device::flex();
//! let encoder = TransformerEncoderConfig::new(32, 64, 4, 2).init(&device);
//! let out = encoder.forward(TransformerEncoderInput::new(Tensor::ones([2, 10, 32], &device)));
//! assert_eq!(out.dims(), [2, 10, 32]);
//! ```
//!
//! Their projections and feed-forward layers go through [`linear`](crate::linear()), and their norms through
//! [`layer_norm`](crate::layer_norm) and [`rms_norm`](crate::rms_norm).
//!
//! # Precision
//!
//! Burn has no autocast, so each module takes a [`Precision`](crate::Precision) for weights of f32, through its
//! `with_precision`. A config has that field too, unless it is Burn's. With `Bf16` or `F16` it casts its input and weights, runs its products and its attention
//! in that type, and casts its output back. Weights, their gradients, layer norms and residual sums stay in f32. `Exact`
//! keeps TF32 out of both, but for the two products that a latent cache absorbs, which are Burn's. Weights of another type are multiplied as they are.
//!
//! `Fp8` is `Bf16` with [eight bits](crate::Precision::Fp8) in the attention, which it has for weights of any type. So it
//! serves batches without gradients, and any other call is an error.

mod autoregressive;
mod cross_attention;
mod decoder;
mod decoder_layer;
mod encoder;
mod encoder_layer;
mod frequencies;
mod grouped_query;
mod grouped_query_config;
mod heads;
mod latent;
mod latent_config;
mod masks;
mod multi_head;
mod overrides;
mod projection;
mod residual;

pub use cross_attention::{CrossAttention, CrossAttentionCache, CrossAttentionConfig};
pub use decoder::{TransformerDecoder, TransformerDecoderAutoregressiveCache, TransformerDecoderConfig};
pub use decoder_layer::{TransformerDecoderInput, TransformerDecoderLayer, TransformerDecoderLayerAutoregressiveCache};
pub use encoder::{
    TransformerEncoder, TransformerEncoderAutoregressiveCache, TransformerEncoderConfig, TransformerEncoderInput,
};
pub use encoder_layer::{TransformerEncoderLayer, TransformerEncoderLayerAutoregressiveCache};
pub use grouped_query::GroupedQueryAttention;
pub use grouped_query_config::GroupedQueryAttentionConfig;
pub use latent::MultiHeadLatentAttention;
pub use latent_config::MultiHeadLatentAttentionConfig;
pub use multi_head::{MhaCache, MhaInput, MhaOutput, MultiHeadAttention, MultiHeadAttentionConfig};

use burn::module::Initializer;

/// That of Burn's attention modules.
fn default_initializer() -> Initializer {
    Initializer::KaimingUniform { gain: 1.0 / 3f64.sqrt(), fan_out_only: false }
}

/// Each argument is a setting's name and value.
#[track_caller]
fn assert_divides(part: (&str, usize), whole: (&str, usize)) {
    assert!(
        part.1 > 0 && whole.1 > 0 && whole.1.is_multiple_of(part.1),
        "`{}` is {} and `{}` is {}; the second must be a multiple of the first, and neither 0",
        part.0,
        part.1,
        whole.0,
        whole.1
    );
}

#[track_caller]
fn assert_channels(tensor: &str, shape: &[usize], (setting, channels): (&str, usize)) {
    assert!(
        shape.last() == Some(&channels),
        "the {tensor} has shape {shape:?}, but the module's `{setting}` is {channels}"
    );
    assert!(!shape.contains(&0), "the {tensor} has shape {shape:?}; pass at least one token");
}

#[track_caller]
fn assert_positions(tokens: usize, positions: &burn::tensor::Tensor<1, burn::tensor::Int>) {
    let [given] = positions.dims();
    assert!(given == tokens, "the input has {tokens} tokens, but there are {given} positions");
}

#[track_caller]
fn assert_cache_fits(cached: usize, layers: usize) {
    assert!(
        cached == layers,
        "the cache is for {cached} layers, and the module has {layers}; take it from this module"
    );
}
