//! The main launch: its arguments, its shared memory, and a cube's walk.

use super::{q_sums, step::step};
use crate::{
    algorithm::{Columns, Item, Job, Run, Statistics, Task},
    blocks::{Span, TileLists, Walk},
    engine::{
        ampere::tile::load,
        backward::{Backward, Side},
        tensor_core::{
            blocks::Blocks,
            head::{Head, scrub_deltas, statistic_pair},
            lanes::{self, Warp},
            order::{Order, Work},
            prepare::Prepared,
            ptx,
            store::{Destination, store_gradients},
        },
    },
    launch::{Launcher, Spec},
    plan::{Sweep, SweepTiles},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    rows: Side,
    columns: Side,
    task: Task,
    lists: TileLists,
    order: Order,
    blocks: Blocks,
    statistics: Statistics,
    gradients: Side,
}

/// The tiles in shared memory.
#[derive(CubeType)]
pub(super) struct Memory {
    pub own_scoring: u32,
    pub own_weighting: u32,
    stages: u32,
    /// These two hold what the warps hand to each other, as far as they do.
    pub score_gradients: u32,
    pub weights: u32,
    #[cube(comptime)]
    shape: SweepTiles,
}

#[cube]
impl Memory {
    fn new(#[comptime] shape: SweepTiles) -> Memory {
        let tiles = comptime!(shape.tiles);
        let own_scoring = ptx::shared_arena(comptime!(shape.shared_bytes()));
        let stages = own_scoring + comptime!((tiles.rows() * tiles.pair_pitch()) as u32);
        let score_gradients = stages + comptime!((shape.stages * shape.stage_bytes()) as u32);
        Memory {
            own_scoring,
            own_weighting: own_scoring + comptime!((tiles.rows() * tiles.pitch(tiles.heads.scoring)) as u32),
            stages,
            score_gradients,
            weights: score_gradients + comptime!(shape.score_bytes() as u32),
            shape,
        }
    }

    /// The two tiles and the statistics of the columns of step `index`.
    pub fn stage(&self, index: u32) -> (u32, u32, u32) {
        let (shape, tiles) = (comptime!(self.shape), comptime!(self.shape.tiles));
        let start = self.stages + index % comptime!(shape.stages as u32) * comptime!(shape.stage_bytes() as u32);
        let weighting = start + comptime!((tiles.columns * tiles.pitch(tiles.heads.scoring)) as u32);
        (start, weighting, start + comptime!((tiles.columns * tiles.pair_pitch()) as u32))
    }
}

/// A warp's part of a step.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Place {
    /// Its first strip of rows.
    pub strip: u32,
    /// Its number among the warps that have those rows.
    pub share: u32,
}

/// The columns of tile `tile`. `item` holds a query head.
#[cube]
fn columns_of(task: &Task, item: Item, span: Span, tile: i32, #[comptime] shape: SweepTiles) -> Run {
    let transposed = comptime!(shape.sweep.is_transposed());
    let first = span.first_column(tile, comptime!(shape.tiles.tiling(transposed)));
    item.segment.run(comptime!(!transposed), task.column_head(item.head, transposed), first, span.end_column)
}

/// Starts to load the columns of step `index`, if there is one. `item` holds a query head.
#[cube]
fn load_columns(args: &Args, memory: &Memory, item: Item, span: Span, walk: Walk, index: i32) {
    let (shape, tiles) = (comptime!(memory.shape), comptime!(memory.shape.tiles));
    if index < walk.steps {
        let (scoring, weighting, statistics) = memory.stage(index as u32);
        let tile = walk.step(&args.lists, index).tile;
        let run = columns_of(&args.task, item, span, tile, shape);
        load(&args.columns.scoring, run, scoring, comptime!((tiles.columns, tiles.heads.scoring)), tiles);
        load(&args.columns.weighting, run, weighting, comptime!((tiles.columns, tiles.heads.weighting)), tiles);
        let (bytes, own) = (comptime!(shape.sweep.statistics_bytes(tiles.columns)), UNIT_POS_X * 16);
        if comptime!(bytes > 0) {
            let block = args.blocks.statistics(args.blocks.number(&args.task, item, tile, tiles.columns), bytes);
            ptx::copy_if(own < comptime!(bytes as u32), statistics + own, block + own as u64, true);
        }
    }
}

