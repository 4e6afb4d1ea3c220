//! The Hopper forward pass.
//!
//! One warp [loads](loader) the tiles of a cube's items. Each computing warpgroup owns 64 of an item's queries,
//! and [walks](walk) over its keys. Both sides number the steps of all items in one run of *turns*.

mod loader;
mod outbox;
mod step;
mod walk;

use super::{
    pipeline::{MAILBOX_BYTES, Mailbox, Ring, STAGE_BYTES, register_split},
    queue::Queue,
    tile::{Source, key_window},
};
use crate::{
    algorithm::{Job, Run, Segment, Task},
    blocks::{Span, TileLists, Tiling, Walk},
    call::Targets,
    engine::tensor_core::{
        lanes,
        octet::readable,
        order::Work,
        ptx::{self, Product, Registers},
    },
    launch::Launcher,
    plan::{BARRIER_BYTES, ForwardTiles, GROUP_ROWS},
};
use cubecl::prelude::*;
use loader::load;
use outbox::Output;
use walk::compute;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Config {
    tiles: ForwardTiles,
}

impl Config {
    fn tiling(self) -> Tiling {
        Tiling { rows: self.tiles.queries(), columns: self.tiles.keys, transposed: false }
    }

    fn scores(self) -> Product {
        Product {
            half: self.tiles.heads.operand,
            result: Registers::new("score", self.tiles.keys / 2),
            depth: self.tiles.heads.scoring,
            accumulate: false,
        }
    }

    fn weights(self) -> Registers {
        Registers::new("weight", self.tiles.keys / 4)
    }

    fn output(self) -> Product {
        Product {
            half: self.tiles.heads.operand,
            result: Registers::new("output", self.tiles.heads.weighting / 2),
            depth: self.tiles.keys,
            accumulate: true,
        }
    }
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    q: Source,
    k: Source,
    v: Source,
    task: Task,
    lists: TileLists,
    queue: Queue,
    output: Output,
}

/// The tiles and barriers in shared memory.
#[derive(CubeType)]
struct Memory {
    q: u32,
    k: u32,
    v: u32,
    outbox: u32,
    mailboxes: u32,
    keys: Ring,
    values: Ring,
}

#[cube]
impl Memory {
    fn new(#[comptime] tiles: ForwardTiles) -> Memory {
        let (mailbox_bytes, stage_bytes) =
            (comptime!(tiles.groups * tiles.items * MAILBOX_BYTES), comptime!(tiles.stages * STAGE_BYTES));
        comptime!(assert!(mailbox_bytes + 2 * stage_bytes <= BARRIER_BYTES));
        let ring_bytes = comptime!((tiles.stages * tiles.key_bytes()) as u32);
        let q = ptx::shared_arena(comptime!(tiles.shared_bytes()));
        let k = q + comptime!((tiles.items * tiles.query_bytes()) as u32);
        let outbox = k + 2 * ring_bytes;
        let mailboxes = outbox + comptime!(tiles.outbox_bytes() as u32);
        let keys = mailboxes + comptime!(mailbox_bytes as u32);
        let values = keys + comptime!(stage_bytes as u32);
        Memory {
            q,
            k,
            v: k + ring_bytes,
            outbox,
            mailboxes,
            keys: Ring::new(keys, tiles.stages),
            values: Ring::new(values, tiles.stages),
        }
    }

    /// Each warpgroup has its own, so that it can start an item before the others have ended theirs.
    fn mailbox(&self, group: u32, #[comptime] tiles: ForwardTiles) -> Mailbox {
        Mailbox::new(self.mailboxes + group * comptime!((tiles.items * MAILBOX_BYTES) as u32), tiles.items)
    }

    /// The buffer for a warpgroup's queries of the cube's item number `count`.
    fn query_buffer(&self, group: u32, count: u32, #[comptime] tiles: ForwardTiles) -> u32 {
        let item = self.mailbox(group, tiles).ring.offset(count, comptime!(tiles.query_bytes()));
        self.q + item + group * comptime!(tiles.group_bytes() as u32)
    }

    fn value_buffer(&self, turn: u32, #[comptime] tiles: ForwardTiles) -> u32 {
        self.v + self.values.offset(turn, comptime!(tiles.key_bytes()))
    }
}

/// The key from which step `index` is loaded.
#[cube]
fn window(args: &Args, segment: Segment, walk: Walk, index: i32, span: Span, #[comptime] keys: usize) -> i32 {
    key_window(segment, walk.step(&args.lists, index).tile * comptime!(keys as i32), span.end_column, keys)
}

/// A warpgroup's share of an item's queries.
#[cube]
fn own_queries(queries: Run, group: u32) -> Run {
    queries.from(queries.first + group as i32 * comptime!(GROUP_ROWS as i32))
}

#[cube]
fn kernel(args: &Args, #[comptime] config: Config) {
    let groups = comptime!(config.tiles.groups);
    ptx::declare(comptime!(config.scores().result));
    ptx::declare(comptime!(config.weights()));
    ptx::declare(comptime!(config.output().result));
    let memory = Memory::new(config.tiles);
    if ptx::uniform(UNIT_POS_X / 32) == 1 {
        args.q.prefetch_map();
        args.k.prefetch_map();
        args.v.prefetch_map();
    }
    if UNIT_POS_X == 0 {
        #[unroll]
        for group in 0..comptime!(groups as u32) {
            memory.mailbox(group, config.tiles).ring.init(1usize);
        }
        memory.keys.init(groups);
        memory.values.init(groups);
        ptx::fence_async();
    }
    sync_cube();

    let group = ptx::uniform(UNIT_POS_X / 128);
    if group == comptime!(groups as u32) {
        ptx::shrink_registers(comptime!(register_split(groups).0));
        if ptx::uniform(lanes::warp()) == 0 {
            load(args, &memory, config);
        }
    } else {
        ptx::grow_registers(comptime!(register_split(groups).1));
        compute(args, &memory, group, config);
    }
}

pub(crate) fn forward(launcher: &mut Launcher<'_>, job: Job<'_>, tiles: ForwardTiles, targets: Targets<'_>) {
    let (config, inputs) = (Config { tiles }, job.inputs);
    let work = Work::new(launcher, job, config.tiling(), (tiles.heads.scoring + tiles.heads.weighting) * 2);
    let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(|input| readable(launcher, input, tiles.heads.operand));
    let args = ArgsLaunch::new(
        Source::bind(&q, GROUP_ROWS),
        Source::bind(&k, tiles.keys),
        Source::bind(&v, tiles.keys),
        job.task(),
        work.lists(launcher, job),
        Queue::bind(launcher, job, &work, None),
        Output::bind(targets, tiles),
    );
    let spec = Queue::spec(launcher, &work, "attention_hopper_forward", tiles.groups);
    launcher.launch_alone::<Args, Config>(spec, kernel::expand, args, config);
}
