use burn::tensor::{Bool, Tensor};
use burn_flash_attention::{Mask, lookup};

/// Longformer: a query sees `reach` keys on either side, and global tokens see and are seen by all.
///
/// `is_global` is `[B, S]`.
pub fn global_plus_window(is_global: Tensor<2, Bool>, reach: usize) -> Mask {
    let is_global = lookup(is_global);
    Mask::window(reach, reach)
        | Mask::keep(|at| is_global.at((at.batch, at.position)) | is_global.at((at.batch, at.kv)))
}
