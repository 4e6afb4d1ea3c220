//! The portable forward pass.

use super::tile::{Grid, Held, Shape, Stage, Strip};
use crate::{
    CELL, DeviceTensor, Inputs, Outputs,
    algorithm::{Columns, Job, Rows, Softmax, Task},
    blocks::{Span, TileLists, Walk},
    launch::{Binding, Buffer, Launcher, View},
    plan::PortablePlan,
    rule::Exact,
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    task: Task,
    lists: TileLists,
    grid: Grid,
    q: View,
    k: View,
    v: View,
    out: View,
    lse: Buffer,
    normalizer: Buffer,
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: Shape) {
    let (plan, tiling, layout) = (comptime!(shape.plan), comptime!(shape.tiling()), comptime!(shape.layout()));
    let task = &args.task;
    let place = args.grid.place(plan);
    let (batch, head) = (place.batch, place.head);
    if batch < task.batch {
        let site = task.site::<Exact>(batch, head);
        let span = Span::new(task, &site, place.tile, tiling);
        let walk = Walk::new(span, &args.lists, batch, head, place.tile, tiling);
        let rows = Rows::new::<Exact>(task, &site, span, place.row, layout);
        let queries = Strip { batch, head, first: place.row, end: span.end_row };
        let mut held = Held::first_part(&args.q, queries, plan);
        let mut sums = Held::zeros(plan);
        let mut stage = Stage::new(shape);
        let mut softmax = Softmax::new(layout);

        for index in 0..walk.steps {
            let step = walk.step(&args.lists, index);
            let start = step.tile * comptime!(CELL as i32);
            for first in range_stepped(
                start,
                min(start + comptime!(CELL as i32), span.end_column),
                comptime!(plan.columns as i32),
            ) {
                let keys = Strip { batch, head: head / task.group, first, end: span.end_column };
                let mut scores = stage.products(&mut held, &args.q, queries, &args.k, keys);
                softmax.step::<Exact>(&rows, Columns { own: first, first, partial: step.partial }, &mut scores);
                stage.accumulate(&mut sums, &softmax.correction, &scores, &args.v, keys, place.channel);
            }
        }

        #[unroll]
        for r in 0..plan.rows {
            let total = softmax.finish::<Exact>(&site, rows.scale, r);
            let query = place.row + comptime!(r as i32);
            if query < task.queries {
                sums.store(&args.out, place, r, total.factor);
                if place.channel == 0 {
                    total.store(&args.lse, &args.normalizer, task.row_index(batch, head, query));
                }
            }
        }
    }
}

pub(crate) fn forward(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    plan: PortablePlan,
    inputs: &Inputs<DeviceTensor>,
    outputs: &Outputs<DeviceTensor>,
) {
    let shape = Shape { plan, transposed: false };
    let (spec, grid) = shape.grid("attention_portable_forward", job.call.problem.output_shape());
    let args = ArgsLaunch::new(
        job.task(),
        TileLists::of(launcher, job, shape.tiling()),
        grid,
        View::read(&inputs.q),
        View::read(&inputs.k),
        View::read(&inputs.v),
        View::write(&outputs.out),
        Binding::write(&outputs.lse),
        Binding::write(&outputs.normalizer),
    );
    launcher.launch::<Args, Shape>(spec, kernel::expand, args, shape);
}
