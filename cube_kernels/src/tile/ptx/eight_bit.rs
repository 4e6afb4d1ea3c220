//! From floats to eight bits, and from e4m3 back to 16 bits on any card.

use super::{arithmetic::pack, registers::Registers};
use crate::{
    launch::{Effect, Real, evaluate, real},
    tile::layout::Format,
};
use cubecl::{intrinsic, prelude::*};

/// Rounds four floats into one word. e4m3 keeps a NaN, and both formats saturate.
#[cube]
pub fn pack_bytes(a: Real, b: Real, c: Real, d: Real, #[comptime] format: Format) -> u32 {
    intrinsic!(|scope| {
        let text = match format {
            Format::E4m3 => {
                "{ .reg .b16 h<2>; cvt.rn.satfinite.e4m3x2.f32 h0, $2, $1; cvt.rn.satfinite.e4m3x2.f32 h1, $4, $3; \
                 mov.b32 $0, {h0, h1}; }"
            }
            _ => {
                "{ .reg .b32 n<5>; cvt.rni.s32.f32 n0, $1; cvt.rni.s32.f32 n1, $2; cvt.rni.s32.f32 n2, $3; \
                 cvt.rni.s32.f32 n3, $4; cvt.pack.sat.s8.s32.b32 n4, n3, n2, 0; cvt.pack.sat.s8.s32.b32 $0, n1, n0, n4; }"
            }
        };
        evaluate(scope, Effect::Pure, text, &[a.expand, b.expand, c.expand, d.expand])
    })
}

/// The instructions of [`widen`], on registers by name.
///
/// A code's bits, moved to the top of a 16-bit float's mantissa, are its value times a power of two, subnormal or not.
/// The permutation repeats each sign through the upper byte, so that a shift leaves one in its place.
pub(super) fn widening_text(into: &str, codes: &str, odd: bool, factors: &str, format: Format) -> String {
    let (shift, mask) = if format == Format::F16 { (7, 0xbf80_bf80u32) } else { (4, 0x87f0_87f0) };
    let (bytes, name) = (if odd { 0xb391 } else { 0xa280 }, format.name());
    format!(
        "{{ .reg .b32 wide, nothing; mov.b32 nothing, 0x80008000; prmt.b32 wide, {codes}, 0, {bytes}; \
         shl.b32 wide, wide, {shift}; and.b32 wide, wide, {mask}; fma.rn.{name}x2 {into}, wide, {factors}, nothing; }} "
    )
}

/// The even or the `odd` bytes of a word of e4m3 `codes` as two 16-bit floats, each with its own of the [`factors`].
#[cube]
pub fn widen(codes: u32, #[comptime] odd: bool, factors: u32, #[comptime] format: Format) -> u32 {
    intrinsic!(|scope| {
        evaluate(scope, Effect::Pure, widening_text("$0", "$1", odd, "$2", format), &[codes.expand, factors.expand])
    })
}

/// What [`widen`] takes for two scales.
#[cube]
pub fn factors(low: Real, high: Real, #[comptime] format: Format) -> u32 {
    let lost = real(comptime!(2f64.powi(if format == Format::F16 { 8 } else { 120 })));
    pack(low * lost, high * lost, format)
}

/// Where a product that widens its right operand finds the [`factors`] of each octet of that tile's `rows`.
pub fn factor_registers(rows: usize) -> Registers {
    Registers::new("factor", rows / 8)
}
