use burn::tensor::{Int, Tensor};
use burn_flash_attention::{Mask, lookup};

/// A prefix language model: every query sees the whole prompt, and the rest is causal.
///
/// `prefix_lengths` is `[B]`: the length of each batch entry's prompt.
pub fn prefix_lm(prefix_lengths: Tensor<1, Int>) -> Mask {
    let prefix_lengths = lookup(prefix_lengths);
    Mask::causal() | Mask::keep(|at| at.kv.lt(prefix_lengths.at(at.batch)))
}
