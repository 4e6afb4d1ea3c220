//! The second launch: its arguments, its shared memory, and a computing warpgroup's walk.

use super::{Config, Scratch, loader::load, step::step};
use crate::{
    DeviceTensor,
    algorithm::{CaptureGradients, Columns, Job, Rows, Task},
    blocks::{Span, TileLists, Walk},
    engine::{
        Backward,
        hopper::{
            lanes::{self, Warp},
            pipeline::{MAILBOX_BYTES, Mailbox, Ring, register_split, shared_arena},
            ptx,
            schedule::{Item, Queue, Work},
            store::{Destination, store_row},
            tile::{Source, key_window, readable},
        },
    },
    launch::{Binding, Buffer, Launcher, Real, View, real},
    plan::BackwardTiles,
};
use cubecl::prelude::*;

const GROUPS: usize = 2;

#[derive(CubeType, CubeLaunch)]
pub(super) struct Args {
    pub q: Source,
    pub k: Source,
    pub v: Source,
    pub out_gradient: Source,
    pub task: Task,
    pub lists: TileLists,
    pub queue: Queue,
    pub statistics: Buffer,
    q_sums: Buffer,
    query_tiles: u32,
    k_gradient: View,
    v_gradient: View,
}

#[cube]
impl Args {
    /// The number of a tile of queries in the scratch buffers.
    pub fn block(&self, batch: i32, head: i32, tile: i32) -> u64 {
        ((batch * self.task.heads + head) as u32 * self.query_tiles + tile as u32) as u64
    }
}

/// The tiles and barriers in shared memory.
#[derive(CubeType)]
pub(super) struct Memory {
    pub k: u32,
    pub v: u32,
    /// These three have one buffer for each stage of `ring`.
    pub q: u32,
    pub out_gradient: u32,
    pub statistics: u32,
    /// Two buffers, used in turn, for what the warpgroups hand to each other.
    pub exchange: u32,
    pub mailbox: Mailbox,
    pub ring: Ring,
}

