//! The float type that kernels compute in.

use cubecl::{intrinsic, ir::ConstantValue, prelude::*};
use half::bf16;

// f32, or f64 for f64 tensors. The launcher fixes it for each kernel.
define_scalar!(pub(crate) Real);

/// A constant at the full precision of [`Real`].
#[cube]
pub(crate) fn real(#[comptime] value: f64) -> Real {
    intrinsic!(|scope| Real::elem_type(scope).constant(ConstantValue::Float(value)).into())
}

/// To the nearest, and ties to even. On most x86 CPUs a cast calls `__truncsfbf2`, which GCC's library
/// lacks before version 13. CubeCL's CPU runtime would then skip the kernel and report no error.
#[cube]
pub(super) fn round_to_bf16(value: f32) -> bf16 {
    let bits = u32::reinterpret(value);
    let is_nan = bits & 0x7fff_ffff > 0x7f80_0000;
    let rounded = select(is_nan, 0x7fc0u32, (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
    bf16::reinterpret(u16::cast_from(rounded))
}
