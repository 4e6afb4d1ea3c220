//! The main launch: its arguments, its shared memory, and a computing warpgroup's walk.

use super::{loader::load, step::step};
use crate::{
    DeviceTensor,
    algorithm::{Columns, Item, Job, Run, Statistics, Task},
    blocks::{Span, TileLists, Walk},
    engine::{
        backward::{Backward, Side},
        hopper::{
            pipeline::{MAILBOX_BYTES, Mailbox, Ring, register_split},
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
    pub own_scoring: u32,
    pub own_weighting: u32,
    /// These three belong to the columns, and have one buffer for each stage of `ring`.
    pub scoring: u32,
    pub weighting: u32,
    pub statistics: u32,
    /// Two buffers, used in turn, for what the warpgroups hand to each other.
    pub exchange: u32,
    pub mailbox: Mailbox,
    pub ring: Ring,
}

#[cube]
impl Memory {
    fn new(#[comptime] tiles: BackwardTiles) -> Memory {
        let ring_bytes = comptime!((tiles.stages * tiles.column_bytes()) as u32);
        let own_scoring = ptx::shared_arena(comptime!(tiles.shared_bytes()));
        let own_weighting = own_scoring + comptime!(tiles.row_bytes() as u32);
        let scoring = own_weighting + comptime!(tiles.row_bytes() as u32);
        let exchange = scoring + 2 * ring_bytes;
        let statistics = exchange + comptime!(2 * tiles.exchange_bytes() as u32);
        let mailbox = statistics + comptime!((tiles.stages * tiles.statistics_bytes()) as u32);
        Memory {
            own_scoring,
            own_weighting,
            scoring,
            weighting: scoring + ring_bytes,
            statistics,
            exchange,
            mailbox: Mailbox::new(mailbox),
            ring: Ring::new(mailbox + comptime!(MAILBOX_BYTES as u32), tiles.stages),
        }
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
        let (offset, size) =
            (memory.ring.offset(turn, comptime!(tiles.column_bytes())), comptime!((tiles.columns, tiles.width)));
        memory.ring.wait_full(turn);
        scrub(memory.scoring + offset, columns, size);
        scrub(memory.weighting + offset, columns, size);
        if comptime!(tiles.sweep.is_transposed()) {
            let block = memory.statistics + memory.ring.offset(turn, comptime!(tiles.statistics_bytes()));
            scrub_deltas(block, columns, UNIT_POS_X % 128, tiles.columns);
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
    item: Item,
    first_turn: u32,
    #[comptime] tiles: BackwardTiles,
) -> u32 {
    let tiling = comptime!(tiles.tiling());
    let layout = comptime!(lanes::layout(1, tiles.own_columns(), tiling.transposed));
    let sums = comptime!((tiles.to_scoring().result, tiles.to_weighting().result));
    let task = &args.task;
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
            let block = args.blocks.number(task, of_head, at.tile, tiles.columns);
            step(args, memory, group, turn, &head, columns, (block, run), tiles);
            turn += 1;
        }
        head.close();
    }
    memory.mailbox.ring.release(0u32);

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
    let mut received = 0u32;
    let mut turn = 0u32;
    let mut number = memory.mailbox.receive(received);
    while number < args.queue.order.items() {
        let item = args.queue.order.item(&args.task, number, comptime!(tiles.tiling()));
        turn = differentiate(args, memory, group, item, turn, tiles);
        received += 1;
        number = memory.mailbox.receive(received);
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
        Queue::bind(launcher, &work, counter),
        prepared.blocks(),
        tensors.statistics(),
        tensors.results(tiling.transposed),
    );
    let spec = Queue::spec(launcher, &work, "attention_hopper_backward", GROUPS);
    launcher.launch_alone::<Args, BackwardTiles>(spec, kernel::expand, args, tiles);
}
