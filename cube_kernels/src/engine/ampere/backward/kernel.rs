//! The main kernel. Where rows are keys, each warp has rows of its own, and there are two stages:
//!
//! ```text
//! load K and V
//! for each query head of the group, for each step j:
//!     barrier: Q, dO and the statistics of step j have arrived;  start those of step j + 1
//!     S^T = K Q^T;    P^T = exp(S^T - lse);          dV += P^T dO
//!     dP^T = V dO^T;  dS^T = P^T * (dP^T - delta);   dK += dS^T Q
//!     barrier: all warps have written dS^T;          dQ[j] += dS K, by atomic adds
//! store dK and dV
//! ```
//!
//! With one stage, step j + 1 starts to load after the second barrier. Where warps share rows, they also exchange P at
//! that barrier, and dV and dK come after it.

use super::{
    dq::{add_dq, postprocess},
    step::Memory,
};
use crate::{
    algorithm::{Columns, Statistics},
    engine::{
        ampere::{load::load_tile, plan::AmperePlan, tiles::WarpBackward},
        common::{BackwardTensors, Pass, Side},
        tensor_core::{
            Destination, Head, Preprocess, QueryBlocks, Warp, clear_foreign_deltas, first_column, first_row,
            store_gradients, warp_fragment,
        },
    },
    geometry::{Bounds, KernelParams, KeySource},
    launch::Spec,
    schedule::{BlockLists, Scheduler, Splitting, Steps, WorkItem},
    tile::{Fragment, ptx},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    rows: Side,
    columns: Side,
    params: KernelParams,
    lists: BlockLists,
    scheduler: Scheduler,
    blocks: QueryBlocks,
    statistics: Statistics,
    gradients: Side,
}

/// Starts to load the columns of step `index`, if there is one. `item` holds a query head.
#[cube]
fn load_columns(args: &Args, memory: &Memory, item: WorkItem, bounds: Bounds, steps: Steps, index: i32) {
    let (tiling, warps) = (comptime!(memory.shape.tiling()), comptime!(memory.shape.tiles.warps));
    if index < steps.count {
        let (to, tile) = (memory.columns(index), steps.at(&args.lists, index).tile);
        let columns = item.columns(&args.params, bounds, tile, tiling);
        load_tile(&args.columns.qk, columns, to.qk, warps);
        load_tile(&args.columns.vo, columns, to.vo, warps);
        if comptime!(tiling.transposed) {
            let (layout, own) = (comptime!(to.statistics.layout), UNIT_POS_X * 4);
            let from = args.blocks.statistics(args.blocks.number(&args.params, item, tile, tiling.columns), layout);
            let is_inside = own < comptime!((layout.rows * layout.channels) as u32);
            ptx::cp_async_if(is_inside, to.statistics.from(0u32, own).address, from.from(0u32, own).address, true);
        }
    }
}

/// Adds what the query head of `item` gives to the gradients of the cube's rows.
#[cube]
fn mainloop(args: &Args, memory: &Memory, item: WorkItem, bounds: Bounds, #[comptime] fragment: Fragment) {
    let (params, shape, tiling) = (&args.params, comptime!(memory.shape), comptime!(memory.shape.tiling()));
    let steps = Steps::new(bounds, &args.lists, item, tiling);
    // The last head's last step may still be reading the first stage.
    ptx::cube_sync();
    load_columns(args, memory, item, bounds, steps, 0i32);
    let own_row = bounds.first_row + first_row(memory.strip);
    let own_column = memory.across as i32 * comptime!(shape.tiles.own_columns() as i32) + first_column();
    let head = Head::new(params, &args.statistics, item.segment, item.head, bounds, own_row, fragment);
    for index in 0..steps.count {
        let step = steps.at(&args.lists, index);
        let columns = item.columns(params, bounds, step.tile, tiling);
        // This barrier also means that all warps are done with the last step's stage, P and dS.
        ptx::cp_async_wait_all();
        if comptime!(columns.may_start_early) {
            if columns.is_cut(tiling.columns) {
                clear_foreign_deltas(memory.columns(index).statistics, columns, UNIT_POS_X);
                ptx::cube_sync();
            }
        }
        if comptime!(shape.stages == 2) {
            load_columns(args, memory, item, bounds, steps, index + 1);
        }
        memory.step(index, &head, Columns::of(columns, columns.first + own_column, step.partial));
        // A single stage must be free before it is refilled. dQ needs every warp's dS, which the step has already
        // waited for if warps share their rows.
        if comptime!(shape.stages == 1 || (shape.kind.accumulates_dq() && !shape.shares_rows())) {
            ptx::cube_sync();
        }
        if comptime!(shape.stages == 1) {
            load_columns(args, memory, item, bounds, steps, index + 1);
        }
        if comptime!(shape.kind.accumulates_dq()) {
            let number = args.blocks.number(params, item, step.tile, tiling.columns);
            let block = args.blocks.dq_accum(number, comptime!(shape.tiles.dq_block(tiling.columns)));
            add_dq(block, memory.ds, memory.row_qk, columns, shape.tiles);
        }
    }
    head.finish();
}

