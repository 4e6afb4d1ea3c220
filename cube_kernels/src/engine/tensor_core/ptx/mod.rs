//! The instructions that CubeCL has no API for. This is the only place that holds PTX.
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

use crate::plan::Operand;
use cubecl::{
    ir::{
        AddressSpace, ExpandValue,
        dialect::{InlineAsmOp, MemoryClobbers},
        pliron::r#type::TypeHandle,
    },
    prelude::*,
};

impl Operand {
    fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Tf32 => "tf32",
        }
    }
}

/// Says nothing of global memory: `address_of` names the buffers that a kernel touches. A failed
/// launch marks those that it may have written, and an input must not be among them.
fn shared_memory_clobbers() -> MemoryClobbers {
    let shared = || vec![AddressSpace::Shared].into();
    MemoryClobbers::Explicit { reads_spaces: shared(), writes_spaces: shared() }
}

/// What the compilers above ptxas may do with an instruction.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// Move it, merge it or drop it.
    Pure,
    /// Keep it, in order with other such instructions.
    Ordered,
    /// Also keep it in order with ordinary loads and stores.
    Memory,
}

/// Unlike `gpu_asm!`, this takes text made at compile time, and reads mutable variables where that
/// would pass their address. `$0` is the result if there is one, and the inputs follow.
fn instruction(
    scope: &Scope,
    effect: Effect,
    text: String,
    result: Option<TypeHandle>,
    inputs: &[ExpandValue],
) -> InlineAsmOp {
    let values = inputs.iter().map(|input| input.read_value(scope)).collect();
    let op = InlineAsmOp::new(
        scope.ctx_mut(),
        result.into_iter().collect(),
        result.iter().map(|_| RegSpec::Inferred).collect(),
        text,
        if effect == Effect::Memory { shared_memory_clobbers() } else { MemoryClobbers::Nomem },
        values,
        inputs.iter().map(|_| InputSpec::new(InputKind::In, RegSpec::Inferred)).collect(),
    );
    if effect == Effect::Pure {
        op.set_pure(scope.ctx());
    }
    scope.register(&op);
    op
}

fn run(scope: &Scope, effect: Effect, text: impl Into<String>, inputs: &[ExpandValue]) {
    instruction(scope, effect, text.into(), None, inputs);
}

fn evaluate<T: CubePrimitive>(
    scope: &Scope,
    effect: Effect,
    text: impl Into<String>,
    inputs: &[ExpandValue],
) -> NativeExpand<T> {
    let op = instruction(scope, effect, text.into(), Some(T::__expand_as_type(scope)), inputs);
    op.results(scope.ctx())[0].into()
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
