//! The Ampere forward pass.
//!
//! A step's values arrive during its scores, and the next step's keys during its softmax and output.

use super::tile::{Run, load};
use crate::{
    DeviceTensor, Inputs, Outputs,
    algorithm::{Columns, Job, Rows, Softmax, Task},
    blocks::{Span, TileLists, Walk},
    engine::tensor_core::{
        lanes::{self, Warp},
        octet::readable,
        order::{Order, Work},
        ptx,
        store::Results,
    },
    launch::{Launcher, Spec, View},
    plan::Tiles,
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    q: View,
    k: View,
    v: View,
    task: Task,
    lists: TileLists,
    order: Order,
    results: Results,
}

#[cube]
fn kernel(args: &Args, #[comptime] tiles: Tiles) {
    let (heads, tiling) = (comptime!(tiles.heads), comptime!(tiles.tiling(false)));
    let layout = comptime!(lanes::layout(tiles.strips, tiles.columns, false));
    let (scores, output) =
        (comptime!(tiles.pairs("score", heads.scoring)), comptime!(tiles.sums("output", heads.weighting)));
    let weights = comptime!(lanes::rounded("weight", scores.result, heads.operand));
    ptx::declare(scores.result);
    ptx::declare(weights);
    ptx::declare(output.result);
    let pitch = comptime!(tiles.pitch(heads.scoring) as u32);
    let q = ptx::shared_arena(comptime!(tiles.forward_bytes()));
    let k = q + comptime!(tiles.rows() as u32 * pitch);
    let v = k + comptime!(tiles.columns as u32 * pitch);

    let task = &args.task;
    let item = args.order.item(CUBE_POS_X, tiling);
    let (batch, key_head) = (item.batch, task.column_head(item.head, false));
    let site = task.site::<Warp>(batch, item.head);
    let span = Span::new(task, &site, item.tile, tiling);
    let walk = Walk::new(span, &args.lists, batch, item.head, item.tile, tiling);
    if walk.steps > 0 {
        let queries = Run { batch, head: item.head, first: span.first_row, end: span.end_row };
        load(&args.q, queries, q, tiling.rows, heads.scoring, tiles);
        let first = walk.step(&args.lists, 0i32).tile * comptime!(tiles.columns as i32);
        load(
            &args.k,
            Run { batch, head: key_head, first, end: span.end_column },
            k,
            tiles.columns,
            heads.scoring,
            tiles,
        );
    }
    let strip = UNIT_POS_X / 32 * comptime!(tiles.strips as u32);
    let query = span.first_row + lanes::first_row(strip);
    let rows = Rows::new::<Warp>(task, &site, span, query, layout);
    let mut softmax = Softmax::new(layout);
    ptx::clear(output.result);

    for index in 0..walk.steps {
        let step = walk.step(&args.lists, index);
        let first = step.tile * comptime!(tiles.columns as i32);
        let next = walk.step(&args.lists, min(index + 1, walk.steps - 1)).tile * comptime!(tiles.columns as i32);
        // Each wait also means that all warps are done with the buffer that is loaded next.
        ptx::wait_for_copies();
        load(
            &args.v,
            Run { batch, head: key_head, first, end: span.end_column },
            v,
            tiles.columns,
            heads.weighting,
            tiles,
        );
        ptx::warp_multiply_tiles(scores, q + strip * 16 * pitch, comptime!(tiles.over_channels(heads.scoring)), k);
        ptx::wait_for_copies();
        if index + 1 < walk.steps {
            let keys = Run { batch, head: key_head, first: next, end: span.end_column };
            load(&args.k, keys, k, tiles.columns, heads.scoring, tiles);
        }
        let mut values = lanes::read(scores.result);
        softmax.step::<Warp>(
            &rows,
            Columns { own: first + lanes::first_column(), first, partial: step.partial },
            &mut values,
        );
        ptx::scale_rows(output.result, &softmax.correction, layout.rows);
        lanes::write_rounded(weights, &values, heads.operand);
        ptx::warp_multiply_registers(output, weights, v);
    }
    args.results.store(task, &site, item, query, &softmax, rows.scale, output.result);
}

pub(crate) fn forward(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    tiles: Tiles,
    inputs: &Inputs<DeviceTensor>,
    outputs: &Outputs<DeviceTensor>,
) {
    let tiling = tiles.tiling(false);
    let work = Work::new(&job.call.problem, tiling, tiles.pair_pitch());
    let [q, k, v] =
        [&inputs.q, &inputs.k, &inputs.v].map(|input| View::read(&readable(launcher, input, tiles.heads.operand)));
    let lists = TileLists::of(launcher, job, tiling);
    let args = ArgsLaunch::new(q, k, v, job.task(), lists, work.order(), Results::bind(outputs));
    let spec = Spec { name: "attention_ampere_forward", units: tiles.units(), cubes: work.items() };
    launcher.launch::<Args, Tiles>(spec, kernel::expand, args, tiles);
}
