use burn_flash_attention::{Mask, param};

/// Chunked attention, as in Llama 4: causal within each run of `chunk` positions, and nothing across runs.
pub fn chunked(chunk: usize) -> Mask {
    // The window hides nothing more than the closure, but it becomes the bounds of the kernels' loops.
    Mask::last_keys(chunk) & Mask::keep(|at| (at.position / param(chunk)).eq(at.kv / param(chunk)))
}
