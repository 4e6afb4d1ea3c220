//! Everything about a call but its tensors.

use super::plan::Plan;
use crate::{
    block_mask::TableCache,
    problem::Problem,
    rule::{Params, Rule},
    schedule::ScheduleCache,
};
use std::sync::Arc;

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
}
