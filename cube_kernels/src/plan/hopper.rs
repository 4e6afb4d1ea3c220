//! The tile sizes of the Hopper kernels, drawn from measurements on an H200.

use super::{Hardware, Unfit};
use crate::{Problem, rule::Rule};
use cubecl::ir::{ElemType, FloatKind};

/// Room for a kernel's barriers, behind its tiles.
const BARRIER_BYTES: usize = 256;

/// The shape of the forward kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ForwardTiles {
    /// The head size, padded to 64, 128 or 256.
    pub width: usize,
    /// Computing warpgroups, of 64 queries each.
    pub groups: usize,
    /// Keys in one step.
    pub keys: usize,
    /// Steps that can be in shared memory at once.
    pub stages: usize,
}

impl ForwardTiles {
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
        64 * self.groups
    }

    pub(crate) fn query_bytes(&self) -> usize {
        self.queries() * self.width * 2
    }

    pub(crate) fn key_bytes(&self) -> usize {
        self.keys * self.width * 2
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        self.query_bytes() + 2 * self.stages * self.key_bytes() + BARRIER_BYTES
    }
}

/// The shape of the backward kernel, which has two computing warpgroups.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BackwardTiles {
    /// The head size, padded to 64, 128 or 256.
    pub width: usize,
    /// Queries in one step.
    pub queries: usize,
    /// Keys that a cube owns: 64 for each warpgroup, or 64 that both share.
    pub keys: usize,
    /// Steps that can be in shared memory at once.
    pub stages: usize,
}

impl BackwardTiles {
    /// Whether the warpgroups split the channels of the same keys, for want of registers.
    pub(crate) fn shares_keys(&self) -> bool {
        self.keys == 64
    }

    pub(crate) fn key_bytes(&self) -> usize {
        self.keys * self.width * 2
    }

    pub(crate) fn query_bytes(&self) -> usize {
        self.queries * self.width * 2
    }

    /// One step's weights, or their gradients.
    pub(crate) fn score_bytes(&self) -> usize {
        self.queries * self.keys * 2
    }

    /// One step's gradients of the scores, and its weights if the warpgroups exchange those too.
    pub(crate) fn exchange_bytes(&self) -> usize {
        self.score_bytes() * if self.shares_keys() { 2 } else { 1 }
    }

    /// One step's share of the gradient of q, in f32.
    pub(crate) fn q_sum_bytes(&self) -> usize {
        self.queries * self.width * 4
    }

    /// One step's maxima, log-sums and deltas.
    pub(crate) fn statistics_bytes(&self) -> usize {
        self.queries * 3 * 4
    }

    pub(crate) fn shared_bytes(&self) -> usize {
        let stage = 2 * self.query_bytes() + self.statistics_bytes();
        2 * self.key_bytes() + self.stages * stage + 2 * self.exchange_bytes() + BARRIER_BYTES
    }
}

/// The shapes of the Hopper kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct HopperPlan {
    /// Of the forward kernel.
    pub forward: ForwardTiles,
    /// Of the backward kernel.
    pub backward: BackwardTiles,
}

impl HopperPlan {
    pub(super) fn new(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Self, Unfit> {
        if !hardware.is_hopper {
            return Err(Unfit::Device);
        }
        if !matches!(problem.dtype, ElemType::Float(FloatKind::BF16 | FloatKind::F16)) {
            return Err(Unfit::Dtype(problem.dtype.to_string()));
        }
        if let Some(size) =
            [problem.head_size, problem.value_size].into_iter().find(|size| size % 8 != 0 || *size > 256)
        {
            return Err(Unfit::HeadSize(size));
        }
        let plan = Self::measured(problem, rule);
        let needed = plan.forward.shared_bytes().max(plan.backward.shared_bytes());
        match needed <= hardware.shared_memory {
            true => Ok(plan),
            false => Err(Unfit::SharedMemory { needed, offered: hardware.shared_memory }),
        }
    }

    fn measured(problem: &Problem, rule: &Rule) -> Self {
        let width = problem.widest_head().next_power_of_two().max(64);
        let forward = |groups, keys| ForwardTiles { width, groups, keys, stages: 2 };
        let backward = |queries, keys| BackwardTiles { width, queries, keys, stages: 2 };
        Self {
            forward: match width {
                // A third warpgroup leaves no registers for what a rule gathers.
                64 if !rule.gathers(rule.keep) && !rule.gathers(rule.score) => forward(3, 128),
                64 | 128 => forward(2, 128),
                // A tile table needs tiles that are made of whole cells.
                _ if rule.keep.is_some() => forward(2, 64),
                _ => forward(2, 80),
            },
            backward: match width {
                64 if !rule.has_slope() && !rule.gathers(rule.score) => backward(128, 128),
                64 | 128 => backward(64, 128),
                _ => backward(64, 64),
            },
        }
    }
}
