//! A call on the host, from which each launch takes its parameters.

use super::{params::KernelParamsLaunch, segment::KeySource};
use crate::{
    launch::{DeviceTensor, Launcher},
    problem::{Arrangement, Inputs, Precision, Problem},
    rule::{Params, Rule, RuleBinding},
};
use cubecl::prelude::InputScalar;
use std::sync::Arc;

/// The sequences of a pack that a launch takes. Only the device knows their lengths, so a pack that seems to have many
/// short ones gets two launches, with tiles to suit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Tier {
    /// Those with some keys, and at most so many queries and keys.
    Short(usize),
    /// All the others, and the tokens outside every sequence.
    Long(usize),
}

/// The host side of [`KernelParams`].
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub launcher: &'a Launcher<'a>,
    pub problem: &'a Problem,
    pub rule: &'a Arc<Rule>,
    pub rule_params: &'a Params,
    pub inputs: &'a Inputs<DeviceTensor>,
    /// By capture number, where a capture's gradient is summed; empty if none is.
    pub gradients: &'a [Option<DeviceTensor>],
    pub tier: Tier,
    /// Whether a score's gradient comes from its row's weights alone: there is no sink, no gradient of the log-sum-exp,
    /// and no other shard of the keys.
    pub has_closed_softmax: bool,
}

impl Job<'_> {
    /// The same job for a kernel that adds to no capture's gradient.
    pub fn without_gradients(self) -> Self {
        Self { gradients: &[], ..self }
    }

    /// The job of a backward kernel. Of two that compute the same scores, only the one that owns keys adds to the
    /// captures' gradients.
    pub fn of_backward(self, transposed: bool) -> Self {
        if transposed { self } else { self.without_gradients() }
    }

    pub fn params(self) -> KernelParamsLaunch {
        self.params_with(self.rule.clone(), self.rule_params.clone(), &self.inputs.captures)
    }

    /// For a kernel that evaluates no rule, and so is compiled once for all.
    pub fn params_without_rule(self) -> KernelParamsLaunch {
        self.params_with(Arc::default(), Params::default(), &[])
    }

    fn params_with(self, rule: Arc<Rule>, params: Params, captures: &[DeviceTensor]) -> KernelParamsLaunch {
        let (problem, band, real) = (self.problem, self.problem.band, self.problem.real());
        let (source, (lowest, highest)) = match problem.arrangement {
            Arrangement::Dense => (KeySource::Dense, band.bounds(problem.queries, problem.keys)),
            Arrangement::Packed(_) => (KeySource::Packed, (band.lowest, band.highest)),
            Arrangement::Cached(_) => (KeySource::Cached, (band.lowest, band.highest)),
        };
        let [batch, heads, group, queries, keys] =
            [problem.batch, problem.heads, problem.group(), problem.queries, problem.keys].map(|size| size as i32);
        let [scale, survivor_scale] = [problem.scale, problem.survivor_scale].map(|x| InputScalar::new(x, real));
        let rule = RuleBinding { rule, params, real, captures: captures.to_vec(), gradients: self.gradients.to_vec() };
        let ceiling = band.ceiling;
        KernelParamsLaunch {
            batch,
            heads,
            group,
            queries,
            keys,
            lowest,
            highest,
            ceiling,
            scale,
            survivor_scale,
            lone_keys: self.has_closed_softmax.into(),
            rule,
            source,
            aligns_keys: problem.is_batch_invariant || problem.precision == Precision::Fp8,
        }
    }
}
