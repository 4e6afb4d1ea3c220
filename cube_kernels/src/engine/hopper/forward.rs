//! The Hopper forward pass.
//!
//! Each warpgroup owns 64 queries. While the tensor cores add one step's values, it takes the
//! softmax of the next step's scores.

use super::{
    pipeline::{MAILBOX_BYTES, Mailbox, Ring, STAGE_BYTES, register_split},
    queue::Queue,
    tile::{Source, end_scrubbing, key_window, scrub},
};
use crate::{
    DeviceTensor, Outputs,
    algorithm::{Columns, Item, Job, Rows, Run, Segment, Softmax, Task},
    blocks::{Span, TileLists, Tiling, Walk},
    engine::tensor_core::{
        lanes::{self, Warp},
        octet::readable,
        order::Work,
        ptx::{self, Product, ROW_BYTES, Registers, Sum},
        store::Results,
    },
    launch::{Launcher, real},
    plan::ForwardTiles,
};
use cubecl::prelude::*;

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
    results: Results,
}

/// The tiles and barriers in shared memory.
#[derive(CubeType)]
struct Memory {
    q: u32,
    k: u32,
    v: u32,
    mailbox: Mailbox,
    keys: Ring,
    values: Ring,
}

#[cube]
impl Memory {
    fn new(#[comptime] tiles: ForwardTiles) -> Memory {
        let ring_bytes = comptime!((tiles.stages * tiles.key_bytes()) as u32);
        let q = ptx::shared_arena(comptime!(tiles.shared_bytes()));
        let k = q + comptime!(tiles.query_bytes() as u32);
        let mailbox = k + 2 * ring_bytes;
        let keys = mailbox + comptime!(MAILBOX_BYTES as u32);
        let values = keys + comptime!((tiles.stages * STAGE_BYTES) as u32);
        Memory {
            q,
            k,
            v: k + ring_bytes,
            mailbox: Mailbox::new(mailbox),
            keys: Ring::new(keys, tiles.stages),
            values: Ring::new(values, tiles.stages),
        }
    }
}

/// Loads one step's keys or values into the next buffer of their ring.
#[cube]
fn load_step(source: &Source, ring: Ring, buffers: u32, turn: u32, keys: Run, #[comptime] tiles: ForwardTiles) {
    let bytes = comptime!(tiles.key_bytes());
    ring.wait_empty(turn);
    source.load(
        buffers + ring.offset(turn, bytes),
        keys,
        comptime!((tiles.keys, tiles.width)),
        ring.promise(turn, bytes),
    );
}

#[cube]
fn window(args: &Args, segment: Segment, walk: Walk, index: i32, span: Span, #[comptime] keys: usize) -> i32 {
    key_window(segment, walk.step(&args.lists, index).tile * comptime!(keys as i32), span.end_column, keys)
}

/// The loading warp. Values trail keys by one step, as their uses do.
#[cube]
fn load(args: &Args, memory: &Memory, #[comptime] config: Config) {
    let (tiles, tiling) = (comptime!(config.tiles), comptime!(config.tiling()));
    let mut number = CUBE_POS_X;
    let mut posted = 0u32;
    let mut turn = 0u32;
    while number < args.queue.order.items() {
        let item = args.queue.order.item(&args.task, number, tiling);
        let segment = item.segment;
        let span = Span::new(segment, &args.task.site::<Warp>(segment, item.head), item.tile, tiling);
        let walk = Walk::new(span, &args.lists, item, tiling);
        let keys = segment.run(true, args.task.column_head(item.head, false), 0i32, span.end_column);
        // The first keys go ahead of the queries, whose buffer is the last to become free.
        let mut key = 0i32;
        if walk.steps > 0 {
            key = window(args, segment, walk, 0i32, span, tiles.keys);
            load_step(&args.k, memory.keys, memory.k, turn, keys.from(key), tiles);
        }
        let barrier = memory.mailbox.post(posted, number, comptime!(tiles.query_bytes()));
        let queries = segment.run(false, item.head, span.first_row, span.end_row);
        args.q.load(memory.q, queries, comptime!((tiles.queries(), tiles.width)), barrier);
        posted += 1;
        for index in 1..walk.steps {
            let next = window(args, segment, walk, index, span, tiles.keys);
            load_step(&args.k, memory.keys, memory.k, turn + 1, keys.from(next), tiles);
            load_step(&args.v, memory.values, memory.v, turn, keys.from(key), tiles);
            key = next;
            turn += 1;
        }
        number = args.queue.take();
        if walk.steps > 0 {
            load_step(&args.v, memory.values, memory.v, turn, keys.from(key), tiles);
            turn += 1;
        }
    }
    memory.mailbox.post(posted, number, 0usize);
}

