//! The Hopper forward pass.
//!
//! Each warpgroup owns 64 queries. While the tensor cores add one step's values, it takes the
//! softmax of the next step's scores. That goes on from one item to the next: an item's last values
//! are added, and its output stored, in the first step of the following one.

use super::{
    outbox::Output,
    pipeline::{Baton, MAILBOX_BYTES, Mailbox, Ring, STAGE_BYTES, register_split},
    queue::Queue,
    tile::{Source, end_scrubbing, key_window, scrub},
};
use crate::{
    algorithm::{Columns, Job, Rows, Run, Segment, Softmax, Task},
    blocks::{Span, TileLists, Tiling, Walk},
    call::Targets,
    engine::tensor_core::{
        lanes::{self, Warp},
        octet::readable,
        order::{Place, Work},
        ptx::{self, Product, ROW_BYTES, Registers, Sum},
        store::Closed,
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
    output: Output,
}

/// The tiles and barriers in shared memory.
#[derive(CubeType)]
struct Memory {
    q: u32,
    k: u32,
    v: u32,
    outbox: u32,
    mailbox: Mailbox,
    keys: Ring,
    values: Ring,
}

#[cube]
impl Memory {
    fn new(#[comptime] tiles: ForwardTiles) -> Memory {
        let ring_bytes = comptime!((tiles.stages * tiles.key_bytes()) as u32);
        let q = ptx::shared_arena(comptime!(tiles.shared_bytes()));
        let k = q + comptime!((tiles.items * tiles.query_bytes()) as u32);
        let outbox = k + 2 * ring_bytes;
        let mailbox = outbox + comptime!(tiles.outbox_bytes() as u32);
        let keys = mailbox + comptime!((tiles.items * MAILBOX_BYTES) as u32);
        let values = keys + comptime!((tiles.stages * STAGE_BYTES) as u32);
        Memory {
            q,
            k,
            v: k + ring_bytes,
            outbox,
            mailbox: Mailbox::new(mailbox, tiles.items),
            keys: Ring::new(keys, tiles.stages),
            values: Ring::new(values, tiles.stages),
        }
    }

    /// The buffer for the queries of the cube's item number `count`.
    fn queries(&self, count: u32, #[comptime] tiles: ForwardTiles) -> u32 {
        self.q + self.mailbox.ring.offset(count, comptime!(tiles.query_bytes()))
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

/// Keys that lie before the tensor, and so arrive as zeros.
#[cube]
fn blank(keys: Run, #[comptime] tiles: ForwardTiles) -> i32 {
    -keys.origin - comptime!(tiles.keys as i32)
}

#[cube]
fn post_queries(args: &Args, memory: &Memory, count: u32, place: Place, queries: Run, #[comptime] tiles: ForwardTiles) {
    let barrier = memory.mailbox.post(count, place, comptime!(tiles.query_bytes()));
    args.q.load(memory.queries(count, tiles), queries, comptime!((tiles.queries(), tiles.width)), barrier);
}

/// The loading warp. Each turn has the keys of one step and the values of the step before, as their uses do.
#[cube]
fn load(args: &Args, memory: &Memory, #[comptime] config: Config) {
    let (tiles, tiling) = (comptime!(config.tiles), comptime!(config.tiling()));
    let mut number = CUBE_POS_X;
    let mut count = 0u32;
    let mut turn = 0u32;
    let mut batch = 0i32;
    let mut head = 0i32;
    let mut row = comptime!(-(tiles.keys as i32)).runtime();
    while number < args.queue.order.items() {
        let place = args.queue.order.place(number, tiling);
        let item = args.queue.order.item(&args.task, place);
        let segment = item.segment;
        let span = Span::new(segment, &args.task.site::<Warp>(segment, item.head), item.tile, tiling);
        let walk = Walk::new(span, &args.lists, item, tiling);
        let queries = segment.run(false, item.head, span.first_row, span.end_row);
        let keys = segment.run(true, args.task.column_head(item.head, false), 0i32, span.end_column);
        if comptime!(tiles.items > 1) {
            post_queries(args, memory, count, place, queries, tiles);
        } else {
            args.q.prefetch(queries, tiles.width);
        }
        for index in 0..max(walk.steps, 1i32) {
            let first =
                select(walk.steps > 0, window(args, segment, walk, index, span, tiles.keys), blank(keys, tiles));
            load_step(&args.k, memory.keys, memory.k, turn, keys.from(first), tiles);
            load_step(&args.v, memory.values, memory.v, turn, Run::at(batch, head, row), tiles);
            // A single buffer for the queries is the last to become free.
            if comptime!(tiles.items == 1) && index == 0 {
                post_queries(args, memory, count, place, queries, tiles);
            }
            batch = keys.batch;
            head = keys.head;
            row = keys.row(first);
            turn += 1;
        }
        count += 1;
        number = args.queue.take(number);
    }
    load_step(&args.v, memory.values, memory.v, turn, Run::at(batch, head, row), tiles);
    memory.mailbox.close(count);
}

#[cube]
fn start_scores(memory: &Memory, q: u32, turn: u32, #[comptime] config: Config) {
    let tiles = comptime!(config.tiles);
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
fn scrub_queries(tile: u32, group: u32, queries: Run, #[comptime] tiles: ForwardTiles) {
    if queries.is_cut(tiles.queries()) {
        scrub(tile, queries, comptime!((tiles.queries(), tiles.width)));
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

/// Starts this step's scores, and adds the values of the step before.
#[cube]
fn start_step(memory: &Memory, baton: Baton, q: u32, turn: u32, #[comptime] config: Config) {
    memory.keys.wait_full(turn);
    baton.take();
    start_scores(memory, q, turn, config);
    start_output(memory, turn, config);
    baton.pass();
}

/// Turns the scores into the weights of the next turn. `last` holds whether this step ends its item, and which that is.
#[cube]
fn end_step(
    memory: &Memory,
    turn: u32,
    last: (bool, u32),
    rows: &Rows,
    columns: Columns,
    softmax: &mut Softmax,
    #[comptime] config: Config,
) {
    ptx::wait_for_products(1usize);
    memory.keys.release(turn);
    memory.mailbox.ring.release_if(last.0, last.1);
    let mut scores = lanes::read(comptime!(config.scores().result));
    softmax.step::<Warp>(rows, columns, &mut scores);
    if comptime!(config.tiles.rescales_lazily()) {
        // It returns at once, but keeps ptxas from moving the next wait ahead of the softmax.
        memory.values.wait_full(turn);
    }
    ptx::wait_for_products(0usize);
    memory.values.release(turn);
    lanes::write_rounded(comptime!(config.weights()), &scores, config.tiles.heads.operand);
}

#[cube]
fn rescale(softmax: &Softmax, #[comptime] config: Config) {
    let output = comptime!(config.output().result);
    if comptime!(config.tiles.rescales_lazily()) {
        if plane_any(softmax.correction[0usize] != real(1.0) || softmax.correction[1usize] != real(1.0)) {
            ptx::scale_rows(output, &softmax.correction, 2usize);
        }
    } else {
        ptx::scale_rows(output, &softmax.correction, 2usize);
    }
}

/// A computing warpgroup. An item with no key takes one step all the same, over blank keys that are all masked.
#[cube]
fn compute(args: &Args, memory: &Memory, group: u32, #[comptime] config: Config) {
    let (tiles, tiling, output) =
        (comptime!(config.tiles), comptime!(config.tiling()), comptime!(config.output().result));
    let (task, layout) = (&args.task, comptime!(lanes::layout(1, tiles.keys, false)));
    let baton = Baton::new(group, tiles.groups, comptime!(tiles.takes_turns()));
    let mut closed = Closed::none(layout);
    ptx::clear(comptime!(config.weights()));
    ptx::clear(output);
    let mut count = 0u32;
    let mut turn = 0u32;
    while memory.mailbox.has_item(count) {
        let item = args.queue.order.item(task, memory.mailbox.place(count));
        let segment = item.segment;
        let site = task.site::<Warp>(segment, item.head);
        let span = Span::new(segment, &site, item.tile, tiling);
        let q = memory.queries(count, tiles) + group * comptime!(64 * ROW_BYTES as u32);
        if comptime!(segment.is_packed) {
            let queries = segment.run(false, item.head, span.first_row, span.end_row);
            scrub_queries(memory.queries(count, tiles), group, queries, tiles);
        }

        start_step(memory, baton, q, turn, config);
        let walk = Walk::new(span, &args.lists, item, tiling);
        let query = span.first_row + group as i32 * 64 + lanes::first_row(lanes::warp());
        let rows = Rows::new::<Warp>(task, &site, span, query, layout);
        let mut softmax = Softmax::new(layout);
        let first = columns(args, segment, walk, 0i32, span, tiles.keys);
        let has_keys = walk.steps > 0;
        let first = Columns {
            own: select(has_keys, first.own, 0i32),
            first: select(has_keys, first.first, span.end_column),
            partial: first.partial || !has_keys,
        };
        end_step(memory, turn, (walk.steps <= 1, count), &rows, first, &mut softmax, config);
        args.output.store(memory.outbox, &closed, output, tiles);
        ptx::clear(output);
        turn += 1;

        for index in 1..walk.steps {
            let next = columns(args, segment, walk, index, span, tiles.keys);
            start_step(memory, baton, q, turn, config);
            end_step(memory, turn, (index + 1 == walk.steps, count), &rows, next, &mut softmax, config);
            rescale(&softmax, config);
            turn += 1;
        }

        if comptime!(segment.is_packed) {
            if has_keys {
                let last = window(args, segment, walk, walk.steps - 1, span, tiles.keys);
                scrub_values(memory, group, turn, segment.run(true, 0i32, last, span.end_column), tiles);
            }
        }
        args.output.results.close(task, &site, item, query, &softmax, rows.scale, &mut closed);
        count += 1;
    }
    start_output(memory, turn, config);
    ptx::wait_for_products(0usize);
    args.output.store(memory.outbox, &closed, output, tiles);
    baton.put_away();
    args.output.finish();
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

pub(crate) fn forward(launcher: &mut Launcher<'_>, job: Job<'_>, tiles: ForwardTiles, targets: Targets<'_>) {
    let (config, inputs) = (Config { tiles }, job.inputs);
    let work = Work::new(launcher, job, config.tiling(), (tiles.heads.scoring + tiles.heads.weighting) * 2);
    let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(|input| readable(launcher, input, tiles.heads.operand));
    let args = ArgsLaunch::new(
        Source::bind(&q, tiles.queries()),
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
