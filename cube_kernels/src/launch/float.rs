//! The float type that kernels compute in, and the way from it to the types in memory.

use super::{ptx, target::is_for_nvrtc};
use cubecl::{
    intrinsic,
    ir::{ConstantValue, FloatKind, UIntKind, pliron::value::Value},
    prelude::*,
};
use half::bf16;

// f32, or f64 for f64 tensors. The launcher fixes it for each kernel.
define_scalar!(pub Real);

/// A constant at the full precision of [`Real`].
#[cube]
pub fn real(#[comptime] value: f64) -> Real {
    intrinsic!(|scope| {
        let dtype = Real::elem_type(scope);
        let is_finite = if dtype.size() == 4 { (value as f32).is_finite() } else { value.is_finite() };
        // WGSL has no infinite or NaN constant.
        match is_finite || is_for_nvrtc(scope) {
            true => dtype.constant(ConstantValue::Float(value)).into(),
            false => of_hidden_bits::expand(scope, (value as f32).to_bits()),
        }
    })
}

/// Zero, but not to a compiler: no grid has this many layers.
#[cube]
fn hidden_zero() -> u32 {
    select(CUBE_COUNT_Z == 65_535, 1u32, 0u32)
}

#[cube]
fn of_hidden_bits(#[comptime] bits: u32) -> Real {
    Real::cast_from(f32::reinterpret(hidden_zero() ^ bits))
}

#[cube]
fn through_bits<Bits: Int>(value: Real) -> Real {
    Real::reinterpret(Bits::reinterpret(value) ^ Bits::cast_from(hidden_zero()))
}

/// `value`, of which the compilers then know nothing. CubeCL's would otherwise take `x * 0` and `0 / x` for zero,
/// whatever `x` is. With NVRTC this costs no instruction.
#[cube]
pub fn opaque(value: Real) -> Real {
    intrinsic!(|scope| match Real::elem_type(scope) {
        dtype if is_for_nvrtc(scope) => {
            ptx::evaluate(scope, ptx::Effect::Pure, format!("mov.{dtype} $0, $1;"), &[value.expand])
        }
        dtype if dtype.size() == 4 => through_bits::expand::<u32>(scope, value),
        _ => through_bits::expand::<u64>(scope, value),
    })
}

/// The four operations that IEEE 754 rounds exactly.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    Add,
    Sub,
    Mul,
    Div,
}

/// As the compilers like: they may fuse a product with a sum.
#[cube]
pub fn contracted(#[comptime] op: Arithmetic, a: Real, b: Real) -> Real {
    match op {
        Arithmetic::Add => a + b,
        // CubeCL would take `x - x` for zero.
        Arithmetic::Sub => a + -b,
        Arithmetic::Mul => a * b,
        Arithmetic::Div => a / b,
    }
}

/// As in Rust: rounded once, and never fused with the operation before or after it.
#[cube]
pub fn rounded(#[comptime] op: Arithmetic, a: Real, b: Real) -> Real {
    intrinsic!(|scope| match is_for_nvrtc(scope) {
        // ptxas sees through a move, but leaves alone an instruction that names its rounding.
        true => {
            let text = format!("{op:?}.rn.{} $0, $1, $2;", Real::elem_type(scope)).to_lowercase();
            ptx::evaluate(scope, ptx::Effect::Pure, text, &[a.expand, b.expand])
        }
        false => opaque::expand(scope, contracted::expand(scope, op, a, b)),
    })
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