#[cube]
fn differentiate(args: &Args, memory: &Memory, number: u32) {
    let (params, tiles, tiling) = (&args.params, comptime!(memory.shape.tiles), comptime!(memory.shape.tiling()));
    let products = comptime!(memory.shape.products());
    let fragment = comptime!(warp_fragment(tiles.strips, tiles.own_columns(), tiling.transposed));
    let item = args.scheduler.item(params, args.scheduler.locate(number, tiling));
    let (first_head, end_head) = params.query_heads(item.head, tiling.transposed);
    let bounds = item.bounds(params, &params.site::<Warp>(item.segment, first_head), tiling);
    let rows = item.segment.range(tiling.transposed, item.head, bounds.first_row, bounds.end_row);
    load_tile(&args.rows.qk, rows, memory.row_qk, tiles.warps);
    load_tile(&args.rows.vo, rows, memory.row_vo, tiles.warps);
    ptx::clear(products.d_qk.result);
    ptx::clear(products.dv.result);
    for head in first_head..end_head {
        mainloop(args, memory, item.of_head(head), bounds, fragment);
    }

    #[unroll]
    for r in 0..fragment.rows {
        let row = bounds.first_row + first_row(memory.strip) + comptime!(fragment.row_offset(r));
        let to =
            Destination::new(item, row, memory.across * comptime!(products.d_qk.columns() as u32), tiling.transposed);
        let dv_channel = memory.across * comptime!(products.dv.columns() as u32);
        store_gradients(params, &args.gradients, to, dv_channel, products, fragment, r);
    }
    // The next item loads its rows at once. With no step to take, this one's may even be on their way still.
    ptx::cp_async_wait_all();
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: WarpBackward) {
    ptx::declare(comptime!(shape.products().registers(shape.tiles.dq().result)));
    let memory = Memory::new(shape);
    if comptime!(args.params.source == KeySource::Packed) {
        for number in range_stepped(CUBE_POS_X, args.scheduler.count(), CUBE_COUNT_X) {
            differentiate(args, &memory, number);
        }
    } else {
        differentiate(args, &memory, CUBE_POS_X);
    }
}

impl AmperePlan {
    pub fn backward(&self, pass: Pass<'_>, tensors: &BackwardTensors<'_>) {
        let (job, WarpBackward { tiles, kind, .. }) = (pass.job, self.backward[0]);
        let dq_block = kind.accumulates_dq().then(|| tiles.dq_block(tiles.columns));
        let preprocessed =
            Preprocess { operands: tiles.operands, queries: tiles.columns, dq_block }.launch(job, tensors, None);
        let dq_bytes = dq_block.map_or(0, |block| block.bytes() / tiles.columns);
        for &shape in &self.backward {
            let transposed = shape.kind.is_transposed();
            let (work, lists) = pass.work(shape.tiling(), Splitting::default());
            let (params, scheduler) =
                (job.of_backward(transposed).params(), work.scheduler(job, tiles.column_bytes() + dq_bytes));
            let [rows, columns] = preprocessed.sides(transposed).map(Side::read);
            let (blocks, statistics, gradients) =
                (preprocessed.blocks(), tensors.statistics(), tensors.results(transposed));
            let args = ArgsLaunch { rows, columns, params, lists, scheduler, blocks, statistics, gradients };
            let spec = Spec { name: "attention_ampere_backward", units: 32 * shape.tiles.warps, cubes: work.cubes() };
            job.launcher.launch::<Args, WarpBackward>(spec, kernel::expand, args, shape);
        }
        if let Some(dq_accum) = &preprocessed.dq_accum {
            postprocess(job, tiles, dq_accum, &tensors.gradients.q);
        }
    }
}