#[cube]
fn start_scores(memory: &Memory, group: u32, turn: u32, #[comptime] config: Config) {
    let tiles = comptime!(config.tiles);
    let q = memory.q + group * comptime!(64 * ROW_BYTES as u32);
    let k = memory.k + memory.keys.offset(turn, comptime!(tiles.key_bytes()));
    ptx::begin_products();
    ptx::multiply_tiles(
        comptime!(config.scores()),
        q,
        comptime!(Sum::OverChannels { rows: tiles.queries() }),
        k,
        comptime!(Sum::OverChannels { rows: tiles.keys }),
    );
    ptx::commit_products();
}

#[cube]
fn start_output(memory: &Memory, turn: u32, #[comptime] config: Config) {
    let v = memory.v + memory.values.offset(turn, comptime!(config.tiles.key_bytes()));
    memory.values.wait_full(turn);
    ptx::begin_products();
    ptx::multiply_registers(
        comptime!(config.output()),
        comptime!(config.weights()),
        v,
        comptime!(Sum::OverRows { rows: config.tiles.keys }),
    );
    ptx::commit_products();
}

#[cube]
fn columns(args: &Args, segment: Segment, walk: Walk, index: i32, span: Span, #[comptime] keys: usize) -> Columns {
    let step = walk.step(&args.lists, index);
    let first = step.tile * comptime!(keys as i32);
    Columns {
        own: key_window(segment, first, span.end_column, keys) + lanes::first_column(),
        first,
        partial: step.partial,
    }
}

/// Another sequence's queries are never stored, but huge ones would change how their warp rounds.
#[cube]
fn scrub_queries(memory: &Memory, group: u32, queries: Run, #[comptime] tiles: ForwardTiles) {
    if queries.is_cut(tiles.queries()) {
        scrub(memory.q, queries, comptime!((tiles.queries(), tiles.width)));
        end_scrubbing(group);
    }
}

/// Only a walk's last step can reach past the sequence. The mask hides those keys' scores, but their
/// values would still be multiplied by zero.
#[cube]
fn scrub_values(memory: &Memory, group: u32, turn: u32, keys: Run, #[comptime] tiles: ForwardTiles) {
    if keys.is_cut(tiles.keys) {
        memory.values.wait_full(turn);
        scrub(
            memory.v + memory.values.offset(turn, comptime!(tiles.key_bytes())),
            keys,
            comptime!((tiles.keys, tiles.width)),
        );
        end_scrubbing(group);
    }
}

