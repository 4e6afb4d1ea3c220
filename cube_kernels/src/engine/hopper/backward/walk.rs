//! The main launch: its arguments, its shared memory, and a computing warpgroup's walk.

use super::{
    loader::load,
    q_gradient::{self, Pending, Target},
    step::{add_gradients, add_gradients_lagging, differentiate_scores},
};
use crate::{
    DeviceTensor,
    algorithm::{Columns, Item, Job, Run, Statistics, Task},
    blocks::{Span, TileLists, Walk},
    engine::{
        backward::{Backward, Side},
        hopper::{
            pipeline::{MAILBOX_BYTES, Mailbox, Ring, STAGE_BYTES, register_split},
            queue::Queue,
            tile::{Source, end_scrubbing, key_window, scrub},
        },
        tensor_core::{
            blocks::Blocks,
            head::{Head, scrub_deltas, statistic_pair},
            lanes::{self, Warp},
            order::Work,
            prepare::Prepared,
            ptx,
            store::{Destination, store_gradients},
        },
    },
    launch::Launcher,
    plan::{BackwardTiles, Sweep},
};
use cubecl::prelude::*;

const GROUPS: usize = 2;

/// A [`Side`], for TMA.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Sources {
    pub scoring: Source,
    pub weighting: Source,
}

#[derive(CubeType, CubeLaunch)]
pub(super) struct Args {
    pub rows: Sources,
    pub columns: Sources,
    pub task: Task,
    pub lists: TileLists,
    pub queue: Queue,
    pub blocks: Blocks,
    statistics: Statistics,
    gradients: Side,
}

/// The tiles and barriers in shared memory.
#[derive(CubeType)]
pub(super) struct Memory {
    /// The two tiles of the rows, which come with the post in `mailbox`.
    pub own_scoring: u32,
    pub own_weighting: u32,
    /// These three belong to the columns, and have one buffer for each stage of `ring`.
    scoring: u32,
    weighting: u32,
    statistics: u32,
    /// Two buffers, used in turn, for what the warpgroups hand to each other.
    exchange: u32,
    pub mailbox: Mailbox,
    pub ring: Ring,
    /// If shares of the gradient of q lag, a barrier with one phase for each step.
    pub handover: u32,
}

#[cube]
impl Memory {
    fn new(#[comptime] tiles: BackwardTiles) -> Memory {
        let stages = comptime!(tiles.stages());
        let (row_bytes, ring_bytes) =
            (comptime!(tiles.row_bytes() as u32), comptime!((stages * tiles.column_bytes()) as u32));
        let own_scoring = ptx::shared_arena(comptime!(tiles.shared_bytes()));
        let scoring = own_scoring + 2 * row_bytes;
        let exchange = scoring + 2 * ring_bytes;
        let statistics = exchange + comptime!(2 * tiles.exchange_bytes() as u32);
        let mailbox = statistics + comptime!((stages * tiles.statistics_bytes()) as u32);
        let ring = mailbox + comptime!(MAILBOX_BYTES as u32);
        Memory {
            own_scoring,
            own_weighting: own_scoring + row_bytes,
            scoring,
            weighting: scoring + ring_bytes,
            statistics,
            exchange,
            mailbox: Mailbox::new(mailbox, 1usize),
            ring: Ring::new(ring, stages),
            handover: ring + comptime!((stages * STAGE_BYTES) as u32),
        }
    }

    pub fn scoring(&self, turn: u32, #[comptime] tiles: BackwardTiles) -> u32 {
        self.scoring + self.ring.offset(turn, comptime!(tiles.column_bytes()))
    }

    pub fn weighting(&self, turn: u32, #[comptime] tiles: BackwardTiles) -> u32 {
        self.weighting + self.ring.offset(turn, comptime!(tiles.column_bytes()))
    }

    pub fn statistics(&self, turn: u32, #[comptime] tiles: BackwardTiles) -> u32 {
        self.statistics + self.ring.offset(turn, comptime!(tiles.statistics_bytes()))
    }

    pub fn exchange(&self, turn: u32, #[comptime] tiles: BackwardTiles) -> u32 {
        self.exchange + turn % 2 * comptime!(tiles.exchange_bytes() as u32)
    }
}

