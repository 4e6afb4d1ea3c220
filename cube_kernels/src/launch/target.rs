//! What this crate's own compiler makes for a card.

use cubecl::{ir::ContextExt, prelude::Scope};

/// The instructions and limits that kernels are compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Target {
    /// Ten times the compute capability. It is below the card's if the compiler does not know the card.
    pub capability: u32,
    /// The Hopper engine assembles.
    pub has_hopper: bool,
    /// ptxas crashes on a `wgmma` whose result is read only in a branch.
    pub must_read_products: bool,
    /// A kernel may start while the one before it ends: programmatic dependent launch.
    pub has_dependent_launch: bool,
    /// A limit beside the card's own, in bytes.
    pub most_shared_memory: usize,
}

/// Of the kernel that is being expanded, if it goes to this crate's own compiler.
pub fn target_of(scope: &Scope) -> Option<Target> {
    *scope.ctx().aux_ty::<Option<Target>>()
}

pub(super) fn is_for_nvrtc(scope: &Scope) -> bool {
    target_of(scope).is_some()
}
