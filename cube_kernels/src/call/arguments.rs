//! Everything about a call but its tensors.

use super::plan::{Engine, Plan};
use crate::{
    block_mask::TableCache,
    launch::DeviceTensor,
    problem::{Prefixes, Problem, Sequences},
    rule::{Params, Rule},
    schedule::ScheduleCache,
};
use std::{f64::consts::LOG2_E, sync::Arc};

/// Everything about a call but its tensors. Forward and backward take the same one.
#[derive(Debug, Clone)]
pub struct Call {
    /// Sizes and settings.
    pub problem: Problem,
    /// The mask, score and sink expressions.
    pub rule: Arc<Rule>,
    /// The run-time scalars of `rule`.
    pub params: Params,
    /// The kernels to run.
    pub plan: Plan,
    /// The tile tables of this call's mask.
    pub tables: Arc<TableCache>,
    /// The schedules of this call's sequences, unless it is dense.
    pub schedules: Option<Arc<ScheduleCache>>,
    /// The same for its [prefixes](crate::Prefixes), if it has any.
    pub prefix_schedules: Option<Arc<ScheduleCache>>,
    /// The output that backward reads is a user's tensor, in any strides, and not what forward has written.
    pub is_output_foreign: bool,
}

impl Call {
    /// The call that reads its `prefixes`. The sinks stay with the sequences.
    pub(super) fn of_prefixes(&self, prefixes: &Prefixes<DeviceTensor>) -> Self {
        let Sequences::Cached { lengths, .. } = &prefixes.sequences else { unreachable!("a prefix is in a cache") };
        Self {
            problem: self.problem.of_prefixes(lengths.len(), self.problem.queries),
            rule: self
                .rule
                .sink
                .map_or_else(|| self.rule.clone(), |_| Rule { sink: None, ..Rule::clone(&self.rule) }.into()),
            plan: *self.plan.prefixes.clone().expect("the call was planned with its prefixes"),
            schedules: self.prefix_schedules.clone(),
            ..self.clone()
        }
    }

    /// The units of a [normalizer](crate::Outputs::normalizer): the score that a maximum of one stands for, as in
    /// `Scale::new`, and the log-sum that stands for a natural logarithm of one.
    pub fn normalizer_units(&self) -> [f64; 2] {
        let scale = self.problem.scale.abs();
        let late = if scale > 2f64.powi(127) { scale / 2.0 } else { scale };
        let log_e = if self.plan.engine() == Engine::Portable { 1.0 } else { LOG2_E };
        [if self.rule.score.is_some() || scale == 0.0 { 1.0 } else { late }, log_e]
    }
}
