//! How the lanes of a warp hold a product's result, and reduce over it.
//!
//! A warp holds *strips* of 16 rows. Four neighbouring lanes share a row and every eighth row below
//! it, and each holds two of every eight columns.

use crate::{
    algorithm::Lanes,
    launch::{Real, real},
    rule::{Exact, Maths, Unary},
    tile::{Fragment, ptx},
};
use cubecl::prelude::*;
use std::f64::consts;

/// A unit's share of its warp's `strips` by `columns`.
pub fn warp_fragment(strips: usize, columns: usize, transposed: bool) -> Fragment {
    Fragment { rows: 2 * strips, columns: columns / 4, row_step: 8, pair_step: 8, transposed }
}

#[cube]
pub fn lane() -> u32 {
    UNIT_POS_X % 32
}

/// This warp's number in its warpgroup.
#[cube]
pub fn warp_in_group() -> u32 {
    UNIT_POS_X / 32 % 4
}

/// This unit's first row, if its warp's rows start at strip `strip`.
#[cube]
pub fn first_row(strip: u32) -> i32 {
    (strip * 16 + lane() / 4) as i32
}

#[cube]
pub fn first_column() -> i32 {
    (lane() % 4 * 2) as i32
}

/// The lanes of a warp.
pub struct Warp;

#[cube]
impl Maths for Warp {
    fn apply(#[comptime] op: Unary, x: Real) -> Real {
        match op {
            Unary::Exp => ptx::exp2(x * real(consts::LOG2_E)),
            Unary::Ln => ptx::approximate("lg2.approx", x) * real(consts::LN_2),
            Unary::Log2 => ptx::approximate("lg2.approx", x),
            Unary::Sqrt => ptx::approximate("sqrt.approx", x),
            Unary::Tanh => ptx::approximate("tanh.approx", x),
            Unary::Recip => ptx::approximate("rcp.approx.ftz", x),
            Unary::Sin => ptx::approximate("sin.approx", within_a_turn(x)),
            Unary::Cos => ptx::approximate("cos.approx", within_a_turn(x)),
            _ => Exact::apply(op, x),
        }
    }
}

/// The same angle between -pi and pi, where the approximations are good.
#[cube]
fn within_a_turn(angle: Real) -> Real {
    let turns = fma(angle, real(1.0 / consts::TAU), real(0.5)).floor();
    let rounded = comptime!(f64::from(consts::TAU as f32));
    fma(turns, real(comptime!(rounded - consts::TAU)), fma(turns, real(comptime!(-rounded)), angle))
}

#[cube]
impl Lanes for Warp {
    fn power(x: Real) -> Real {
        ptx::exp2(x)
    }

    fn log_e() -> Real {
        real(consts::LOG2_E)
    }

    /// The residue stays under 2^-16, far below the rounding of a 16-bit weight.
    fn fused_limit() -> Real {
        real(256.0)
    }

    /// A test for a weight of zero, even in partial tiles alone, slows the Hopper backward pass by 2 to 7%.
    fn weigh(weight: Real, gradient: Real) -> Real {
        weight * gradient
    }

    fn any(condition: bool) -> bool {
        plane_any(condition)
    }

    fn row_max(x: Real) -> Real {
        let pair = max(x, ptx::shuffle_xor::<Real>(x, 1u32));
        max(pair, ptx::shuffle_xor::<Real>(pair, 2u32))
    }

    fn row_sum(x: Real) -> Real {
        let pair = x + ptx::shuffle_xor::<Real>(x, 1u32);
        pair + ptx::shuffle_xor::<Real>(pair, 2u32)
    }

    fn column_sum(x: Real) -> Real {
        let two = x + ptx::shuffle_xor::<Real>(x, 4u32);
        let four = two + ptx::shuffle_xor::<Real>(two, 8u32);
        four + ptx::shuffle_xor::<Real>(four, 16u32)
    }

    fn leads_row() -> bool {
        lane() % 4 == 0
    }

    fn leads_column() -> bool {
        lane() < 4
    }

    fn skew(pair: (Real, Real), next: (Real, Real), #[comptime] member: i32) -> Real {
        let shift = lane() / 4 + comptime!(member as u32);
        let (odd, column) = (shift % 2 == 1, lane() % 4 * 2);
        // A lane sends the one of its four values that its receiver asks for.
        let wraps = column + shift % 2 < shift;
        let sent = select(wraps, select(odd, next.1, next.0), select(odd, pair.1, pair.0));
        ptx::shuffle::<Real>(sent, lane() / 4 * 4 + (column + shift) % 8 / 2)
    }
}
