//! The float type that kernels compute in, and the way from it to the types in memory.

use super::{kernel::is_for_nvrtc, ptx};
use cubecl::{
    intrinsic,
    ir::{ConstantValue, FloatKind, UIntKind, pliron::value::Value},
    prelude::*,
};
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
fn round_to_bf16(value: f32) -> u16 {
    let bits = u32::reinterpret(value);
    let is_nan = bits & 0x7fff_ffff > 0x7f80_0000;
    let rounded = select(is_nan, 0x7fc0u32, (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
    u16::cast_from(rounded)
}

#[cube]
fn widen_bf16(bits: u16) -> f32 {
    f32::reinterpret(u32::cast_from(bits) << 16)
}

#[cube]
fn as_bf16(bits: u16) -> bf16 {
    bf16::reinterpret(bits)
}

const BF16: ElemType = ElemType::Float(FloatKind::BF16);
const F16: ElemType = ElemType::Float(FloatKind::F16);

/// The type that a kernel declares a buffer of `dtype` with. NVRTC gets 16-bit floats as their bits, because
/// the types themselves would need CUDA's headers.
pub(super) fn stored_as(scope: &Scope, dtype: ElemType) -> ElemType {
    if [BF16, F16].contains(&dtype) && is_for_nvrtc(scope) { ElemType::UInt(UIntKind::U16) } else { dtype }
}

/// An element of a buffer of `dtype`, in a type that can be cast.
pub(super) fn from_stored(scope: &Scope, stored: Value, dtype: ElemType) -> Value {
    match dtype {
        BF16 if is_for_nvrtc(scope) => widen_bf16::expand(scope, stored.into()).read_value(scope),
        F16 if is_for_nvrtc(scope) => ptx::widen_f16::expand(scope, stored.into()).read_value(scope),
        _ => stored,
    }
}

/// `value` as an element of a buffer of `dtype`.
pub(super) fn to_stored(scope: &Scope, value: Value, dtype: ElemType) -> Value {
    let single = || cast_value(scope, value, f32::__expand_as_type(scope)).into();
    match dtype {
        BF16 if is_for_nvrtc(scope) => round_to_bf16::expand(scope, single()).read_value(scope),
        BF16 => as_bf16::expand(scope, round_to_bf16::expand(scope, single())).read_value(scope),
        F16 if is_for_nvrtc(scope) => ptx::round_to_f16::expand(scope, single()).read_value(scope),
        _ => cast_value(scope, value, dtype.to_type(scope.ctx_mut())),
    }
}
