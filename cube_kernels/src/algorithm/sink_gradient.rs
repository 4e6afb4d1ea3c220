//! The gradient of the sinks: the sum over a head's rows of `-exp(sink - lse) * delta`.
//!
//! A delta comes from O, and so has the rounding errors of O and of the P that made it. In a sum of a few rows, one of
//! those can stand out. The backward kernel then sums `P * dP` in its place, which costs too much for long sequences.

use crate::{
    geometry::{Job, KernelParams},
    launch::{Binding, Buffer, DeviceTensor, Real, Spec, View, real},
    problem::Problem,
    rule::{Exact, Rule},
};
use cubecl::prelude::*;

const FEW_ROWS: usize = 32;

/// Whether backward is to [sum by score](Rule::sums_sink_by_score), if the sinks are learned. That takes atomic adds.
pub fn may_sum_sink_by_score(problem: &Problem, rule: &Rule) -> bool {
    rule.sink.is_some() && problem.batch * problem.queries <= FEW_ROWS && !problem.is_deterministic
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    lse: Buffer,
    /// The deltas, or dlse where that is all that is left of them.
    rows: View,
    sign: i32,
}

/// One cube for each head. A sink is a key whose value is zero, so its weight's gradient is too.
#[cube]
fn kernel(args: &Args, #[comptime] units: usize) {
    let params = &args.params;
    let head = CUBE_POS as i32;
    if head < params.heads {
        let site = params.site::<Exact>(params.dense(0i32), head);
        let sink = site.sink();
        let mut sum = real(0.0);
        for batch in 0..params.batch {
            for query in range_stepped(UNIT_POS as i32, params.queries, comptime!(units as i32)) {
                let row = params.row_index(params.dense(batch), head, query);
                let lse = args.lse.load::<Real>(row);
                let share = (sink - lse).exp() * args.rows.load(args.rows.offset(batch, head, query), 0usize);
                // A token outside every sequence has no sink.
                sum += select(min(sink, lse) == real(f64::NEG_INFINITY), real(0.0), share);
            }
        }
        let mut sums = Shared::<[Real]>::new_slice(units);
        sums[UNIT_POS as usize] = sum;
        sync_cube();
        if UNIT_POS == 0 {
            for unit in 1..units {
                sum += sums[unit];
            }
            site.add_sink_gradient(sum * Real::cast_from(args.sign));
        }
    }
}

/// Adds what the backward kernel has not.
pub fn sum_sink_gradient(job: Job<'_>, lse: &DeviceTensor, deltas: &DeviceTensor, to_lse: Option<&DeviceTensor>) {
    let (rows, sign) = match to_lse {
        _ if !job.rule.sums_sink_by_score => (View::read(deltas), -1),
        Some(to_lse) => (View::read(to_lse), 1),
        None => return,
    };
    let units = job.launcher.hardware.units_per_cube(512);
    let spec = Spec { name: "attention_sink_gradient", units, cubes: job.problem.heads };
    let args = ArgsLaunch { params: job.params(), lse: Binding::read(lse), rows, sign };
    job.launcher.launch::<Args, usize>(spec, kernel::expand, args, units);
}
