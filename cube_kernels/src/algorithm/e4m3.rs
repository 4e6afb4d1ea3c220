//! The codes of an FP8 cache, in arithmetic that every runtime has.

use crate::{
    launch::{Buffer, Real},
    problem::PIECE,
};
use cubecl::prelude::*;

/// The difference between the biases of the exponents of f32 and e4m3, at its place among the bits of an f32.
const REBIAS: u32 = (127 - 7) << 23;

/// The code nearest to `value`, which must not be beyond the largest. A tie goes to the even one.
#[cube]
pub fn to_e4m3(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    let magnitude = bits & 0x7fff_ffff;
    let normal = (magnitude - REBIAS + 0x7_ffff + ((magnitude >> 20) & 1)) >> 20;
    // The last bit of 2^14 is worth as much as that of a subnormal code.
    let subnormal = u32::reinterpret(f32::reinterpret(magnitude) + 16384.0) & 0xf;
    select(magnitude < comptime!(REBIAS + (1 << 23)), subnormal, normal) | ((bits >> 24) & 0x80)
}

#[cube]
fn from_e4m3(code: u32) -> f32 {
    let own = code & 0x7f;
    let magnitude = select(own < 8, f32::cast_from(own) / 512.0, f32::reinterpret((own << 20) + REBIAS));
    select(code & 0x80 != 0, -magnitude, magnitude)
}

/// The value of a channel's code, in the row that starts at word `offset`.
#[cube]
pub fn load_e4m3(words: &Buffer, offset: usize, channel: usize) -> Real {
    let byte = channel / PIECE * PIECE + channel % 8 * 2 + channel % PIECE / 8;
    Real::cast_from(from_e4m3(words.load::<u32>(offset + byte / 4) >> (byte % 4 * 8) as u32))
}
