//! Approximate functions, rounding, and exchanges within a warp.

use crate::{
    launch::{Effect, Real, evaluate},
    tile::layout::Format,
};
use cubecl::{intrinsic, prelude::*};

#[cube]
pub fn exp2(x: Real) -> Real {
    intrinsic!(|scope| evaluate(scope, Effect::Ordered, "ex2.approx.ftz.f32 $0, $1;", &[x.expand]))
}

/// One of the special function unit's instructions, by name.
#[cube]
pub fn approximate(#[comptime] name: &'static str, x: Real) -> Real {
    intrinsic!(|scope| evaluate(scope, Effect::Pure, format!("{name}.f32 $0, $1;"), &[x.expand]))
}

/// Rounds two floats into one word.
#[cube]
pub fn pack(low: Real, high: Real, #[comptime] format: Format) -> u32 {
    intrinsic!(|scope| evaluate(
        scope,
        Effect::Pure,
        format!("cvt.rn.{}x2.f32 $0, $1, $2;", format.name()),
        &[high.expand, low.expand]
    ))
}

/// The nearest TF32 value. The tensor cores would cut the other bits off, and shrink every product.
#[cube]
pub fn round_to_tf32(x: Real) -> Real {
    intrinsic!(|scope| evaluate(
        scope,
        Effect::Pure,
        "{ .reg .b32 bits; cvt.rna.tf32.f32 bits, $1; mov.b32 $0, bits; }",
        &[x.expand]
    ))
}

/// The low (0) or high (1) float of a word.
#[cube]
pub fn unpack(word: u32, #[comptime] which: usize, #[comptime] format: Format) -> Real {
    intrinsic!(|scope| {
        let text = format!("{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; cvt.f32.{} $0, h{which}; }}", format.name());
        evaluate(scope, Effect::Pure, text, &[word.expand])
    })
}

/// The value of the lane whose number differs from this one's in the bits of `mask`.
#[cube]
pub fn shuffle_xor<T: Scalar>(value: T, #[comptime] mask: u32) -> T {
    intrinsic!(|scope| evaluate(
        scope,
        Effect::Ordered,
        format!("shfl.sync.bfly.b32 $0, $1, {mask}, 31, -1;"),
        &[value.expand]
    ))
}

/// The value of another lane.
#[cube]
pub fn shuffle<T: Scalar>(value: T, lane: u32) -> T {
    intrinsic!(|scope| evaluate(
        scope,
        Effect::Ordered,
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;",
        &[value.expand, lane.expand]
    ))
}

/// A value that is the same throughout the warp, in a form from which ptxas can tell.
#[cube]
pub fn uniform(value: u32) -> u32 {
    shuffle::<u32>(value, 0u32)
}

/// Whether `condition` holds in any lane. All lanes must ask, which spares the search for those that do.
#[cube]
pub fn any_lane(condition: bool) -> bool {
    vote(select(condition, 1u32, 0u32)) != 0
}

/// A bit for each lane, set where `condition` holds. All lanes must ask.
#[cube]
pub fn ballot(condition: bool) -> u32 {
    let flag = select(condition, 1u32, 0u32);
    intrinsic!(|scope| {
        let text = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }";
        evaluate(scope, Effect::Ordered, text, &[flag.expand])
    })
}

#[cube]
fn vote(flag: u32) -> u32 {
    intrinsic!(|scope| {
        let text =
            "{ .reg .pred p, any; setp.ne.u32 p, $1, 0; vote.sync.any.pred any, p, -1; selp.u32 $0, 1, 0, any; }";
        evaluate(scope, Effect::Ordered, text, &[flag.expand])
    })
}
