//! Writing into tensors that others hold too, which Burn's own ops would copy first.

mod append;
mod overwrite;

pub use append::append;
pub use overwrite::{Refusal, overwrite};
