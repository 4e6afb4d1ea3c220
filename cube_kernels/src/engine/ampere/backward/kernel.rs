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
//! that barrier, and dV and dK come after it. Where one tile has all keys, dQ is stored and not added, and each step ends by
//! computing the statistics of the next.

use super::{
    dq::{add_dq, postprocess, store_dq},
    step::Memory,
};
use crate::{
    algorithm::{Columns, Statistics},
    engine::{
        ampere::{
            load::{BiasView, load_tile},
            tiles::{WarpBackward, WarpTiles},
        },
        common::{BackwardTensors, Pass, Side},
        tensor_core::{
            BackwardKind, DeltaTile, Deltas, Destination, FirstQuery, Head, Preprocess, Preprocessed, QueryBlocks,
            Warp, bias_registers, clear_foreign_deltas, first_column, first_row, has_bias_rows, store_gradients,
            with_row_gradients,
        },
    },
    geometry::{Bounds, KernelParams, KeySource, RowRange},
    launch::{Real, Spec, View},
    schedule::{BlockLists, Scheduler, Steps, WorkItem},
    tile::{Fragment, ptx},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    rows: Side,
    columns: Side,
    bias: ComptimeOption<BiasView>,
    params: KernelParams,
    lists: BlockLists,
    scheduler: Scheduler,
    blocks: QueryBlocks,
    statistics: Statistics,
    gradients: Side,
    one_tile: ComptimeOption<OneTile>,
}

/// What takes the place of the launches before and after, in a kernel of [that kind](BackwardKind::OneTile).
#[derive(CubeType, CubeLaunch)]
struct OneTile {
    deltas: Deltas,
    dq: View,
}

#[cube]
fn first_query(queries: RowRange) -> FirstQuery {
    FirstQuery { batch: queries.batch, head: queries.head, query: queries.row(0i32) as u32 }
}

/// Where the kernel computes its own statistics, stores those of step `index`, if there is one. Their loads have started.
#[cube]
fn finish_statistics(args: &Args, memory: &Memory, item: WorkItem, bounds: Bounds, steps: Steps, index: i32) {
    #[comptime]
    if let ComptimeOption::Some(one_tile) = &args.one_tile {
        if index < steps.count {
            let queries =
                item.columns(&args.params, bounds, steps.in_band(index).tile, comptime!(memory.shape.tiling()));
            let own = one_tile.deltas.finish(first_query(queries), comptime!(memory.shape.delta_tile()));
            if own.exist {
                let to = memory.columns(index).statistics.across(own.row, 1usize);
                #[unroll]
                for which in 0..3usize {
                    ptx::store_own_shared(to.at(which, 0usize), u32::reinterpret(f32::cast_from(own.values[which])));
                }
            }
        }
    }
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
        #[comptime]
        if let ComptimeOption::Some(bias) = &args.bias {
            bias.load(
                columns,
                bounds.first_row as u32,
                to.bias,
                warps,
                comptime!(memory.shape.kind == BackwardKind::OneTile),
            );
        }
        #[comptime]
        if let ComptimeOption::Some(one_tile) = &args.one_tile {
            one_tile.deltas.load(first_query(columns), comptime!(memory.shape.delta_tile()));
        }
        if comptime!(tiling.transposed && memory.shape.kind != BackwardKind::OneTile) {
            let (layout, own) = (comptime!(to.statistics.layout), UNIT_POS_X * 4);
            let from = args.blocks.statistics(args.blocks.number(&args.params, item, tile, tiling.columns), layout);
            let is_inside = own < comptime!((layout.rows * layout.channels) as u32);
            ptx::cp_async_if(
                is_inside,
                to.statistics.from(0u32, own).address,
                from.from(0u32, own).address,
                true,
                comptime!(ptx::Fetch::Line),
            );
        }
    }
}

/// Adds what the query head of `item` gives to the gradients of the cube's rows.
#[cube]
fn mainloop(args: &Args, memory: &Memory, item: WorkItem, bounds: Bounds, #[comptime] fragment: Fragment) {
    let (params, shape, tiling) = (&args.params, comptime!(memory.shape), comptime!(memory.shape.tiling()));
    let steps = if comptime!(shape.kind == BackwardKind::OneTile) {
        // Queries that see no key need their zeros too.
        Steps::every(bounds, &args.lists, tiling).share(item, tiling)
    } else {
        Steps::new(bounds, &args.lists, item, tiling)
    };
    // The last head's last step may still be reading the first stage.
    ptx::cube_sync();
    load_columns(args, memory, item, bounds, steps, 0i32);
    finish_statistics(args, memory, item, bounds, steps, 0i32);
    let own_row = bounds.first_row + first_row(memory.strip);
    let own_column = memory.across as i32 * comptime!(shape.tiles.own_columns() as i32) + first_column();
    let head = Head::new(params, &args.statistics, &args.lists, item, bounds, own_row, fragment);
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
        memory.step(index, &head, Columns::of(columns, columns.first + own_column, step));
        // A single stage must be free before it is refilled. dQ needs every warp's dS, which the step has already
        // waited for if warps share their rows.
        if comptime!(shape.stages == 1 || (shape.kind.multiplies_dq() && !shape.shares_rows())) {
            ptx::cube_sync();
        }
        if comptime!(shape.stages == 1) {
            load_columns(args, memory, item, bounds, steps, index + 1);
        }
        if comptime!(shape.kind.accumulates_dq()) {
            let number = args.blocks.number(params, item, step.tile, tiling.columns);
            let block = args.blocks.dq_accum(number, comptime!(shape.tiles.dq_block(tiling.columns)));
            add_dq(block, memory.ds, memory.row_qk, columns, shape);
        }
        #[comptime]
        if let ComptimeOption::Some(one_tile) = &args.one_tile {
            store_dq(&one_tile.dq, memory.ds, memory.row_qk, columns, params.scale.get::<Real>(), shape.tiles);
        }
        finish_statistics(args, memory, item, bounds, steps, index + 1);
    }
    head.finish();
}

