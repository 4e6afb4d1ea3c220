//! The portable backward pass. One kernel serves both walks, with queries and keys changing places.

use super::{
    dots::{Dots, RUN, zeros},
    grid::{Grid, Place},
    tile::{Held, Shape, Stage},
};
use crate::{
    CELL, DeviceTensor,
    algorithm::{CaptureGradients, Columns, Job, Rows, Statistics, Task, Weights},
    blocks::{Span, TileLists, Walk},
    engine::backward::{Backward, Side, oriented},
    launch::{Binding, Buffer, Launcher, Real, View, real},
    plan::PortablePlan,
    rule::Exact,
    sequences::{Pages, Scheduled},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct DeltaArgs {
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

/// Each query's mean weight gradient, less the gradient of its log-sum-exp.
#[cube]
fn delta_kernel(args: &DeltaArgs, #[comptime] _config: ()) {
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

#[derive(CubeType, CubeLaunch)]
struct Args {
    task: Task,
    lists: TileLists,
    grid: Grid,
    /// Absent.
    pages: Pages,
    rows: Side,
    columns: Side,
    /// Of `rows`; the incoming gradient has none.
    gradients: Side,
    /// With the means for deltas.
    statistics: Statistics,
    /// With the gradients of the log-sum-exp for deltas, if it has any.
    to_lse: Statistics,
}

/// Adds what query head `head` gives to the gradients of the unit's rows.
#[cube]
fn add_head(
    args: &Args,
    place: Place,
    head: i32,
    to_scoring: &mut Held,
    to_weighting: &mut Held,
    #[comptime] shape: Shape,
) {
    let (plan, tiling, layout) = (comptime!(shape.plan), comptime!(shape.tiling()), comptime!(shape.layout()));
    let (task, segment, pages) = (&args.task, place.item.segment, &args.pages);
    let site = task.site::<Exact>(segment, head);
    let span = Span::new(segment, &site, place.item.tile, tiling);
    let walk = Walk::new(span, &args.lists, place.item.of_head(head), tiling);
    let rows = Rows::new::<Exact>(task, &site, span, place.row, layout);
    let own = segment.run(shape.transposed, place.item.head, place.row, span.end_row);
    let others =
        segment.run(comptime!(!shape.transposed), task.column_head(head, shape.transposed), 0i32, span.end_column);
    let mut scoring = Held::first_part(&args.rows.scoring, own, plan);
    let mut weighting = Held::first_part(&args.rows.weighting, own, plan);
    let mut stage = Stage::new(shape);
    // Every part of the channels finds the same gradients of the scores; the first passes them on.
    let captures = CaptureGradients::new(&site, place.channel == 0);
    let mut ones = Array::<Real>::new(plan.rows);
    #[unroll]
    for r in 0..plan.rows {
        ones[r] = real(1.0);
    }

    for index in 0..walk.steps {
        let step = walk.step(&args.lists, index);
        let start = span.first_column(step.tile, tiling);
        let end = min(start + comptime!(CELL as i32), span.end_column);
        for first in range_stepped(start, end, comptime!(plan.columns as i32)) {
            let other = others.from(first);
            let products = stage.products(&mut scoring, &args.rows.scoring, own, &args.columns.scoring, pages, other);
            let mut gradients =
                stage.products(&mut weighting, &args.rows.weighting, own, &args.columns.weighting, pages, other);
            let first_query = if comptime!(shape.transposed) { first } else { place.row };
            let (saved, deltas) = args.statistics.load(task, segment, head, first_query, layout);
            let weights = Weights::recompute::<Exact>(&rows, Columns::of(other, 0i32, step.partial), &products, &saved);
            let has_lse_gradient = args.to_lse.is_bound();
            let to_lse = if comptime!(has_lse_gradient) {
                args.to_lse.load(task, segment, head, first_query, layout).1
            } else {
                Sequence::<Real>::new()
            };
            weights.differentiate_apart::<Exact>(&mut gradients, &deltas, &to_lse, &captures);
            stage.accumulate(to_scoring, &ones, &gradients, &args.columns.scoring, pages, other, place.channel);
            if comptime!(shape.transposed) {
                stage.accumulate(
                    to_weighting,
                    &ones,
                    &weights.retained(),
                    &args.columns.weighting,
                    pages,
                    other,
                    place.channel,
                );
            }
        }
    }
    captures.flush::<Exact>(&site);
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: Shape) {
    let plan = comptime!(shape.plan);
    let task = &args.task;
    for number in range_stepped(CUBE_POS, args.grid.places(task), CUBE_COUNT) {
        let place = args.grid.place(task, number, plan);
        let segment = place.item.segment;
        let to = segment.run(shape.transposed, place.item.head, place.row, segment.rows(shape.transposed));
        if place.first_row < to.end {
            let mut to_scoring = Held::zeros(plan);
            let mut to_weighting = Held::zeros(plan);
            let (first_head, end_head) = task.query_heads(place.item.head, shape.transposed);
            for head in first_head..end_head {
                add_head(args, place, head, &mut to_scoring, &mut to_weighting, shape);
            }
            #[unroll]
            for r in 0..plan.rows {
                if to.has(comptime!(r as i32)) {
                    to_scoring.store(&args.gradients.scoring, to, place.channel, r, task.scale.get::<Real>());
                    if comptime!(shape.transposed) {
                        let factor = task.survivor_scale.get::<Real>();
                        to_weighting.store(&args.gradients.weighting, to, place.channel, r, factor);
                    }
                }
            }
        }
    }
}

pub(in crate::engine) fn backward(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    plan: PortablePlan,
    tensors: &Backward<'_>,
) {
    let problem = &job.call.problem;
    let Backward { inputs, saved, incoming, deltas, .. } = *tensors;
    let [means, to_lse] =
        [(); 2].map(|()| incoming.lse.is_some().then(|| DeviceTensor::empty(launcher, &deltas.shape, deltas.dtype)));
    let args = DeltaArgsLaunch::new(
        View::read(&saved.out),
        View::read(&incoming.out),
        incoming.lse.as_ref().map_or_else(View::absent, View::read),
        Binding::write(deltas),
        means.as_ref().map_or_else(Binding::absent, Binding::write),
        to_lse.as_ref().map_or_else(Binding::absent, Binding::write),
        problem.heads,
        problem.queries,
        deltas.len(),
    );
    launcher.launch::<DeltaArgs, ()>(
        launcher.elementwise("attention_portable_deltas", deltas.len()),
        delta_kernel::expand,
        args,
        (),
    );

    for transposed in [false, true] {
        let shape = Shape { plan, transposed };
        let (name, owned) = match transposed {
            false => ("attention_portable_backward_q", [problem.heads, problem.queries, problem.head_size]),
            true => ("attention_portable_backward_kv", [problem.key_heads, problem.keys, problem.widest_head()]),
        };
        let scheduled = Scheduled::packed(launcher, job, shape.tiling());
        let (spec, grid) = shape.grid(name, [problem.batch, owned[0], owned[1], owned[2]], scheduled.as_ref());
        let job = job.of_sweep(transposed);
        let [rows, columns] = oriented([&inputs.q, &incoming.out], [&inputs.k, &inputs.v], transposed).map(Side::read);
        let args = ArgsLaunch::new(
            job.task(),
            TileLists::of(launcher, job, shape.tiling(), scheduled.as_ref()),
            grid,
            Pages::absent(),
            rows,
            columns,
            tensors.results(transposed),
            Statistics::bind(&saved.normalizer, means.as_ref().unwrap_or(deltas)),
            to_lse.as_ref().map_or_else(Statistics::absent, |to_lse| Statistics::bind(&saved.normalizer, to_lse)),
        );
        launcher.launch::<Args, Shape>(spec, kernel::expand, args, shape);
    }
}