#[cube]
impl Memory {
    fn new(#[comptime] tiles: BackwardTiles) -> Memory {
        let ring_bytes = comptime!((tiles.stages * tiles.query_bytes()) as u32);
        let k = shared_arena(comptime!(tiles.shared_bytes()));
        let v = k + comptime!(tiles.key_bytes() as u32);
        let q = v + comptime!(tiles.key_bytes() as u32);
        let exchange = q + 2 * ring_bytes;
        let statistics = exchange + comptime!(2 * tiles.exchange_bytes() as u32);
        let mailbox = statistics + comptime!((tiles.stages * tiles.statistics_bytes()) as u32);
        let ring = Ring::new(mailbox + comptime!(MAILBOX_BYTES as u32), tiles.stages);
        Memory { k, v, q, out_gradient: q + ring_bytes, statistics, exchange, mailbox: Mailbox::new(mailbox), ring }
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
    #[comptime] config: Config,
) -> u32 {
    let (tiles, tiling, layout) =
        (comptime!(config.tiles), comptime!(config.tiling()), comptime!(lanes::layout(config.own_queries(), true)));
    let (k_gradient, v_gradient) = (comptime!(config.k_gradient().result), comptime!(config.v_gradient().result));
    let task = &args.task;
    // One of these tells the warpgroups apart, and the other is zero.
    let (key_half, other_half) =
        (group * comptime!(!tiles.shares_keys() as u32), group * comptime!(tiles.shares_keys() as u32));
    let first_head = item.head * task.group;
    let span = Span::new(task, &task.site::<Warp>(item.batch, first_head), item.tile, tiling);
    let key = key_window(span.first_row, span.end_row, tiles.keys) + key_half as i32 * 64 + lanes::first_row();
    let first_column = other_half as i32 * comptime!(config.own_queries() as i32) + lanes::first_column();
    ptx::clear(k_gradient);
    ptx::clear(v_gradient);

    let mut turn = first_turn;
    for head in first_head..first_head + task.group {
        let site = task.site::<Warp>(item.batch, head);
        let walk = Walk::new(span, &args.lists, item.batch, head, item.tile, tiling);
        let rows = Rows::new::<Warp>(task, &site, span, key, layout);
        let captures = CaptureGradients::new(&site, true);
        for index in 0..walk.steps {
            let at = walk.step(&args.lists, index);
            let first = at.tile * comptime!(tiles.queries as i32);
            let columns = Columns { own: first + first_column, first, partial: at.partial };
            let q_sums = ptx::address_of(&args.q_sums)
                + args.block(item.batch, head, at.tile) * comptime!(tiles.q_sum_bytes() as u64);
            step(memory, group, turn, &rows, columns, &captures, q_sums, config);
            turn += 1;
        }
        captures.flush(&site);
    }
    memory.mailbox.ring.release(0u32);

    #[unroll]
    for r in 0..2usize {
        // A window that was moved back repeats as many keys as the tile has past the sequence's end.
        // Those rows were masked, so they hold the zeros that belong there.
        let loaded = key + comptime!(layout.row_offset(r));
        let row = select(loaded < span.first_row, loaded + comptime!(tiles.keys as i32), loaded);
        let channel = other_half * comptime!(config.own_channels() as u32);
        let to = Destination { batch: item.batch, head: item.head, row, exists: row < task.keys, channel };
        store_row(&args.k_gradient, to, k_gradient, r, task.scale.get::<Real>(), config.half);
        store_row(&args.v_gradient, to, v_gradient, r, real(1.0), config.half);
    }
    turn
}

/// A computing warpgroup.
#[cube]
fn compute(args: &Args, memory: &Memory, group: u32, #[comptime] config: Config) {
    let mut received = 0u32;
    let mut turn = 0u32;
    let mut number = memory.mailbox.receive(received);
    while number < args.queue.items {
        turn = differentiate(args, memory, group, args.queue.item(number, false), turn, config);
        received += 1;
        number = memory.mailbox.receive(received);
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] config: Config) {
    ptx::declare(comptime!(config.scores().result));
    ptx::declare(comptime!(config.weight_gradients().result));
    ptx::declare(comptime!(config.packed_weights()));
    ptx::declare(comptime!(config.packed_score_gradients()));
    ptx::declare(comptime!(config.q_gradient()));
    ptx::declare(comptime!(config.k_gradient().result));
    ptx::declare(comptime!(config.v_gradient().result));
    ptx::declare(comptime!(config.statistic()));
    let memory = Memory::new(config.tiles);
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
            load(args, &memory, config);
        }
    } else {
        ptx::grow_registers(comptime!(register_split(GROUPS).1));
        compute(args, &memory, group, config);
    }
}

pub(super) fn launch(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    config: Config,
    tensors: &Backward<'_>,
    out_gradient: &DeviceTensor,
    scratch: &Scratch,
) {
    let (problem, tiles) = (&job.call.problem, config.tiles);
    let work = Work {
        batch: problem.batch,
        heads: problem.key_heads,
        tiles: config.tiling().counts(problem).0,
        // q and the incoming gradient in 16 bits, and the sums in 32.
        bytes_per_head: problem.heads / problem.key_heads * problem.queries * tiles.width * 8,
    };
    let args = ArgsLaunch::new(
        Source::bind(&readable(launcher, &tensors.inputs.q), tiles.queries),
        Source::bind(&readable(launcher, &tensors.inputs.k), tiles.keys),
        Source::bind(&readable(launcher, &tensors.inputs.v), tiles.keys),
        Source::bind(out_gradient, tiles.queries),
        job.task(),
        TileLists::of(launcher, job, config.tiling()),
        work.queue(&scratch.counter),
        Binding::read(&scratch.statistics),
        Binding::write(&scratch.q_sums),
        scratch.query_tiles() as u32,
        View::write(&tensors.gradients.k),
        View::write(&tensors.gradients.v),
    );
    launcher.launch_with_ptx::<Args, Config>(
        work.spec(launcher, "attention_hopper_backward", GROUPS),
        kernel::expand,
        args,
        config,
    );
}
