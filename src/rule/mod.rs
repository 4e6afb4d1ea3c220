//! The language of [`Mask::keep`](crate::Mask::keep) and [`Score::from_fn`](crate::Score::from_fn).
//!
//! A closure runs once, on stand-ins for the scalars of one pair of a query and a key, and what it
//! does with them is recorded. The record is inlined into the kernels, differentiated, and used to
//! find the tiles that can be skipped.
//!
//! ```
//! use burn_flash_attention::{Mask, Score, param, select};
//!
//! let prefix = 100;
//! let mask = Mask::keep(|at| at.distance.ge(0) | at.kv.lt(param(prefix)));
//! let score = Score::from_fn(|score, at| select(at.distance.eq(0), score * 0.5, score));
//! ```
//!
//! The scalars are `Copy` and take Rust's operators. Rust cannot overload `<`, `&&` or `if`, so write
//! [`lt`](IntExpr::lt), `&` and [`select`]. Ordinary `if` and `for` on plain values work, and shape
//! the record. A plain number becomes part of the kernel; wrap one that changes in [`param`].

mod builder;
mod functions;
mod lookup;
mod scalar;
mod sum;
mod trace;

#[cfg(feature = "cubecl")]
pub(crate) use builder::MAX_CAPTURES;
pub(crate) use builder::{Builder, Program};
pub(crate) use lookup::{Axis, Capture};
pub use lookup::{Element, Indices, Lookup, lookup};
pub use scalar::{BoolExpr, FloatExpr, IntExpr, Operand, param, select};
pub use sum::sum;
pub(crate) use trace::Expression;

/// The place of one score.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Position {
    /// The batch entry, or the number of the sequence in a pack or a cache.
    pub batch: IntExpr,
    /// The query head.
    pub head: IntExpr,
    /// The query's number among those that this call has of its sequence. In decoding it is 0 for every token; a
    /// rule that is to serve training too needs [`position`](Self::position).
    pub q: IntExpr,
    /// The query's place among the keys, `kv + distance`: the same number in training, prefill and decoding.
    pub position: IntExpr,
    /// The key's row in its sequence.
    pub kv: IntExpr,
    /// `q + (Sk - Sq) - kv`: how far the key lies behind the query, with the last query on the last
    /// key. A rule in terms of this serves training, prefill and decoding alike.
    pub distance: IntExpr,
    /// The query's row in a packed q. For `[B, H, S, D]` tensors this is `q`.
    pub q_token: IntExpr,
    /// The key's row in a packed k. For `[B, H, S, D]` tensors and in a cache this is `kv`.
    pub kv_token: IntExpr,
}
