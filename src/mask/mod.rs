//! Rules that say which keys a query sees.

mod blocks;
mod diagonals;
mod sparsity;

pub use sparsity::Sparsity;

use crate::{
    check::Shard,
    rule::{Axis, BoolExpr, Builder, Expression, IntExpr, Lookup, Position},
};
use burn::tensor::{Bool, Int, Tensor};
use burn_flash_attention_kernels::{
    Band, TableCache,
    rule::{Leaf, Rule},
};
use diagonals::Diagonals;
use std::{
    ops::{BitAnd, BitOr, Not},
    sync::Arc,
};

/// Which keys each query sees. Masks combine with `&`, `|` and `!`.
///
/// Tiles that a mask hides are skipped. For anything but a band of distances, the first call of each
/// shape builds a table of those tiles on the device, unless it has too few tokens or queries to gain by it. The mask
/// and its clones keep the table, so build a mask once and share it among the layers.
///
/// Hidden keys and values must still be finite, except past [`key_lengths`](Self::key_lengths).
///
/// ```
/// # use burn::tensor::{Device, Distribution, Int, Tensor};
/// # use burn_flash_attention::*;
/// # let device = Device::flex();
/// let ids = Tensor::<2, Int>::from_data([[0, 0, 1, 1]], &device);
/// let mask = Mask::causal() & Mask::documents(ids);
/// assert_eq!(mask.sparsity([1, 1, 4, 4], &device)?.visible(), 6.0 / 16.0);
/// # Ok::<(), AttentionError>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Mask {
    // A pair is visible if all three parts keep it.
    diagonals: Diagonals,
    /// How many keys each batch entry has.
    key_limit: Option<Expression>,
    rest: Option<Expression>,
    tables: Arc<TableCache>,
}

impl Mask {
    fn new(diagonals: Diagonals, key_limit: Option<Expression>, rest: Option<Expression>) -> Self {
        Self { diagonals, key_limit, rest, tables: Arc::default() }
    }

    /// Keeps `distance >= 0`: the last query lines up with the last key, as decoding needs.
    pub fn causal() -> Self {
        Self::new(Diagonals { nearest: Some(0), ..Diagonals::ALL }, None, None)
    }

    /// Keeps `kv <= q`: the first query lines up with the first key.
    pub fn causal_top_left() -> Self {
        Self::new(Diagonals { top_left: true, ..Diagonals::ALL }, None, None)
    }

    /// Keeps `0 <= distance < n`: a query's own position and the `n - 1` keys before it.
    pub fn last_keys(n: usize) -> Self {
        Self::new(Diagonals::between(0, Diagonals::reach(n) - 1), None, None)
    }

    /// Keeps `left` keys before a query's own position and `right` after it:
    /// `-right <= distance <= left`.
    pub fn window(left: usize, right: usize) -> Self {
        Self::new(Diagonals::between(-Diagonals::reach(right), Diagonals::reach(left)), None, None)
    }

    /// Keeps the keys that have the query's id. `ids` is `[B, Sk]` or `[1, Sk]`, in any order, and is
    /// compared at full width. With fewer queries than keys, the queries have the last ids.
    ///
    /// In a pack, `ids` is `[1, tokens]` and follows the rows of k, or it has a row for each sequence. If a
    /// sequence has more queries than keys, those before its first key have that key's id.
    pub fn documents(ids: Tensor<2, Int>) -> Self {
        let is_by_token = ids.dims()[0] == 1;
        let ids = Lookup::shaped(ids, "the ids of `Mask::documents`", &[Axis::Batch, Axis::Tokens]);
        let column = |key: IntExpr| if is_by_token { key + IntExpr::first_key() } else { key };
        Self::keep(|at| ids.same((at.batch, column(at.position.max(0))), (at.batch, column(at.kv))))
    }

    /// Keeps the first `lengths[b]` keys of batch entry `b`. It does not move the causal diagonal.
    ///
    /// What lies past a length never reaches a result, even if it is NaN, as long as this mask is
    /// joined to others only by `&`.
    pub fn key_lengths(lengths: Tensor<1, Int>) -> Self {
        let lengths = Lookup::shaped(lengths, "the lengths of `Mask::key_lengths`", &[Axis::Batch]);
        Self::new(Diagonals::ALL, Some(Expression::of(|at| lengths.at(at.batch))), None)
    }

    /// Hides where `hidden` is `true`, as Burn's masks do. It is `[B, Hq, Sq, Sk]`; axes of size 1
    /// broadcast.
    pub fn hide(hidden: Tensor<4, Bool>) -> Self {
        let hidden = Lookup::pairwise(hidden, "the tensor of `Mask::hide`");
        Self::keep(|at| !hidden.at_pair(at))
    }

    /// Keeps the pairs for which `rule` holds. See [`rule`](crate::rule). The closure runs once, at
    /// once.
    pub fn keep(rule: impl FnOnce(Position) -> BoolExpr) -> Self {
        Self::new(Diagonals::ALL, None, Some(Expression::of(rule)))
    }

    /// The whole mask as one condition, in the rule that is being traced.
    fn condition(&self, at: Position) -> BoolExpr {
        let limited = self.key_limit.as_ref().map(|limit| at.kv.lt(limit.inline::<IntExpr>()));
        let parts = self.diagonals.conditions(at).chain(limited).chain(self.rest.as_ref().map(Expression::inline));
        parts.reduce(BitAnd::bitand).unwrap_or(true.into())
    }

    pub(crate) fn band(&self, shard: Option<Shard>) -> Band {
        self.diagonals.band(shard)
    }

    /// Whether its band keeps at most the last `keys` of a query, wherever the sequence starts.
    pub(crate) fn is_within(&self, keys: usize) -> bool {
        !self.diagonals.top_left && self.diagonals.farthest.is_some_and(|far| far < Diagonals::reach(keys))
    }

    /// Adds all but the band to `builder`.
    pub(crate) fn compose(&self, builder: &mut Builder) -> Rule {
        // The kernels count the keys that they may read from the call's first.
        let own_limit = |limit: &Expression| match builder.shift(Leaf::Key) {
            Some(first) => Expression::of(|_| limit.inline::<IntExpr>().max(0) - first.inline::<IntExpr>()),
            None => limit.clone(),
        };
        let [keep, key_limit] = [&self.rest, &self.key_limit.as_ref().map(own_limit)]
            .map(|part| part.as_ref().map(|part| builder.import(part, None)));
        Rule { keep, key_limit, ..Rule::default() }
    }

    #[cfg_attr(not(feature = "cubecl"), expect(dead_code))]
    pub(crate) fn tables(&self) -> Arc<TableCache> {
        self.tables.clone()
    }
}

impl BitAnd for Mask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        let key_limit = match (self.key_limit, other.key_limit) {
            (Some(a), Some(b)) => Some(Expression::of(|_| a.inline::<IntExpr>().min(b.inline::<IntExpr>()))),
            (a, b) => a.or(b),
        };
        let rest = match (self.rest, other.rest) {
            (Some(a), Some(b)) => Some(Expression::of(|_| a.inline::<BoolExpr>() & b.inline::<BoolExpr>())),
            (a, b) => a.or(b),
        };
        Self::new(self.diagonals.intersection(other.diagonals), key_limit, rest)
    }
}

impl BitOr for Mask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self::keep(|at| self.condition(at) | other.condition(at))
    }
}

impl Not for Mask {
    type Output = Self;

    fn not(self) -> Self {
        Self::keep(|at| !self.condition(at))
    }
}
