//! Attention's arithmetic, written once for all engines.
//!
//! An engine supplies tile loads, tile products, and the map from a unit's registers to rows and
//! columns. Rows are what a cube owns: queries, or keys in a *transposed* pass. Columns are what it
//! walks over.

mod capture_gradient;
mod layout;
mod recompute;
mod rows;
mod sink_gradient;
mod softmax;

pub(crate) use capture_gradient::CaptureGradients;
pub(crate) use layout::{Lanes, Layout};
pub(crate) use recompute::{Normalizers, Weights, delta_for_keys};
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
            rule,
        )
    }
}

#[cube]
impl Task {
    pub fn site<M: Maths>(&self, batch: i32, head: i32) -> Site {
        Site::new::<M>(&self.rule, batch, head, self.keys - self.queries)
    }

    /// Where a query's entry lies in a contiguous `[batch, heads, queries]` tensor.
    pub fn row_index(&self, batch: i32, head: i32, query: i32) -> usize {
        (batch as usize * self.heads as usize + head as usize) * self.queries as usize + query as usize
    }
}
