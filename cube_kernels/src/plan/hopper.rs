//! The tile sizes of the Hopper kernels, drawn from measurements on an H200.

use super::{Hardware, Heads, HopperSupport, Kernels, Operand, Sweep, Unfit, tensor_core::first_that_fits};
use crate::{Problem, rule::Rule};

/// Room for a kernel's barriers, behind its tiles.
pub(crate) const BARRIER_BYTES: usize = 256;

/// The rows of a warpgroup's products.
pub(crate) const GROUP_ROWS: usize = 64;

/// The channels that a tile has in shared memory. Products skip those past the heads' own.
fn width(heads: Heads) -> usize {
    heads.widest().next_power_of_two().max(64)
}

/// The shape of the forward kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ForwardTiles {
    pub(crate) heads: Heads,
    pub(crate) width: usize,
    /// Computing warpgroups, of 64 queries each.
    pub(crate) groups: usize,
    /// Keys in one step.
    pub(crate) keys: usize,
    /// Items whose queries can be in shared memory at once.
    pub(crate) items: usize,
    /// Steps that can be in shared memory at once.
    pub(crate) stages: usize,
    /// Whether the output leaves through shared memory.
    pub(crate) has_outbox: bool,
}

impl ForwardTiles {
    fn measured(heads: Heads, problem: &Problem, rule: &Rule) -> Self {
        let width = width(heads);
        let (groups, keys) = match width {
            // A third warpgroup leaves no registers for what a rule holds.
            64 if !rule.holds_registers() => (3, 128),
            64 | 128 => (2, 128),
            // A tile table needs tiles that are made of whole cells.
            _ if rule.keep.is_some() => (2, 64),
            _ => (2, 80),
        };
        // Narrower heads are faster without one. Wider heads, and an output in f32, leave no room for it.
        let has_outbox = width == 128 && problem.dtype == heads.operand.dtype();
        Self { heads, width, groups, keys, items: if width < 256 { 2 } else { 1 }, stages: 2, has_outbox }
    }

    /// Whether the warpgroups take turns at the tensor cores. At the widest heads the softmax is too
    /// short beside the products for that to pay.
    pub(crate) fn takes_turns(&self) -> bool {
        self.width < 256
    }

    /// Whether the output is so large that it pays to test if a step has raised any maximum.
    pub(crate) fn rescales_lazily(&self) -> bool {
        self.width == 256
    }

    pub(crate) fn queries(&self) -> usize {
        GROUP_ROWS * self.groups
    }

    /// The queries of one warpgroup.
    pub(crate) fn group_bytes(&self) -> usize {
        GROUP_ROWS * self.width * 2
    }

    pub(crate) fn query_bytes(&self) -> usize {
        self.groups * self.group_bytes()
    }

    pub(crate) fn outbox_bytes(&self) -> usize {
        if self.has_outbox { self.query_bytes() } else { 0 }
    }

    pub(crate) fn key_bytes(&self) -> usize {
        self.keys * self.width * 2
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.items * self.query_bytes() + 2 * self.stages * self.key_bytes() + self.outbox_bytes() + BARRIER_BYTES
    }
}

/// The shape of a backward kernel, which has two computing warpgroups.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BackwardTiles {
    pub(crate) heads: Heads,
    pub(crate) sweep: Sweep,
    pub(crate) width: usize,
    /// What a cube owns: 64 for each warpgroup, or 64 that both share.
    pub(crate) rows: usize,
    /// In one step.
    pub(crate) columns: usize,
}

impl BackwardTiles {
    fn measured(heads: Heads, rule: &Rule, sweep: Sweep) -> Self {
        let width = width(heads);
        let is_light = !rule.has_slope() && !rule.gathers(rule.score) && rule.retain.is_none();
        let (rows, columns) = match (width, sweep) {
            (256, _) => (64, 64),
            (64, _) | (_, Sweep::Queries) if is_light => (128, 128),
            _ => (128, 64),
        };
        Self { heads, sweep, width, rows, columns }
    }

    /// Whether each step's share of the gradient of q waits for the next step, so that the warpgroups need not meet.
    pub(crate) fn lags(&self) -> bool {
        self.sweep == Sweep::Whole && !self.shares_rows()
    }

    /// Steps that can be in shared memory at once. Warpgroups that do not meet drift apart, and hold on to two.
    pub(crate) fn stages(&self) -> usize {
        if self.lags() { 3 } else { 2 }
    }

    /// Whether the warpgroups split the channels of the same rows, for want of registers.
    pub(crate) fn shares_rows(&self) -> bool {
        self.rows == 64
    }

    /// Whether a warpgroup needs the other's gradients of the scores.
    pub(crate) fn exchanges(&self) -> bool {
        self.shares_rows() || self.sweep == Sweep::Whole
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.rows * self.width * 2
    }

    pub(crate) fn column_bytes(&self) -> usize {
        self.columns * self.width * 2
    }

    /// One step's weights, or their gradients.
    pub(crate) fn score_bytes(&self) -> usize {
        self.columns * self.rows * 2
    }

    /// One step's gradients of the scores, and its weights, as far as the warpgroups exchange them.
    pub(crate) fn exchange_bytes(&self) -> usize {
        self.score_bytes() * (usize::from(self.exchanges()) + usize::from(self.shares_rows()))
    }

    /// One step's share of the gradient of q, in f32.
    pub(crate) fn q_sum_bytes(&self) -> usize {
        self.columns * self.width * 4
    }

    pub(crate) fn statistics_bytes(&self) -> usize {
        self.sweep.statistics_bytes(self.columns)
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        let stage = 2 * self.column_bytes() + self.statistics_bytes();
        2 * self.row_bytes() + self.stages() * stage + 2 * self.exchange_bytes() + BARRIER_BYTES
    }
}

pub(super) fn plan(
    problem: &Problem,
    rule: &Rule,
    hardware: &Hardware,
) -> Result<Kernels<ForwardTiles, BackwardTiles>, Unfit> {
    if hardware.capability != Some(90) {
        return Err(Unfit::Device("9.0"));
    }
    if hardware.hopper == HopperSupport::None {
        return Err(Unfit::OldCompiler);
    }
    let heads = Heads::of(problem)?;
    if heads.operand == Operand::Tf32 {
        return Err(Unfit::Tf32);
    }
    let (offered, forward) = (hardware.shared_memory, ForwardTiles::measured(heads, problem, rule));
    Kernels::new(
        problem,
        first_that_fits([forward, ForwardTiles { has_outbox: false, ..forward }], ForwardTiles::shared_bytes, offered),
        |sweep| first_that_fits([BackwardTiles::measured(heads, rule, sweep)], BackwardTiles::shared_bytes, offered),
    )
}
