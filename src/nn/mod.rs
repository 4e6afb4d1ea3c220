//! Ready modules.
//!
//! [`MultiHeadAttention`] and [`TransformerEncoder`] stand in for Burn's own: change the import, and load
//! the same records. [`GroupedQueryAttention`] is the attention of a decoder such as Llama.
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

mod encoder;
mod grouped_query;
mod masks;
mod multi_head;
mod overrides;
mod projection;
mod rotary;

pub use encoder::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput, TransformerEncoderLayer};
pub use grouped_query::{GroupedQueryAttention, GroupedQueryAttentionConfig};
pub use multi_head::{MhaInput, MhaOutput, MultiHeadAttention, MultiHeadAttentionConfig};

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
fn assert_channels(tensor: &str, shape: &[usize], d_model: usize) {
    assert!(
        shape.last() == Some(&d_model),
        "the {tensor} has shape {shape:?}, but the module's `d_model` is {d_model}"
    );
    assert!(!shape.contains(&0), "the {tensor} has shape {shape:?}; pass at least one token");
}
