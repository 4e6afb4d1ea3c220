//! Instructions that only some lanes of a warp run, without a branch.

use crate::launch::{Effect, run};
use cubecl::{ir::ExpandValue, prelude::*};

/// Runs `text` where `condition` holds, without a branch. Its inputs start at `$1`.
pub(super) fn run_if(scope: &Scope, condition: NativeExpand<bool>, text: &str, inputs: &[ExpandValue]) {
    let flag = select::expand::<u32>(scope, condition, 1u32.into(), 0u32.into());
    let inputs = [&[flag.expand], inputs].concat();
    run(scope, Effect::Memory, format!("{{ .reg .pred p; setp.ne.u32 p, $0, 0; @p {text} }}"), &inputs);
}

/// Runs `text` in one lane of the warp, always the same. All its lanes must get here together.
///
/// Copies take their operands from the warp's uniform registers. Issued under a branch on the lane,
/// each would become a loop over the lanes, and its operands would crowd the ordinary registers.
pub(super) fn run_once(scope: &Scope, text: &str, inputs: &[ExpandValue]) {
    run(scope, Effect::Memory, format!("{{ .reg .pred p; elect.sync _|p, -1; @p {text} }}"), inputs);
}
