//! The first launch of the portable backward pass.

use super::dots::{Dots, RUN, zeros};
use crate::{
    engine::common::BackwardTensors,
    geometry::Job,
    launch::{Binding, Buffer, DeviceTensor, Real, View},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    out: View,
    out_gradient: View,
    lse_gradient: View,
    deltas: Buffer,
    /// The two terms of a delta. They are absent if it has only the first.
    means: Buffer,
    to_lse: Buffer,
    heads: usize,
    queries: usize,
    rows: usize,
}

/// `delta = rowsum(O * dO) - dlse`, for each query.
#[cube]
fn kernel(args: &Args, #[comptime] _config: ()) {
    if ABSOLUTE_POS < args.rows {
        let matrix = ABSOLUTE_POS / args.queries;
        let (batch, head, query) =
            ((matrix / args.heads) as i32, (matrix % args.heads) as i32, (ABSOLUTE_POS % args.queries) as i32);
        let (out, gradient) = (args.out.offset(batch, head, query), args.out_gradient.offset(batch, head, query));
        let mut dots = Dots::new(1usize);
        for run in range_stepped(0usize, args.out.channels, RUN) {
            let mut partial = zeros(1usize);
            for channel in run..min(run + RUN, args.out.channels) {
                partial[0usize] += args.out.load(out, channel) * args.out_gradient.load(gradient, channel);
            }
            dots.add(&partial);
        }
        let mut delta = dots.totals[0usize];
        if args.lse_gradient.buffer.is_bound() {
            let to_lse = args.lse_gradient.load(args.lse_gradient.offset(batch, head, query), 0usize);
            args.means.store::<Real>(ABSOLUTE_POS, delta);
            args.to_lse.store::<Real>(ABSOLUTE_POS, to_lse);
            delta -= to_lse;
        }
        args.deltas.store::<Real>(ABSOLUTE_POS, delta);
    }
}

/// Writes the deltas. If there is a dlse, it also gives their two terms apart.
pub(super) fn preprocess(
    Job { launcher, problem, .. }: Job<'_>,
    tensors: &BackwardTensors<'_>,
) -> [Option<DeviceTensor>; 2] {
    let BackwardTensors { saved, incoming, deltas, .. } = *tensors;
    let terms = [(); 2].map(|()| incoming.lse.is_some().then(|| launcher.empty(&deltas.shape, deltas.dtype)));
    let [means, to_lse] = terms.each_ref().map(|term| term.as_ref().map_or_else(Binding::absent, Binding::write));
    let args = ArgsLaunch {
        out: View::read(&saved.out),
        out_gradient: View::read(&incoming.out),
        lse_gradient: incoming.lse.as_ref().map_or_else(View::absent, View::read),
        deltas: Binding::write(deltas),
        means,
        to_lse,
        heads: problem.heads,
        queries: problem.queries,
        rows: deltas.len(),
    };
    let spec = launcher.elementwise("attention_portable_preprocess", deltas.len());
    launcher.launch::<Args, ()>(spec, kernel::expand, args, ());
    terms
}
