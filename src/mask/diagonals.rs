//! The part of a mask that becomes loop bounds.

use crate::{
    check::Shard,
    rule::{BoolExpr, Position, param},
};
use burn_flash_attention_kernels::Band;

/// A band of diagonals, before the lengths of a call say where it lies.
#[derive(Debug, Clone, Copy)]
pub(super) struct Diagonals {
    /// The smallest distance that is kept.
    pub nearest: Option<i32>,
    /// The largest.
    pub farthest: Option<i32>,
    /// Keeps only `kv <= q`.
    pub top_left: bool,
}

impl Diagonals {
    pub const ALL: Self = Self { nearest: None, farthest: None, top_left: false };

    pub fn between(nearest: i32, farthest: i32) -> Self {
        Self { nearest: Some(nearest), farthest: Some(farthest), top_left: false }
    }

    /// A window's size as a distance. No sequence is long enough to notice the saturation.
    pub fn reach(keys: usize) -> i32 {
        i32::try_from(keys).unwrap_or(i32::MAX)
    }

    pub fn intersection(self, other: Self) -> Self {
        Self {
            nearest: self.nearest.into_iter().chain(other.nearest).max(),
            farthest: self.farthest.into_iter().chain(other.farthest).min(),
            top_left: self.top_left || other.top_left,
        }
    }

    pub fn band(self, shard: Option<Shard>) -> Band {
        let (added, lead) = shard.map_or((0, 0), |shard| (shard.added_distance(), shard.first_query - shard.first_key));
        let diagonal = |distance: i32| i64::from(added) - i64::from(distance);
        let ceiling = if self.top_left { lead.into() } else { i64::MAX };
        Band::new(self.farthest.map_or(i64::MIN, diagonal), self.nearest.map_or(i64::MAX, diagonal), ceiling)
    }

    /// The band as conditions of a rule. Its sizes stay run-time values.
    pub fn conditions(self, at: Position) -> impl Iterator<Item = BoolExpr> {
        let nearest = self.nearest.map(|nearest| at.distance.ge(param(nearest)));
        let farthest = self.farthest.map(|farthest| at.distance.le(param(farthest)));
        [nearest, farthest, self.top_left.then(|| (at.q - at.kv).ge(0))].into_iter().flatten()
    }
}
