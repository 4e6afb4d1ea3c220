//! How an FP8 cache stores a key or a value: as a row of e4m3 codes, and a scale that is a power of two.
//!
//! With such a scale, 16-bit floats hold what a code stands for exactly, so every engine reads the same values.
//!
//! A row is made of *pieces* of 16 channels. The even bytes of a piece are its first eight channels and the odd ones its
//! last, so that a word widens into two pairs of neighbours, which is what the tensor cores take.

use cubecl::ir::{ElemType, FloatKind};

/// The channels of a piece.
pub const PIECE: usize = 16;

/// The largest value of a code.
pub const LARGEST_E4M3: f32 = 448.0;

/// The largest scale is two to this power. Widening multiplies bf16 by 2^120 times the scale, and f16 by 2^8 times it.
pub const HIGHEST_SCALE: i32 = 7;

/// The smallest is two to this power, in a cache of `dtype`.
pub fn lowest_scale(dtype: ElemType) -> i32 {
    if dtype == ElemType::Float(FloatKind::F16) { -22 } else { -110 }
}

/// The 32-bit words of a row of so many `channels`.
pub fn e4m3_words(channels: usize) -> usize {
    channels.div_ceil(PIECE) * (PIECE / 4)
}

/// The byte of its row that holds a channel.
pub fn e4m3_byte(channel: usize) -> usize {
    channel / PIECE * PIECE + channel % 8 * 2 + channel % PIECE / 8
}
