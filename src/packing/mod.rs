//! Sequences of different lengths in one tensor.

mod padding;

use crate::{
    AttentionError,
    placement::{Placement, read, validate_offsets},
};
use burn::tensor::{Int, Tensor};
use burn_flash_attention_kernels::Sequences;

/// Where the sequences lie in packed tensors, `[tokens, H, D]`. See
/// [`forward_packed`](crate::Attention::forward_packed).
///
/// Its tensors stay on the device and may be of any integer type. Wrong values never make a kernel
/// hang, or read or write out of bounds: an offset is clamped to the tokens, and raised to the largest
/// before it. [`validate`](Self::validate) names such a fault.
///
/// It is cheap to clone. Build it once for each batch and share it among the layers, so that they share
/// its schedule of tiles.
///
/// ```
/// # use burn::tensor::{Device, Distribution, Int, Tensor};
/// # use burn_flash_attention::{Attention, Mask, Packing};
/// # let device = Device::flex();
/// let padded = Tensor::<4>::random([2, 5, 4, 16], Distribution::Default, &device); // [B, S, H, D]
/// let packing = Packing::lengths(Tensor::<1, Int>::from_data([3, 5], &device));
///
/// let x: Tensor<3> = packing.pack(padded, 8);
/// let out = Attention::new().mask(Mask::causal()).forward_packed(x.clone(), x.clone(), x, &packing);
/// let out: Tensor<4> = packing.unpack(out, [2, 5]);
/// assert_eq!(out.dims(), [2, 5, 4, 16]);
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Packing {
    pub(crate) placement: Placement,
    is_cross: bool,
}

impl Packing {
    /// Sequence `i` is the tokens `offsets[i]..offsets[i + 1]`, of q and k alike.
    pub fn offsets(offsets: Tensor<1, Int>) -> Self {
        Self { is_cross: false, ..Self::cross(offsets.clone(), offsets) }
    }

    /// As [`offsets`](Self::offsets), with the keys' apart from the queries'.
    pub fn cross(query_offsets: Tensor<1, Int>, key_offsets: Tensor<1, Int>) -> Self {
        let sequences =
            Sequences::Offsets { queries: query_offsets.into_dispatch(), keys: key_offsets.into_dispatch() };
        Self { placement: Placement::new(sequences), is_cross: true }
    }

    /// Sequences of these lengths follow each other from the first token on.
    pub fn lengths(lengths: Tensor<1, Int>) -> Self {
        Self { placement: Placement::new(Sequences::Lengths(lengths.into_dispatch())), is_cross: false }
    }

    /// A sequence starts at the first token, and at each token whose id is 0. `ids` is `[tokens]`.
    pub fn position_ids(ids: Tensor<1, Int>) -> Self {
        Self { placement: Placement::new(Sequences::Positions(ids.into_dispatch())), is_cross: false }
    }

    /// Reads the tensors, and names the first value that is wrong for packs of so many tokens.
    /// This waits for the device, which no call does.
    pub fn validate(&self, query_tokens: usize, key_tokens: usize) -> Result<(), AttentionError> {
        self.check_tokens(query_tokens, key_tokens)?;
        crate::check::check_packed_shapes(query_tokens, &self.placement.sequences)?;
        match &self.placement.sequences {
            Sequences::Offsets { queries, keys } if self.is_cross => {
                validate_offsets("the tensor of query offsets", &read(queries), query_tokens)?;
                validate_offsets("the tensor of key offsets", &read(keys), key_tokens)
            }
            Sequences::Offsets { queries, .. } => {
                validate_offsets("the tensor of offsets", &read(queries), query_tokens)
            }
            Sequences::Lengths(lengths) => validate_lengths(&read(lengths), query_tokens),
            Sequences::Positions(ids) => validate_position_ids(&read(ids)),
            Sequences::Dense | Sequences::Cached { .. } => unreachable!("a packing is made of none of these"),
        }
    }

    pub(crate) fn check_tokens(&self, queries: usize, keys: usize) -> Result<(), AttentionError> {
        if self.is_cross || queries == keys { Ok(()) } else { Err(AttentionError::TokenCount { queries, keys }) }
    }
}

fn validate_lengths(lengths: &[i128], tokens: usize) -> Result<(), AttentionError> {
    let mut total = 0;
    for (index, &value) in lengths.iter().enumerate() {
        total += value;
        let fault = match value {
            ..0 => "which is negative".to_owned(),
            _ if total > tokens as i128 => format!("which brings the sum to {total}, past the {tokens} tokens"),
            _ => continue,
        };
        return Err(AttentionError::WrongIndex { tensor: "the tensor of lengths", index: vec![index], value, fault });
    }
    Ok(())
}

fn validate_position_ids(ids: &[i128]) -> Result<(), AttentionError> {
    let mut next = 0;
    for (index, &value) in ids.iter().enumerate() {
        if value != 0 && value != next {
            let fault = format!("where {next} is due; ids must count up from 0 in each sequence");
            return Err(AttentionError::WrongIndex {
                tensor: "the tensor of position ids",
                index: vec![index],
                value,
                fault,
            });
        }
        next = value + 1;
    }
    Ok(())
}
