//! The main launch: its arguments, its shared memory, and a computing warpgroup's walk.

use super::{loader::load, step::step};
use crate::{
    DeviceTensor,
    algorithm::{Columns, Job, Statistics, Task},
    blocks::{Span, TileLists, Walk},
    engine::{
        backward::{Backward, Side},
        hopper::{
            pipeline::{MAILBOX_BYTES, Mailbox, Ring, register_split},
            queue::Queue,
            tile::{Source, key_window},
        },
        tensor_core::{
            blocks::Blocks,
            head::{Head, statistic_pair},
            lanes::{self, Warp},
            order::{Item, Work},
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

/// The row from which a cube's own tiles are loaded.
#[cube]
pub(super) fn first_row(span: Span, #[comptime] tiles: BackwardTiles) -> i32 {
    if comptime!(tiles.sweep.is_transposed()) {
        key_window(span.first_row, span.end_row, tiles.rows)
    } else {
        span.first_row
    }
}

/// The column from which a step's tiles are loaded.
#[cube]
pub(super) fn first_column(tile: i32, span: Span, #[comptime] tiles: BackwardTiles) -> i32 {
    let first = tile * comptime!(tiles.columns as i32);
    if comptime!(tiles.sweep.is_transposed()) { first } else { key_window(first, span.end_column, tiles.columns) }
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
    let span = Span::new(task, &task.site::<Warp>(item.batch, first_head), item.tile, tiling);
    let own_row = first_row(span, tiles) + lanes::first_row(row_half * 4 + lanes::warp());
    let own_column = other_half as i32 * comptime!(tiles.own_columns() as i32) + lanes::first_column();
    ptx::clear(comptime!(sums.0));
    ptx::clear(comptime!(sums.1));

    let mut turn = first_turn;
    for number in first_head..end_head {
        let walk = Walk::new(span, &args.lists, item.batch, number, item.tile, tiling);
        let head = Head::new(task, &args.statistics, item.batch, number, span, own_row, layout);
        for index in 0..walk.steps {
            let at = walk.step(&args.lists, index);
            let columns = Columns {
                own: first_column(at.tile, span, tiles) + own_column,
                first: at.tile * comptime!(tiles.columns as i32),
                partial: at.partial,
            };
            step(
                args,
                memory,
                group,
                turn,
                &head,
                columns,
                args.blocks.number(task, item.batch, number, at.tile),
                tiles,
            );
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
        let exists = row < task.rows(tiling.transposed);
        let to = Destination { batch: item.batch, head: item.head, row, exists, channel };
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
    while number < args.queue.order.items {
        turn =
            differentiate(args, memory, group, args.queue.order.item(number, comptime!(tiles.tiling())), turn, tiles);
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
    let work = Work::new(&job.call.problem, tiling, tiles.width * if tiles.sweep == Sweep::Whole { 8 } else { 4 });
    let sources = |[scoring, weighting]: [&DeviceTensor; 2], rows| {
        SourcesLaunch::new(Source::bind(scoring, rows), Source::bind(weighting, rows))
    };
    let [rows, columns] = prepared.sides(tiling.transposed);
    let args = ArgsLaunch::new(
        sources(rows, tiles.rows),
        sources(columns, tiles.columns),
        job.task(),
        TileLists::of(launcher, job, tiling),
        Queue::bind(launcher, &work, counter),
        prepared.blocks(),
        tensors.statistics(),
        tensors.results(tiling.transposed),
    );
    let spec = Queue::spec(launcher, &work, "attention_hopper_backward", GROUPS);
    launcher.launch_alone::<Args, BackwardTiles>(spec, kernel::expand, args, tiles);
}