/// The rows that a cube's own tiles are loaded from.
#[cube]
pub(super) fn rows_of(item: Item, span: Span, #[comptime] tiles: BackwardTiles) -> Run {
    let transposed = comptime!(tiles.sweep.is_transposed());
    let first =
        if transposed { key_window(item.segment, span.first_row, span.end_row, tiles.rows) } else { span.first_row };
    item.segment.run(transposed, item.head, first, span.end_row)
}

/// The columns that a step's tiles are loaded from. `item` holds a query head.
#[cube]
pub(super) fn columns_of(task: &Task, item: Item, span: Span, tile: i32, #[comptime] tiles: BackwardTiles) -> Run {
    let transposed = comptime!(tiles.sweep.is_transposed());
    let start = span.first_column(tile, comptime!(tiles.tiling()));
    let first = if transposed { start } else { key_window(item.segment, start, span.end_column, tiles.columns) };
    item.segment.run(comptime!(!transposed), task.column_head(item.head, transposed), first, span.end_column)
}

/// Missing queries are never stored, but missing keys would add to the gradient of q.
#[cube]
fn scrub_keys(memory: &Memory, group: u32, keys: Run, #[comptime] tiles: BackwardTiles) {
    if keys.is_cut(tiles.rows) {
        scrub(memory.own_scoring, keys, comptime!((tiles.rows, tiles.width)));
        scrub(memory.own_weighting, keys, comptime!((tiles.rows, tiles.width)));
        end_scrubbing(group);
    }
}

#[cube]
fn scrub_columns(memory: &Memory, group: u32, turn: u32, columns: Run, #[comptime] tiles: BackwardTiles) {
    if columns.is_cut(tiles.columns) {
        let size = comptime!((tiles.columns, tiles.width));
        memory.ring.wait_full(turn);
        scrub(memory.scoring(turn, tiles), columns, size);
        scrub(memory.weighting(turn, tiles), columns, size);
        if comptime!(tiles.sweep.is_transposed()) {
            scrub_deltas(memory.statistics(turn, tiles), columns, UNIT_POS_X % 128, tiles.columns);
        }
        end_scrubbing(group);
    }
}

/// Computes and stores one item, whose first step is `first_turn` of the ring. Returns the next turn.
#[cube]
fn differentiate(
    args: &Args,
    memory: &Memory,
    group: u32,
    count: u32,
    first_turn: u32,
    #[comptime] tiles: BackwardTiles,
) -> u32 {
    let tiling = comptime!(tiles.tiling());
    let layout = comptime!(lanes::layout(1, tiles.own_columns(), tiling.transposed));
    let sums = comptime!((tiles.to_scoring().result, tiles.to_weighting().result));
    let task = &args.task;
    let item = args.queue.order.item(task, memory.mailbox.place(count));
    // One of these tells the warpgroups apart, and the other is zero.
    let (row_half, other_half) =
        (group * comptime!(!tiles.shares_rows() as u32), group * comptime!(tiles.shares_rows() as u32));
    let (first_head, end_head) = task.query_heads(item.head, tiling.transposed);
    let segment = item.segment;
    let span = Span::new(segment, &task.site::<Warp>(segment, first_head), item.tile, tiling);
    let rows = rows_of(item, span, tiles);
    if comptime!(segment.is_packed && tiling.transposed) {
        scrub_keys(memory, group, rows, tiles);
    }
    let own_row = rows.first + lanes::first_row(row_half * 4 + lanes::warp());
    let own_column = other_half as i32 * comptime!(tiles.own_columns() as i32) + lanes::first_column();
    ptx::clear(comptime!(sums.0));
    ptx::clear(comptime!(sums.1));

    let mut turn = first_turn;
    let mut pending = Pending::none();
    for number in first_head..end_head {
        let of_head = item.of_head(number);
        let walk = Walk::new(span, &args.lists, of_head, tiling);
        let head = Head::new(task, &args.statistics, segment, number, span, own_row, layout);
        for index in 0..walk.steps {
            let at = walk.step(&args.lists, index);
            let run = columns_of(task, of_head, span, at.tile, tiles);
            if comptime!(segment.is_packed) {
                scrub_columns(memory, group, turn, run, tiles);
            }
            let columns = if comptime!(tiling.transposed) {
                Columns::of(run, own_column, at.partial)
            } else {
                Columns { own: run.first + own_column, first: span.first_column(at.tile, tiling), partial: at.partial }
            };
            let target = Target { block: args.blocks.number(task, of_head, at.tile, tiles.columns), queries: run };
            differentiate_scores(memory, group, turn, &head, columns, tiles);
            if comptime!(tiles.lags()) {
                add_gradients_lagging(args, memory, group, turn, target, &mut pending, tiles);
            } else {
                add_gradients(args, memory, group, turn, target, tiles);
            }
            memory.ring.release(turn);
            turn += 1;
        }
        head.close();
    }
    if comptime!(tiles.lags()) && pending.exists() {
        q_gradient::wait_for_handover(memory, turn);
        q_gradient::start(memory, group, turn - 1, tiles);
        ptx::wait_for_products(0usize);
        memory.mailbox.ring.release(count);
        q_gradient::add(args, group, pending.target(segment.run(false, 0i32, 0i32, span.end_column)), tiles);
    } else {
        memory.mailbox.ring.release(count);
    }

    #[unroll]
    for r in 0..2usize {
        // A window that was moved back repeats as many keys as the tile has past the sequence's end.
        // Those rows were masked, so they hold the zeros that belong there.
        let loaded = own_row + comptime!(layout.row_offset(r));
        let row = select(loaded < span.first_row, loaded + comptime!(tiles.rows as i32), loaded);
        let channel = other_half * comptime!(tiles.width as u32 / 2);
        let to = Destination::new(item, row, channel, tiling.transposed);
        store_gradients(task, &args.gradients, to, channel, sums, layout, r);
    }
    turn
}

