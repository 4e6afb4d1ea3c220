//! Attention's arithmetic, written once for all engines.
//!
//! An engine supplies tile loads, tile products, and the map from a unit's registers to rows and
//! columns. Rows are what a cube owns: queries, or keys in a *transposed* pass. Columns are what it
//! walks over.

mod capture_gradient;
mod fresh_seed;
mod layout;
mod recompute;
mod rows;
mod sink_gradient;
mod softmax;

pub(crate) use capture_gradient::CaptureGradients;
pub(crate) use fresh_seed::refresh_seed;
pub(crate) use layout::{Lanes, Layout};
pub(crate) use recompute::{Normalizers, Statistics, Weights, delta_for_keys};
pub(crate) use rows::{Columns, Rows, Scale};
pub(crate) use sink_gradient::sum_sink_gradient;
pub(crate) use softmax::Softmax;

use crate::{
    Call, DeviceTensor,
    rule::{Maths, RuleArgs, RuleBinding, Site},
};
use cubecl::prelude::*;

/// A call, as every kernel sees it.
#[derive(CubeType, CubeLaunch)]
pub(crate) struct Task {
    pub batch: i32,
    pub heads: i32,
    /// Query heads for each key head.
    pub group: i32,
    pub queries: i32,
    pub keys: i32,
    /// The band: bounds on `key - query`.
    pub lowest: i32,
    pub highest: i32,
    pub scale: InputScalar,
    pub survivor_scale: InputScalar,
    pub rule: RuleArgs,
}

/// The host side of a [`Task`].
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub call: &'a Call,
    pub captures: &'a [DeviceTensor],
    /// By capture number, where a capture's gradient is summed; empty if none is.
    pub gradients: &'a [Option<DeviceTensor>],
}

impl Job<'_> {
    /// The same job for a kernel that adds to no capture's gradient.
    pub fn without_gradients(self) -> Self {
        Self { gradients: &[], ..self }
    }

    /// The job of a backward kernel. Of two that meet the same scores, the one that owns keys adds to
    /// the captures' gradients.
    pub fn of_sweep(self, transposed: bool) -> Self {
        if transposed { self } else { self.without_gradients() }
    }

    pub fn task(&self) -> TaskLaunch {
        let problem = &self.call.problem;
        let rule = RuleBinding {
            rule: self.call.rule.clone(),
            params: self.call.params.clone(),
            real: problem.real(),
            captures: self.captures.to_vec(),
            gradients: self.gradients.to_vec(),
        };
        TaskLaunch::new(
            problem.batch as i32,
            problem.heads as i32,
            (problem.heads / problem.key_heads) as i32,
            problem.queries as i32,
            problem.keys as i32,
            problem.band.lowest,
            problem.band.highest,
            InputScalar::new(problem.scale, problem.real()),
            InputScalar::new(problem.survivor_scale, problem.real()),
            rule,
        )
    }
}

#[cube]
impl Task {
    pub fn site<M: Maths>(&self, batch: i32, head: i32) -> Site {
        Site::new::<M>(&self.rule, batch, head, self.keys - self.queries)
    }

    /// The rows that the tensors of a kernel's rows have.
    pub fn rows(&self, #[comptime] transposed: bool) -> i32 {
        if transposed { self.keys } else { self.queries }
    }

    /// The query heads that meet the rows of `head`: the first, and one past the last.
    pub fn query_heads(&self, head: i32, #[comptime] transposed: bool) -> (i32, i32) {
        let count = if transposed { self.group } else { 1i32.runtime() };
        (head * count, head * count + count)
    }

    /// The head of the columns that belong to query head `head`.
    pub fn column_head(&self, head: i32, #[comptime] transposed: bool) -> i32 {
        if transposed { head } else { (head as u32 / self.group as u32) as i32 }
    }

    /// Where a query's entry lies in a contiguous `[batch, heads, queries]` tensor.
    pub fn row_index(&self, batch: i32, head: i32, query: i32) -> usize {
        (batch as usize * self.heads as usize + head as usize) * self.queries as usize + query as usize
    }
}
