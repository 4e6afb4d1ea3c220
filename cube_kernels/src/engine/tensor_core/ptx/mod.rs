//! The instructions of the tensor-core engines that CubeCL has no API for.
//!
//! Addresses in shared memory are `u32`, and those in global memory `u64`; both count bytes.

mod arithmetic;
mod memory;
mod mma;
mod registers;
mod sync;
mod wgmma;

pub use arithmetic::*;
pub use memory::*;
pub use mma::*;
pub use registers::*;
pub use sync::*;
pub use wgmma::*;

use crate::{
    launch::ptx::{Effect, evaluate, run, shared_memory_clobbers},
    plan::Operand,
};
use cubecl::{ir::ExpandValue, prelude::*};

impl Operand {
    fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Tf32 => "tf32",
        }
    }
}

/// Runs `text` where `condition` holds, without a branch. Its inputs start at `$1`.
fn run_if(scope: &Scope, condition: NativeExpand<bool>, text: &str, inputs: &[ExpandValue]) {
    let flag = select::expand::<u32>(scope, condition, 1u32.into(), 0u32.into());
    let inputs = [&[flag.expand], inputs].concat();
    run(scope, Effect::Memory, format!("{{ .reg .pred p; setp.ne.u32 p, $0, 0; @p {text} }}"), &inputs);
}

/// Runs `text` in one lane of the warp, always the same. All its lanes must get here together.
///
/// Copies take their operands from the warp's uniform registers. Issued under a branch on the lane,
/// each would become a loop over the lanes, and its operands would crowd the ordinary registers.
fn run_once(scope: &Scope, text: &str, inputs: &[ExpandValue]) {
    run(scope, Effect::Memory, format!("{{ .reg .pred p; elect.sync _|p, -1; @p {text} }}"), inputs);
}