/// Computes and stores one item, whose first step is `first_turn` of the rings. Returns its steps.
#[cube]
fn attend(args: &Args, memory: &Memory, group: u32, item: Item, first_turn: u32, #[comptime] config: Config) -> u32 {
    let (tiles, tiling, layout) =
        (comptime!(config.tiles), comptime!(config.tiling()), comptime!(lanes::layout(1, config.tiles.keys, false)));
    let (scores, weights, output) =
        (comptime!(config.scores().result), comptime!(config.weights()), comptime!(config.output().result));
    let task = &args.task;
    let segment = item.segment;
    let site = task.site::<Warp>(segment, item.head);
    let span = Span::new(segment, &site, item.tile, tiling);
    let walk = Walk::new(span, &args.lists, item, tiling);
    let query = span.first_row + group as i32 * 64 + lanes::first_row(lanes::warp());
    let rows = Rows::new::<Warp>(task, &site, span, query, layout);
    let mut softmax = Softmax::new(layout);
    ptx::clear(output);

    if walk.steps > 0 {
        if comptime!(segment.is_packed) {
            scrub_queries(memory, group, segment.run(false, item.head, span.first_row, span.end_row), tiles);
        }
        let first_columns = columns(args, segment, walk, 0i32, span, tiles.keys);
        memory.keys.wait_full(first_turn);
        start_scores(memory, group, first_turn, config);
        ptx::wait_for_products(0usize);
        memory.keys.release(first_turn);
        memory.mailbox.ring.release_if(walk.steps == 1, 0u32);
        let mut first_scores = lanes::read(scores);
        softmax.step::<Warp>(&rows, first_columns, &mut first_scores);
        lanes::write_rounded(weights, &first_scores, tiles.heads.operand);

        for index in 1..walk.steps {
            let turn = first_turn + index as u32;
            let step_columns = columns(args, segment, walk, index, span, tiles.keys);
            memory.keys.wait_full(turn);
            if comptime!(tiles.takes_turns()) {
                ptx::pair_sync(1 + group);
            }
            start_scores(memory, group, turn, config);
            start_output(memory, turn - 1, config);
            if comptime!(tiles.takes_turns()) {
                ptx::pair_arrive(select(group == comptime!(tiles.groups as u32 - 1), 1u32, group + 2));
            }
            ptx::wait_for_products(1usize);
            memory.keys.release(turn);
            memory.mailbox.ring.release_if(index + 1 == walk.steps, 0u32);
            let mut step_scores = lanes::read(scores);
            softmax.step::<Warp>(&rows, step_columns, &mut step_scores);
            if comptime!(tiles.rescales_lazily()) {
                // It returns at once, but keeps ptxas from moving the next wait ahead of the softmax.
                memory.values.wait_full(turn - 1);
            }
            ptx::wait_for_products(0usize);
            memory.values.release(turn - 1);
            lanes::write_rounded(weights, &step_scores, tiles.heads.operand);
            if comptime!(tiles.rescales_lazily()) {
                if plane_any(softmax.correction[0usize] != real(1.0) || softmax.correction[1usize] != real(1.0)) {
                    ptx::scale_rows(output, &softmax.correction, 2usize);
                }
            } else {
                ptx::scale_rows(output, &softmax.correction, 2usize);
            }
        }

        let last_turn = first_turn + walk.steps as u32 - 1;
        if comptime!(segment.is_packed) {
            let first = window(args, segment, walk, walk.steps - 1, span, tiles.keys);
            scrub_values(memory, group, last_turn, segment.run(true, 0i32, first, span.end_column), tiles);
        }
        start_output(memory, last_turn, config);
        ptx::wait_for_products(0usize);
        memory.values.release(last_turn);
    } else {
        memory.mailbox.ring.release(0u32);
    }

    args.results.store(task, &site, item, query, &softmax, rows.scale, output);
    walk.steps as u32
}

/// A computing warpgroup.
#[cube]
fn compute(args: &Args, memory: &Memory, group: u32, #[comptime] config: Config) {
    // The right to start products goes round the warpgroups, across items too. The last gives it to the first.
    if comptime!(config.tiles.takes_turns()) {
        if group == comptime!(config.tiles.groups as u32 - 1) {
            ptx::pair_arrive(1u32);
        }
    }
    let mut received = 0u32;
    let mut turn = 0u32;
    let mut number = memory.mailbox.receive(received);
    while number < args.queue.order.items() {
        let item = args.queue.order.item(&args.task, number, comptime!(config.tiling()));
        turn += attend(args, memory, group, item, turn, config);
        received += 1;
        number = memory.mailbox.receive(received);
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] config: Config) {
    let groups = comptime!(config.tiles.groups);
    ptx::declare(comptime!(config.scores().result));
    ptx::declare(comptime!(config.weights()));
    ptx::declare(comptime!(config.output().result));
    let memory = Memory::new(config.tiles);
    if UNIT_POS_X == 0 {
        memory.mailbox.ring.init(groups);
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

pub(crate) fn forward(launcher: &mut Launcher<'_>, job: Job<'_>, tiles: ForwardTiles, outputs: &Outputs<DeviceTensor>) {
    let (config, inputs) = (Config { tiles }, job.inputs);
    let work = Work::new(launcher, job, config.tiling(), (tiles.heads.scoring + tiles.heads.weighting) * 2);
    let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(|input| readable(launcher, input, tiles.heads.operand));
    let args = ArgsLaunch::new(
        Source::bind(&q, tiles.queries()),
        Source::bind(&k, tiles.keys),
        Source::bind(&v, tiles.keys),
        job.task(),
        work.lists(launcher, job),
        Queue::bind(launcher, &work, None),
        Results::bind(outputs),
    );
    let spec = Queue::spec(launcher, &work, "attention_hopper_forward", tiles.groups);
    launcher.launch_alone::<Args, Config>(spec, kernel::expand, args, config);
}