#[cube]
fn differentiate(args: &Args, memory: &Memory, number: u32) {
    let (params, tiles, tiling) = (&args.params, comptime!(memory.shape.tiles), comptime!(memory.shape.tiling()));
    let products = comptime!(memory.shape.products());
    let fragment = comptime!(memory.shape.fragment());
    let item = args.scheduler.item(params, args.scheduler.locate(number, tiling), tiling);
    let (first_head, end_head) = item.query_heads(params, tiling);
    let bounds = item.bounds(params, &params.site::<Warp>(item.segment, first_head), tiling);
    let rows = item.segment.range(tiling.transposed, item.head, bounds.first_row, bounds.end_row);
    // A few queries leave most keys behind their window, and those only need their zeros.
    if comptime!(memory.shape.kind == BackwardKind::OneTile) || Steps::of_band(bounds, tiling).count > 0 {
        load_tile(&args.rows.qk, rows, memory.row_qk, tiles.warps);
        load_tile(&args.rows.vo, rows, memory.row_vo, tiles.warps);
    }
    ptx::clear(products.d_qk.result);
    ptx::clear(products.dv.result);
    for head in first_head..end_head {
        mainloop(args, memory, item.of_head(params, head, tiling), bounds, fragment);
    }

    #[unroll]
    for r in 0..fragment.rows {
        let row = bounds.first_row + first_row(memory.strip) + comptime!(fragment.row_offset(r));
        let to = Destination::new(item, row, memory.across * comptime!(products.d_qk.columns() as u32), tiling);
        let dv_channel = memory.across * comptime!(products.dv.columns() as u32);
        store_gradients(params, bounds, &args.gradients, to, dv_channel, products, fragment, r);
    }
    // The next item loads its rows at once. With no step to take, this one's may even be on their way still.
    ptx::cp_async_wait_all();
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: WarpBackward) {
    ptx::declare(comptime!(shape.products().registers(shape.tiles.dq().result)));
    ptx::declare(comptime!(vec![bias_registers(shape.tiles.bias, shape.fragment())]));
    #[comptime]
    if let ComptimeOption::Some(one_tile) = &args.one_tile {
        one_tile.deltas.declare(comptime!(shape.delta_tile()));
    }
    let memory = Memory::new(shape);
    if comptime!(args.params.source == KeySource::Packed) {
        for number in range_stepped(CUBE_POS_X, args.scheduler.count(), CUBE_COUNT_X) {
            differentiate(args, &memory, number);
        }
    } else {
        differentiate(args, &memory, CUBE_POS_X);
    }
}

impl WarpBackward {
    fn delta_tile(self) -> DeltaTile {
        DeltaTile { operand: self.tiles.operands.out(), queries: self.tiles.columns, units: 32 * self.tiles.warps }
    }

    /// A pass of these `kernels`, in their order.
    pub fn backward(kernels: &[Self], pass: Pass<'_>, tensors: &BackwardTensors<'_>) {
        let (job, first @ Self { tiles: tiles @ WarpTiles { operands, .. }, kind, .. }) = (pass.job, kernels[0]);
        let (dq_block, is_one_tile) =
            (kind.accumulates_dq().then(|| tiles.dq_block(tiles.columns)), kind == BackwardKind::OneTile);
        let preprocessed = match is_one_tile {
            true => Preprocessed::operands_alone(job, operands, tensors),
            false => Preprocess { operands, queries: tiles.columns, dq_block }.launch(job, tensors),
        };
        let column_bytes = operands.column_bytes() + dq_block.map_or(0, |block| block.bytes() / tiles.columns);
        for mut shape in kernels.iter().copied() {
            shape.tiles.bias = shape.tiles.bias.filter(|_| has_bias_rows(job));
            let transposed = shape.kind.is_transposed();
            let work = pass.items(shape.tiling(), shape.pace(&job.launcher.hardware));
            let lists = if is_one_tile { pass.no_lists() } else { pass.lists(&work, shape.tiling()) };
            let [rows, columns] = preprocessed.sides(transposed).map(Side::read);
            let one_tile = is_one_tile.then(|| OneTileLaunch {
                deltas: preprocessed.deltas(job, tensors),
                dq: View::write(&tensors.gradients.q),
            });
            let sums = with_row_gradients(job, &work, tensors.results(transposed), |gradients| {
                let args = ArgsLaunch {
                    rows,
                    columns,
                    bias: BiasView::bind(job, shape.tiles.bias),
                    params: job.of_backward(transposed).params(),
                    lists,
                    scheduler: work.scheduler(job, column_bytes),
                    blocks: preprocessed.blocks(),
                    statistics: if transposed { Statistics::absent() } else { tensors.statistics() },
                    gradients,
                    one_tile: one_tile.into(),
                };
                let spec =
                    Spec { name: "attention_ampere_backward", units: 32 * shape.tiles.warps, cubes: work.cubes() };
                job.launcher.launch::<Args, Self>(spec, kernel::expand, args, shape);
            });
            match (&preprocessed.dq_accum, sums) {
                (Some(dq_accum), sums) => postprocess(job, first, dq_accum, &tensors.gradients.q, sums),
                (None, Some(sums)) => sums.launch(job.launcher),
                (None, None) => (),
            }
        }
    }
}
