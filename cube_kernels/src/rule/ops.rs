//! What each operation of a rule computes on the device.

use super::graph::{Binary, Part, Unary};
use crate::launch::{Arithmetic, Buffer, Real, real};
use cubecl::{
    ir::{IntKind, UIntKind},
    prelude::*,
};
use std::f64::consts::LOG2_E;

/// Signed overflow is undefined in the C++ that CubeCL emits, so wrapping goes through `u32`.
#[cube]
fn bits(value: i32) -> u32 {
    u32::cast_from(value)
}

#[cube]
fn negate(value: i32) -> i32 {
    i32::cast_from(0u32 - bits(value))
}

#[cube]
pub(super) fn int_unary(#[comptime] op: Unary, a: i32) -> i32 {
    match op {
        Unary::Neg => negate(a),
        Unary::Abs => select(a < 0, negate(a), a),
        _ => a ^ -1i32,
    }
}

#[cube]
pub(super) fn int_binary(#[comptime] op: Binary, a: i32, b: i32) -> i32 {
    match op {
        Binary::Add => i32::cast_from(bits(a) + bits(b)),
        Binary::Sub => i32::cast_from(bits(a) - bits(b)),
        Binary::Mul => i32::cast_from(bits(a) * bits(b)),
        Binary::Div => select(b == 0, 0i32, select(b == -1, negate(a), a / safe_divisor(b))),
        Binary::Rem => a - a / safe_divisor(b) * safe_divisor(b),
        Binary::Min => min(a, b),
        Binary::Max => max(a, b),
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Shl => i32::cast_from(bits(a) << (bits(b) & 31)),
        Binary::Shr => shift_right(a, b & 31),
        Binary::ShrUnsigned => i32::cast_from(bits(a) >> (bits(b) & 31)),
        _ => a ^ b,
    }
}

/// CubeCL's LLVM compiler forgets the sign of a value that has been a `u32`, so only values that are
/// not negative are shifted.
#[cube]
fn shift_right(a: i32, count: i32) -> i32 {
    let sign = select(a < 0, -1i32, 0i32);
    ((a ^ sign) >> count) ^ sign
}

/// Replaces the two divisors that can trap.
#[cube]
fn safe_divisor(b: i32) -> i32 {
    select(b == 0 || b == -1, 1i32, b)
}

#[cube]
pub(super) fn float_unary(#[comptime] op: Unary, a: Real) -> Real {
    match op {
        Unary::Neg => -a,
        Unary::Abs => a.abs(),
        Unary::Exp => a.exp(),
        Unary::Ln => a.ln(),
        Unary::Log2 => log2(a),
        Unary::Sqrt => a.sqrt(),
        Unary::Tanh => a.tanh(),
        Unary::Sin => a.sin(),
        Unary::Cos => a.cos(),
        Unary::Floor => a.floor(),
        Unary::Atan => a.atan(),
        Unary::Erf => a.erf(),
        _ => real(1.0) / a,
    }
}

/// CubeCL has none, and `ln(a) * log2(e)` falls short of 13 at 8,192. So the nearest power of two is taken out first, as
/// far as an `i32` holds it.
#[cube]
fn log2(a: Real) -> Real {
    let rough = float_to_int((a.ln() * real(LOG2_E) + real(0.5)).floor());
    let whole = min(max(rough, -30i32), 30i32);
    let power = Real::cast_from(1u32 << bits(max(whole, -whole)));
    Real::cast_from(whole) + select(whole < 0, a * power, a / power).ln() * real(LOG2_E)
}

impl Binary {
    pub(super) fn arithmetic(self) -> Option<Arithmetic> {
        match self {
            Self::Add => Some(Arithmetic::Add),
            Self::Sub => Some(Arithmetic::Sub),
            Self::Mul => Some(Arithmetic::Mul),
            Self::Div => Some(Arithmetic::Div),
            _ => None,
        }
    }
}

/// The operations that are no [`Arithmetic`].
#[cube]
pub(super) fn float_binary(#[comptime] op: Binary, a: Real, b: Real) -> Real {
    match op {
        Binary::Min => min(a, b),
        Binary::Max => max(a, b),
        Binary::ClampMin => select(a < b, b, a),
        Binary::ClampMax => select(b < a, b, a),
        _ => a.powf(b),
    }
}

/// Rust's `as i32`: truncates, saturates, and gives 0 for NaN.
#[cube]
pub(super) fn float_to_int(a: Real) -> i32 {
    let limit = real(2147483648.0);
    let inside = i32::cast_from(select(a.abs() < limit, a, real(0.0)));
    select(a >= limit, i32::MAX, select(a <= -limit, i32::MIN, inside))
}

#[cube]
pub(super) fn not(a: bool) -> bool {
    !a
}

#[cube]
pub(super) fn bool_binary(#[comptime] op: Binary, a: bool, b: bool) -> bool {
    match op {
        Binary::And => a && b,
        Binary::Or => a || b,
        // CubeCL's CUDA compiler cannot compare booleans.
        _ => select(a, !b, b),
    }
}

#[cube]
pub(super) fn compare<T: Numeric>(#[comptime] op: Binary, a: T, b: T) -> bool {
    match op {
        Binary::Lt => a < b,
        Binary::Le => a <= b,
        _ => a == b,
    }
}

/// Adds one axis to the offset of an element, clamping the index.
#[cube]
pub(super) fn advance(offset: usize, index: i32, last: i32, stride: usize) -> usize {
    offset + bits(min(max(index, 0i32), last)) as usize * stride
}

#[cube]
pub(super) fn load_bool(buffer: &Buffer, offset: usize) -> bool {
    buffer.load::<u32>(offset) != 0
}

#[cube]
pub fn load_int(buffer: &Buffer, offset: usize, #[comptime] dtype: ElemType, #[comptime] part: Part) -> i32 {
    if comptime!(part == Part::HighBits && dtype.size() == 8) {
        i32::cast_from(buffer.load::<u64>(offset) >> 32u64)
    } else if comptime!(part == Part::HighBits) {
        0i32.runtime()
    } else if comptime!(part == Part::Int && dtype == ElemType::Int(IntKind::I64)) {
        i32::cast_from(min(max(buffer.load::<i64>(offset), comptime!(i32::MIN as i64)), comptime!(i32::MAX as i64)))
    } else if comptime!(part == Part::Int && dtype == ElemType::UInt(UIntKind::U64)) {
        i32::cast_from(min(buffer.load::<u64>(offset), comptime!(i32::MAX as u64)))
    } else if comptime!(part == Part::Int && dtype == ElemType::UInt(UIntKind::U32)) {
        i32::cast_from(min(buffer.load::<u32>(offset), comptime!(i32::MAX as u32)))
    } else {
        buffer.load::<i32>(offset)
    }
}
