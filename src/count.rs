//! Counting on the device.

use burn::tensor::{DType, Device, Int, Tensor};

/// `0..len` in i32, for a `len` above zero. Under fusion, Burn's `arange` is a running sum whose work grows
/// with the square of its length, so this joins two short ones.
pub(crate) fn count_to(len: usize, device: &Device) -> Tensor<1, Int> {
    let short = |len: usize| Tensor::<1, Int>::arange(0..len as i64, (device, DType::I32));
    let width = len.isqrt();
    let starts = short(len.div_ceil(width)) * width as i32;
    (starts.unsqueeze_dim::<2>(1) + short(width).unsqueeze_dim(0)).flatten(0, 1).narrow(0, 0, len)
}
