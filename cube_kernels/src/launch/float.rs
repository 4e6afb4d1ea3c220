//! The float type that kernels compute in.

use cubecl::{intrinsic, ir::ConstantValue, prelude::*};

// f32, or f64 for f64 tensors. The launcher fixes it for each kernel.
define_scalar!(pub(crate) Real);

/// A constant at the full precision of [`Real`].
#[cube]
pub(crate) fn real(#[comptime] value: f64) -> Real {
    intrinsic!(|scope| Real::elem_type(scope).constant(ConstantValue::Float(value)).into())
}
