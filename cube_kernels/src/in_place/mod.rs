//! Writing into tensors that others hold too, which Burn's own ops would copy first.

mod append;
mod append_fp8;
mod overwrite;

pub use append::append;
pub use append_fp8::append_fp8;
pub use overwrite::{Refusal, overwrite};
