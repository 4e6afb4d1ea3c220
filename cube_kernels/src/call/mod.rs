//! One call, from its plan to its launches.

mod ahead;
mod arguments;
mod folding;
mod needs;
mod passes;
mod plan;
mod summation;
mod tensor_cores;

pub use ahead::{Compiling, compile_ahead};
pub use arguments::Call;
pub use needs::{Lack, Needs};
pub use passes::{backward, forward, forward_for_output};
pub use plan::{Engine, Plan};
pub use summation::{Summation, Unordered};
