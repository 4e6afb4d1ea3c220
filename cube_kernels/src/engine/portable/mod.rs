//! The portable engine: plain CubeCL, with no plane operations and no tensor cores.
//!
//! A unit owns whole rows. Its cube stages a few columns at a time in shared memory, where all its
//! units read them. Backward walks twice, once by queries and once by keys, and so needs no atomic
//! adds for q, k and v.

mod backward;
mod cached;
mod dots;
mod forward;
mod grid;
mod tile;

pub(super) use backward::backward;
pub(super) use cached::cached;
pub(super) use forward::forward;

use crate::{
    algorithm::{Lanes, weighted},
    launch::{Real, real},
    rule::Exact,
};
use cubecl::prelude::*;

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