/// Adds what the query head of `item` gives to the gradients of the cube's rows.
#[cube]
fn add_head(args: &Args, memory: &Memory, item: Item, span: Span, place: Place, #[comptime] shape: SweepTiles) {
    let (tiles, transposed) = (comptime!(shape.tiles), comptime!(shape.sweep.is_transposed()));
    let layout = comptime!(lanes::layout(tiles.strips, tiles.own_columns(), transposed));
    let task = &args.task;
    let walk = Walk::new(span, &args.lists, item, comptime!(tiles.tiling(transposed)));
    // The last head's last step may still be reading the first stage.
    ptx::meet();
    load_columns(args, memory, item, span, walk, 0i32);
    let own_row = span.first_row + lanes::first_row(place.strip);
    let own_column = place.share as i32 * comptime!(tiles.own_columns() as i32) + lanes::first_column();
    let head = Head::new(task, &args.statistics, item.segment, item.head, span, own_row, layout);
    for index in 0..walk.steps {
        let at = walk.step(&args.lists, index);
        let run = columns_of(task, item, span, at.tile, shape);
        // This also means that all warps are done with the last step's stage and exchange.
        ptx::wait_for_copies();
        if comptime!(run.may_start_early) {
            if run.is_cut(tiles.columns) {
                scrub_deltas(memory.stage(index as u32).2, run, UNIT_POS_X, tiles.columns);
                ptx::meet();
            }
        }
        if comptime!(shape.stages == 2) {
            load_columns(args, memory, item, span, walk, index + 1);
        }
        step(memory, index as u32, place, &head, Columns::of(run, own_column, at.partial), shape);
        // Warps that share rows have met since they wrote their scores' gradients, and others have not.
        if comptime!(shape.stages == 1 || (shape.sweep == Sweep::Whole && tiles.sharers == 1)) {
            ptx::meet();
        }
        if comptime!(shape.stages == 1) {
            load_columns(args, memory, item, span, walk, index + 1);
        }
        if comptime!(shape.sweep == Sweep::Whole) {
            let number = args.blocks.number(task, item, at.tile, tiles.columns);
            let block = args.blocks.q_sums(number, comptime!(tiles.q_sum_bytes()));
            q_sums::add(block, memory.score_gradients, memory.own_scoring, run, tiles);
        }
    }
    head.close();
}

#[cube]
fn differentiate(args: &Args, memory: &Memory, number: u32, #[comptime] shape: SweepTiles) {
    let (tiles, transposed) = (comptime!(shape.tiles), comptime!(shape.sweep.is_transposed()));
    let (heads, tiling) = (comptime!(tiles.heads), comptime!(tiles.tiling(transposed)));
    let sums = comptime!((shape.to_scoring().result, shape.to_weighting().result));
    let (warp, groups) = (UNIT_POS_X / 32, comptime!((tiles.warps / tiles.sharers) as u32));
    let share = if comptime!(tiles.sharers > 1) { warp / groups } else { 0u32.runtime() };
    let place = Place { strip: warp % groups * comptime!(tiles.strips as u32), share };

    let task = &args.task;
    let item = args.order.item(task, args.order.place(number, tiling));
    let (first_head, end_head) = task.query_heads(item.head, transposed);
    let span = Span::new(item.segment, &task.site::<Warp>(item.segment, first_head), item.tile, tiling);
    let own = item.segment.run(transposed, item.head, span.first_row, span.end_row);
    load(&args.rows.scoring, own, memory.own_scoring, comptime!((tiling.rows, heads.scoring)), tiles);
    load(&args.rows.weighting, own, memory.own_weighting, comptime!((tiling.rows, heads.weighting)), tiles);
    ptx::clear(comptime!(sums.0));
    ptx::clear(comptime!(sums.1));
    for head in first_head..end_head {
        add_head(args, memory, item.of_head(head), span, place, shape);
    }

    let layout = comptime!(lanes::layout(tiles.strips, tiles.own_columns(), transposed));
    #[unroll]
    for r in 0..layout.rows {
        let row = span.first_row + lanes::first_row(place.strip) + comptime!(layout.row_offset(r));
        let channel = share * comptime!((heads.scoring / tiles.sharers) as u32);
        let to = Destination::new(item, row, channel, transposed);
        let weighting_channel = share * comptime!((heads.weighting / tiles.sharers) as u32);
        store_gradients(task, &args.gradients, to, weighting_channel, sums, layout, r);
    }
    // With no step to take, the cube's own rows may still be on their way.
    ptx::wait_for_copies();
}

#[cube]
fn kernel(args: &Args, #[comptime] shape: SweepTiles) {
    ptx::declare(comptime!(shape.scores().result));
    ptx::declare(comptime!(shape.weight_gradients().result));
    ptx::declare(comptime!(shape.rounded_weights()));
    ptx::declare(comptime!(shape.rounded_score_gradients()));
    ptx::declare(comptime!(shape.tiles.q_gradient().result));
    ptx::declare(comptime!(shape.to_scoring().result));
    ptx::declare(comptime!(shape.to_weighting().result));
    ptx::declare(comptime!(statistic_pair()));
    let memory = Memory::new(shape);
    if args.order.is_packed() {
        for number in range_stepped(CUBE_POS_X, args.order.items(), CUBE_COUNT_X) {
            differentiate(args, &memory, number, shape);
        }
    } else {
        differentiate(args, &memory, CUBE_POS_X, shape);
    }
}

pub(super) fn launch(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    shape: SweepTiles,
    tensors: &Backward<'_>,
    prepared: &Prepared,
) {
    let (tiles, transposed) = (shape.tiles, shape.sweep.is_transposed());
    let sum_bytes = if shape.sweep == Sweep::Whole { tiles.heads.scoring * 4 } else { 0 };
    let work = Work::new(launcher, job, tiles.tiling(transposed), tiles.pair_pitch() + sum_bytes);
    let [rows, columns] = prepared.sides(transposed).map(Side::read);
    let args = ArgsLaunch::new(
        rows,
        columns,
        job.task(),
        work.lists(launcher, job),
        work.order(),
        prepared.blocks(),
        tensors.statistics(),
        tensors.results(transposed),
    );
    let spec = Spec { name: "attention_ampere_backward", units: tiles.units(), cubes: work.cubes() };
    launcher.launch::<Args, SweepTiles>(spec, kernel::expand, args, shape);
}
