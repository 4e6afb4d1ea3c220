//! The gradient of the sinks.

use crate::{
    geometry::{Job, KernelParams},
    launch::{Binding, Buffer, DeviceTensor, Real, Spec, real},
    rule::Exact,
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    lse: Buffer,
    deltas: Buffer,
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
                let share = (sink - lse).exp() * args.deltas.load::<Real>(row);
                // A token outside every sequence has no sink.
                sum -= select(min(sink, lse) == real(f64::NEG_INFINITY), real(0.0), share);
            }
        }
        let mut sums = Shared::<[Real]>::new_slice(units);
        sums[UNIT_POS as usize] = sum;
        sync_cube();
        if UNIT_POS == 0 {
            for unit in 1..units {
                sum += sums[unit];
            }
            site.add_sink_gradient(sum);
        }
    }
}

/// `deltas` holds each query's mean weight gradient.
pub fn sum_sink_gradient(job: Job<'_>, lse: &DeviceTensor, deltas: &DeviceTensor) {
    let units = job.launcher.hardware.units_per_cube(512);
    let spec = Spec { name: "attention_sink_gradient", units, cubes: job.problem.heads };
    let args = ArgsLaunch { params: job.params(), lse: Binding::read(lse), deltas: Binding::read(deltas) };
    job.launcher.launch::<Args, usize>(spec, kernel::expand, args, units);
}