/// A computing warpgroup.
#[cube]
fn compute(args: &Args, memory: &Memory, group: u32, #[comptime] tiles: BackwardTiles) {
    let mut count = 0u32;
    let mut turn = 0u32;
    while memory.mailbox.has_item(count) {
        turn = differentiate(args, memory, group, count, turn, tiles);
        count += 1;
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] tiles: BackwardTiles) {
    ptx::declare(comptime!(tiles.scores().result));
    ptx::declare(comptime!(tiles.weight_gradients().result));
    ptx::declare(comptime!(tiles.packed_weights()));
    ptx::declare(comptime!(tiles.packed_score_gradients()));
    ptx::declare(comptime!(tiles.q_gradient()));
    ptx::declare(comptime!(tiles.to_scoring().result));
    ptx::declare(comptime!(tiles.to_weighting().result));
    ptx::declare(comptime!(statistic_pair()));
    let memory = Memory::new(tiles);
    if UNIT_POS_X == 0 {
        memory.mailbox.ring.init(GROUPS);
        memory.ring.init(GROUPS);
        ptx::barrier_init(memory.handover, comptime!(4 * GROUPS));
        ptx::fence_async();
    }
    sync_cube();

    let group = ptx::uniform(UNIT_POS_X / 128);
    if group == comptime!(GROUPS as u32) {
        ptx::shrink_registers(comptime!(register_split(GROUPS).0));
        if ptx::uniform(lanes::warp()) == 0 {
            load(args, &memory, tiles);
        }
    } else {
        ptx::grow_registers(comptime!(register_split(GROUPS).1));
        compute(args, &memory, group, tiles);
    }
}

/// `counter` has been cleared.
pub(super) fn launch(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    tiles: BackwardTiles,
    tensors: &Backward<'_>,
    prepared: &Prepared,
    counter: Option<DeviceTensor>,
) {
    let tiling = tiles.tiling();
    // Two tensors in 16 bits, and perhaps the sums in 32.
    let work = Work::new(launcher, job, tiling, tiles.width * if tiles.sweep == Sweep::Whole { 8 } else { 4 });
    let sources = |[scoring, weighting]: [&DeviceTensor; 2], rows| {
        SourcesLaunch::new(Source::bind(scoring, rows), Source::bind(weighting, rows))
    };
    let [rows, columns] = prepared.sides(tiling.transposed);
    let args = ArgsLaunch::new(
        sources(rows, tiles.rows),
        sources(columns, tiles.columns),
        job.task(),
        work.lists(launcher, job),
        Queue::bind(launcher, job, &work, counter),
        prepared.blocks(),
        tensors.statistics(),
        tensors.results(tiling.transposed),
    );
    let spec = Queue::spec(launcher, &work, "attention_hopper_backward", GROUPS);
    launcher.launch_alone::<Args, BackwardTiles>(spec, kernel::expand, args, tiles);
}
