//! Where the tensor cores leave their results.
//!
//! A warp holds strips of 16 rows. Four neighbouring lanes share a row and every eighth row below
//! it, and each holds two of every eight columns.

use super::ptx::{self, Registers};
use crate::{
    algorithm::{Lanes, Layout},
    launch::{Real, real},
    plan::Operand,
    rule::{Exact, Maths, Unary},
};
use cubecl::prelude::*;
use std::f64::consts;

/// A unit's share of its warp's `strips` by `columns`.
pub fn layout(strips: usize, columns: usize, transposed: bool) -> Layout {
    Layout { rows: 2 * strips, columns: columns / 4, row_step: 8, pair_step: 8, transposed }
}

#[cube]
pub fn lane() -> u32 {
    UNIT_POS_X % 32
}

/// This warp's number in its warpgroup.
#[cube]
pub fn warp() -> u32 {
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

/// The results of a finished product.
#[cube]
pub fn read(#[comptime] registers: Registers) -> Array<Real> {
    let mut values = Array::<Real>::new(registers.len);
    #[unroll]
    for i in 0..registers.len {
        values[i] = ptx::get::<Real>(registers, i);
    }
    values
}

/// The registers that the rounded `result` of one product takes as the left operand of the next.
pub fn rounded(name: &'static str, result: Registers, operand: Operand) -> Registers {
    Registers::new(name, result.len * operand.size() / 4)
}

/// Rounds `values` into the left operand of a product.
#[cube]
pub fn write_rounded(#[comptime] registers: Registers, values: &Array<Real>, #[comptime] operand: Operand) {
    #[unroll]
    for i in 0..registers.len {
        if comptime!(operand == Operand::Tf32) {
            ptx::set::<Real>(registers, i, ptx::round_to_tf32(values[i]));
        } else {
            ptx::set::<u32>(registers, i, ptx::pack(values[comptime!(2 * i)], values[comptime!(2 * i + 1)], operand));
        }
    }
}

/// The lanes of a warp.
pub struct Warp;

#[cube]
impl Maths for Warp {
    fn apply(#[comptime] op: Unary, x: Real) -> Real {
        match op {
            Unary::Exp => ptx::exp2(x * real(consts::LOG2_E)),
            Unary::Ln => ptx::approximate("lg2.approx", x) * real(consts::LN_2),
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
