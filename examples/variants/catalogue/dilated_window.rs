use burn_flash_attention::{Mask, param};

/// A sliding window with gaps: a query sees its own position and `reach` keys on either side,
/// `dilation` apart.
pub fn dilated_window(reach: usize, dilation: usize) -> Mask {
    let span = reach.saturating_mul(dilation);
    // The closure could test the span too, but a window becomes the bounds of the kernels' loops.
    Mask::window(span, span) & Mask::keep(|at| (at.distance % param(dilation)).eq(0))
}
