//! Attention's arithmetic, written once for all engines.
//!
//! An engine supplies tile loads, tile products, and the map from a unit's registers to rows and
//! columns. Rows are what a cube owns: queries, or keys in a *transposed* pass. Columns are what it
//! walks over.

mod capture_gradient;
mod fresh_seed;
mod layout;
mod recompute;
mod rounds;
mod rows;
mod scores;
mod segment;
mod sink_gradient;
mod softmax;

pub(crate) use capture_gradient::CaptureGradients;
pub(crate) use fresh_seed::refresh_seed;
pub(crate) use layout::{Lanes, Layout};
pub(crate) use recompute::{Normalizers, Statistics, Weights, delta_for_keys, weighted};
pub(crate) use rounds::{Round, rounds_for};
pub(crate) use rows::{Columns, Rows, Scale};
pub(crate) use segment::{NO_SEQUENCE, Run, Segment};
pub(crate) use sink_gradient::sum_sink_gradient;
pub(crate) use softmax::{Softmax, Totals};

use crate::{
    Arrangement, Call, DeviceTensor, Inputs,
    rule::{Maths, Params, RuleArgs, RuleBinding, Site},
};
use cubecl::prelude::*;
use std::sync::Arc;

/// A call, as every kernel sees it.
#[derive(CubeType, CubeLaunch)]
pub(crate) struct Task {
    pub batch: i32,
    pub heads: i32,
    /// Query heads for each key head.
    pub group: i32,
    pub queries: i32,
    pub keys: i32,
    /// The band. A dense call has its bounds on `key - query` here, and others have it as it is.
    lowest: i32,
    highest: i32,
    ceiling: i32,
    pub scale: InputScalar,
    pub survivor_scale: InputScalar,
    pub rule: RuleArgs,
}

/// The host side of a [`Task`].
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub call: &'a Call,
    pub inputs: &'a Inputs<DeviceTensor>,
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
        self.task_with(RuleBinding {
            rule: self.call.rule.clone(),
            params: self.call.params.clone(),
            real: self.call.problem.real(),
            captures: self.inputs.captures.clone(),
            gradients: self.gradients.to_vec(),
        })
    }

    /// For a kernel that evaluates no rule, and so is compiled once for all.
    pub fn task_without_rule(&self) -> TaskLaunch {
        let (rule, params, real) = (Arc::default(), Params::default(), self.call.problem.real());
        self.task_with(RuleBinding { rule, params, real, captures: Vec::new(), gradients: Vec::new() })
    }

    fn task_with(&self, rule: RuleBinding) -> TaskLaunch {
        let problem = &self.call.problem;
        let (lowest, highest) = match problem.arrangement {
            Arrangement::Dense => problem.band.bounds(problem.queries, problem.keys),
            _ => (problem.band.lowest, problem.band.highest),
        };
        TaskLaunch::new(
            problem.batch as i32,
            problem.heads as i32,
            (problem.heads / problem.key_heads) as i32,
            problem.queries as i32,
            problem.keys as i32,
            lowest,
            highest,
            problem.band.ceiling,
            InputScalar::new(problem.scale, problem.real()),
            InputScalar::new(problem.survivor_scale, problem.real()),
            rule,
        )
    }
}

#[cube]
impl Task {
    pub fn site<M: Maths>(&self, segment: Segment, head: i32) -> Site {
        let origin = (segment.first_query, segment.first_key);
        Site::new::<M>(&self.rule, segment.number, head, segment.keys - segment.queries, origin)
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

    /// Where the entry of a sequence's query lies in a contiguous `[batch, heads, queries]` tensor.
    pub fn row_index(&self, segment: Segment, head: i32, query: i32) -> usize {
        let matrix = segment.batch as usize * self.heads as usize + head as usize;
        matrix * self.queries as usize + (segment.first_query + query) as usize
    }
}

/// One tile of one head: a query head, or a key head where rows are keys.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Item {
    pub segment: Segment,
    pub head: i32,
    pub tile: i32,
}

#[cube]
impl Item {
    /// The same tile of another head.
    pub fn of_head(&self, head: i32) -> Item {
        Item { segment: self.segment, head, tile: self.tile }
    }
}
