//! Writing into tensors that others hold too, which Burn's own ops would copy first.

mod append;
mod freshness;
mod overwrite;

pub use append::append;
pub(crate) use freshness::Freshness;
pub use overwrite::{Refusal, overwrite};
