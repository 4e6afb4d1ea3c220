//! What the algorithm asks of an engine: its exponential, and reductions across the units that share a tile.

use crate::{
    launch::{Real, real},
    rule::{Exact, Maths},
};
use cubecl::prelude::*;

/// How the units that share a tile talk to each other. All of them call each function together.
#[allow(dead_code)] // `intrinsic!` calls only the expansions of the last four
#[cube]
pub trait Lanes: Maths {
    /// The exponential in the engine's own base.
    fn power(x: Real) -> Real;
    /// The logarithm of e in that base.
    fn log_e() -> Real;
    /// The largest exponent that may be rounded before the row's maximum is subtracted from it.
    fn fused_limit() -> Real;
    /// A weight times its gradient, which for a hidden pair may have overflowed.
    fn weigh(weight: Real, gradient: Real) -> Real;

    fn any(condition: bool) -> bool;
    /// Over the units that share this unit's rows.
    fn row_max(x: Real) -> Real;
    fn row_sum(x: Real) -> Real;
    /// Over the units that share this unit's columns.
    fn column_sum(x: Real) -> Real;
    /// Whether this is the first of the units that share its rows.
    fn leads_row() -> bool;
    /// Whether this is the first of the units that share its columns.
    fn leads_column() -> bool;
    /// Shifts each unit's row of values left by the row's distance from the leading unit's, so that
    /// diagonals become columns. Takes the values of a pair of columns and of the next pair, and
    /// gives the shifted value of the first pair's column `member`.
    fn skew(pair: (Real, Real), next: (Real, Real), #[comptime] member: i32) -> Real;
}

/// A product that is zero where `weight` is: a rule need not be finite where it is masked.
#[cube]
pub fn weighted(weight: Real, derivative: Real) -> Real {
    select(weight == real(0.0), real(0.0), weight * derivative)
}

/// A unit that shares its rows with no other has nothing to exchange.
#[cube]
impl Lanes for Exact {
    fn power(x: Real) -> Real {
        x.exp()
    }

    fn log_e() -> Real {
        real(1.0)
    }

    fn fused_limit() -> Real {
        real(0.0)
    }

    fn weigh(weight: Real, gradient: Real) -> Real {
        weighted(weight, gradient)
    }

    fn any(condition: bool) -> bool {
        condition
    }

    fn row_max(x: Real) -> Real {
        x
    }

    fn row_sum(x: Real) -> Real {
        x
    }

    fn column_sum(x: Real) -> Real {
        x
    }

    fn leads_row() -> bool {
        true.runtime()
    }

    fn leads_column() -> bool {
        true.runtime()
    }

    fn skew(pair: (Real, Real), _next: (Real, Real), #[comptime] member: i32) -> Real {
        if comptime!(member == 0) { pair.0 } else { pair.1 }
    }
}
