//! The portable forward pass.

use super::{
    grid::{Grid, Place},
    tile::{Held, Shape, Stage},
};
use crate::{
    CELL,
    algorithm::{Columns, Job, Rows, Run, Softmax, Task, Totals},
    blocks::{Span, TileLists, Walk},
    call::Targets,
    launch::{Launcher, View},
    plan::PortablePlan,
    rule::{Exact, Site},
    sequences::{Pages, Scheduled},
};
use cubecl::prelude::*;

/// What every forward kernel takes.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Pass {
    pub task: Task,
    lists: TileLists,
    pages: Pages,
    q: View,
    k: View,
    v: View,
    out: View,
    totals: Totals,
}

impl Pass {
    pub fn bind(job: Job<'_>, lists: <TileLists as LaunchArg>::RuntimeArg, targets: Targets<'_>) -> PassLaunch {
        let [q, k, v] = [&job.inputs.q, &job.inputs.k, &job.inputs.v].map(View::read);
        PassLaunch::new(
            job.task(),
            lists,
            Pages::bind(job.inputs),
            q,
            k,
            v,
            View::write(targets.out),
            Totals::bind(targets),
        )
    }
}

/// What a unit has found for its rows, in one part of the channels.
#[derive(CubeType)]
pub(super) struct Found {
    pub softmax: Softmax,
    pub sums: Held,
}

#[cube]
impl Pass {
    pub fn walk(
        &self,
        rows: &Rows,
        walk: Walk,
        queries: Run,
        keys: Run,
        channel: usize,
        #[comptime] shape: Shape,
    ) -> Found {
        let plan = comptime!(shape.plan);
        let mut held = Held::first_part(&self.q, queries, plan);
        let mut sums = Held::zeros(plan);
        let mut stage = Stage::new(shape);
        let mut softmax = Softmax::new(comptime!(shape.layout()));
        for index in 0..walk.steps {
            let step = walk.step(&self.lists, index);
            let start = step.tile * comptime!(CELL as i32);
            for first in
                range_stepped(start, min(start + comptime!(CELL as i32), keys.end), comptime!(plan.columns as i32))
            {
                let mut scores = stage.products(&mut held, &self.q, queries, &self.k, &self.pages, keys.from(first));
                softmax.step::<Exact>(rows, Columns { own: first, first, partial: step.partial }, &mut scores);
                stage.accumulate(
                    &mut sums,
                    &softmax.correction,
                    &scores,
                    &self.v,
                    &self.pages,
                    keys.from(first),
                    channel,
                );
            }
        }
        Found { softmax, sums }
    }

    /// Closes and stores the unit's rows.
    pub fn store(&self, place: Place, site: &Site, rows: &Rows, found: &Found) {
        let (segment, head) = (place.item.segment, place.item.head);
        let to = segment.run(false, head, place.row, segment.queries);
        #[unroll]
        for r in 0..comptime!(rows.layout.rows) {
            let total = found.softmax.finish::<Exact>(site, rows.scale, r);
            if to.has(comptime!(r as i32)) {
                found.sums.store(&self.out, to, place.channel, r, total.factor);
                if place.channel == 0 {
                    self.totals.store(&self.task, segment, head, place.row + comptime!(r as i32), &total);
                }
            }
        }
    }
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    pass: Pass,
    grid: Grid,
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: Shape) {
    let (pass, task, tiling) = (&args.pass, &args.pass.task, comptime!(shape.tiling()));
    for number in range_stepped(CUBE_POS, args.grid.places(task), CUBE_COUNT) {
        let place = args.grid.place(task, number, comptime!(shape.plan));
        let (segment, head) = (place.item.segment, place.item.head);
        if place.first_row < segment.queries {
            let site = task.site::<Exact>(segment, head);
            let span = Span::new(segment, &site, place.item.tile, tiling);
            let walk = Walk::new(span, &pass.lists, place.item, tiling);
            let rows = Rows::new::<Exact>(task, &site, span, place.row, comptime!(shape.layout()));
            let queries = segment.run(false, head, place.row, span.end_row);
            let keys = segment.run(true, head / task.group, 0i32, span.end_column);
            pass.store(place, &site, &rows, &pass.walk(&rows, walk, queries, keys, place.channel, shape));
        }
    }
}

pub(crate) fn forward(launcher: &mut Launcher<'_>, job: Job<'_>, plan: PortablePlan, targets: Targets<'_>) {
    let shape = Shape { plan, transposed: false };
    let scheduled = Scheduled::packed(launcher, job, shape.tiling());
    let (spec, grid) = shape.grid("attention_portable_forward", job.call.problem.output_shape(), scheduled.as_ref());
    let lists = TileLists::of(launcher, job, shape.tiling(), scheduled.as_ref());
    launcher.launch::<Args, Shape>(spec, kernel::expand, ArgsLaunch::new(Pass::bind(job, lists, targets), grid), shape);
}
