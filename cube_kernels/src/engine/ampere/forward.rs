//! The Ampere forward pass.
//!
//! A step's values arrive during its scores, and the next step's keys during its softmax and output. That
//! takes two meetings a step. A warp that streams has its buffers to itself, and refills each buffer at once.

use super::tile::{load, load_keys};
use crate::{
    algorithm::{Columns, Job, Rows, Run, Softmax, Task},
    blocks::{Span, TileLists, Walk},
    call::Targets,
    engine::tensor_core::{
        lanes::{self, Warp},
        octet::readable,
        order::{Order, Work},
        ptx::{self, Registers, WarpProduct},
        store::Results,
    },
    launch::{Launcher, Spec, View},
    plan::Tiles,
    sequences::Pages,
};
use cubecl::prelude::*;

impl Tiles {
    fn scores(self) -> WarpProduct {
        self.pairs("score", self.heads.scoring)
    }

    fn weights(self) -> Registers {
        lanes::rounded("weight", self.scores().result, self.heads.operand)
    }

    pub(super) fn output(self) -> WarpProduct {
        self.sums("output", self.heads.weighting)
    }
}

/// What every forward kernel takes.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Pass {
    pub q: View,
    k: View,
    v: View,
    pub task: Task,
    lists: TileLists,
    pages: Pages,
    pub results: Results,
}

impl Pass {
    pub fn bind(
        launcher: &mut Launcher<'_>,
        job: Job<'_>,
        tiles: Tiles,
        lists: <TileLists as LaunchArg>::RuntimeArg,
        targets: Targets<'_>,
    ) -> PassLaunch {
        let inputs = job.inputs;
        let [q, k, v] =
            [&inputs.q, &inputs.k, &inputs.v].map(|input| View::read(&readable(launcher, input, tiles.heads.operand)));
        PassLaunch::new(q, k, v, job.task(), lists, Pages::bind(inputs), Results::bind(targets))
    }
}

/// The tiles in shared memory.
#[derive(CubeType)]
pub(super) struct Memory {
    pub q: u32,
    k: u32,
    v: u32,
    #[cube(comptime)]
    tiles: Tiles,
}

#[cube]
impl Memory {
    pub fn new(#[comptime] tiles: Tiles) -> Memory {
        Memory::at(ptx::shared_arena(comptime!(tiles.forward_bytes())), tiles)
    }

    /// From the address `q` on. Also declares the kernel's registers.
    pub fn at(q: u32, #[comptime] tiles: Tiles) -> Memory {
        ptx::declare(comptime!(tiles.scores().result));
        ptx::declare(comptime!(tiles.weights()));
        ptx::declare(comptime!(tiles.output().result));
        let pitch = comptime!(tiles.pitch(tiles.heads.scoring) as u32);
        let k = q + comptime!(tiles.rows() as u32 * pitch);
        Memory { q, k, v: k + comptime!(tiles.columns as u32 * pitch), tiles }
    }
}

/// The first strip of this unit's warp.
#[cube]
fn own_strip(#[comptime] tiles: Tiles) -> u32 {
    UNIT_POS_X / 32 * comptime!(if tiles.streams() { 0 } else { tiles.strips as u32 })
}

#[cube]
impl Pass {
    /// Starts to load the keys of tile `tile`.
    fn load_keys(&self, memory: &Memory, keys: Run, tile: i32) {
        let tiles = comptime!(memory.tiles);
        let (run, size) =
            (keys.from(tile * comptime!(tiles.columns as i32)), comptime!((tiles.columns, tiles.heads.scoring)));
        load_keys(&self.k, &self.pages, run, memory.k, size, tiles);
    }

    fn load_values(&self, memory: &Memory, keys: Run, tile: i32) {
        let tiles = comptime!(memory.tiles);
        let (run, size) =
            (keys.from(tile * comptime!(tiles.columns as i32)), comptime!((tiles.columns, tiles.heads.weighting)));
        load_keys(&self.v, &self.pages, run, memory.v, size, tiles);
    }

    /// Starts the first loads of a walk that has a step. The queries are on their way.
    pub fn start(&self, memory: &Memory, keys: Run, walk: Walk) {
        let tile = walk.step(&self.lists, 0i32).tile;
        self.load_keys(memory, keys, tile);
        if comptime!(memory.tiles.streams()) {
            ptx::commit_copies();
            self.load_values(memory, keys, tile);
            ptx::commit_copies();
        }
    }

    /// Leaves the weighted values in the output's registers.
    pub fn walk(&self, memory: &Memory, rows: &Rows, keys: Run, walk: Walk) -> Softmax {
        let (tiles, layout) = (comptime!(memory.tiles), comptime!(rows.layout));
        let (scores, weights, output) =
            (comptime!(tiles.scores()), comptime!(tiles.weights()), comptime!(tiles.output()));
        let streams = comptime!(tiles.streams());
        let q = memory.q + own_strip(tiles) * comptime!(16 * tiles.pitch(tiles.heads.scoring) as u32);
        let mut softmax = Softmax::new(layout);
        ptx::clear(output.result);
        for index in 0..walk.steps {
            let step = walk.step(&self.lists, index);
            let first = step.tile * comptime!(tiles.columns as i32);
            let next = walk.step(&self.lists, min(index + 1, walk.steps - 1)).tile;
            if streams {
                ptx::wait_for_earlier_copies();
            } else {
                // Each such wait also means that all warps are done with the buffer that is loaded next.
                ptx::wait_for_copies();
                self.load_values(memory, keys, step.tile);
            }
            ptx::warp_multiply_tiles(scores, q, comptime!(tiles.over_channels(tiles.heads.scoring)), memory.k);
            if streams {
                ptx::warp_sync();
            } else {
                ptx::wait_for_copies();
            }
            if index + 1 < walk.steps {
                self.load_keys(memory, keys, next);
            }
            let mut values = lanes::read(scores.result);
            softmax.step::<Warp>(
                rows,
                Columns { own: first + lanes::first_column(), first, partial: step.partial },
                &mut values,
            );
            ptx::scale_rows(output.result, &softmax.correction, layout.rows);
            lanes::write_rounded(weights, &values, tiles.heads.operand);
            if streams {
                ptx::commit_copies();
                ptx::wait_for_earlier_copies();
            }
            ptx::warp_multiply_registers(output, weights, memory.v);
            if streams {
                ptx::warp_sync();
                if index + 1 < walk.steps {
                    self.load_values(memory, keys, next);
                }
                ptx::commit_copies();
            }
        }
        softmax
    }
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    pass: Pass,
    order: Order,
}

#[cube]
fn attend(args: &Args, memory: &Memory, number: u32, #[comptime] tiles: Tiles) {
    let (pass, task, tiling) = (&args.pass, &args.pass.task, comptime!(tiles.tiling(false)));
    let item = args.order.item(task, args.order.place(number, tiling));
    let site = task.site::<Warp>(item.segment, item.head);
    let span = Span::new(item.segment, &site, item.tile, tiling);
    let walk = Walk::new(span, &pass.lists, item, tiling);
    let keys = item.segment.run(true, task.column_head(item.head, false), 0i32, span.end_column);
    if walk.steps > 0 {
        let queries = item.segment.run(false, item.head, span.first_row, span.end_row);
        load(&pass.q, queries, memory.q, comptime!((tiling.rows, tiles.heads.scoring)), tiles);
        pass.start(memory, keys, walk);
    }
    let query = span.first_row + lanes::first_row(own_strip(tiles));
    let rows =
        Rows::new::<Warp>(task, &site, span, query, comptime!(lanes::layout(tiles.strips, tiles.columns, false)));
    let softmax = pass.walk(memory, &rows, keys, walk);
    let closed = pass.results.close(task, &site, item, (query, 0u32.runtime()), &softmax, rows.scale);
    pass.results.store(&closed, comptime!(tiles.output().result));
}

#[cube]
fn kernel(args: &Args, #[comptime] tiles: Tiles) {
    let memory = Memory::new(tiles);
    if args.order.is_packed() {
        // No warp reads q or k after an item's last wait, and v is not loaded before the next one's first.
        for number in range_stepped(CUBE_POS_X, args.order.items(), CUBE_COUNT_X) {
            attend(args, &memory, number, tiles);
        }
    } else {
        attend(args, &memory, CUBE_POS_X, tiles);
    }
}

pub(crate) fn forward(launcher: &mut Launcher<'_>, job: Job<'_>, tiles: Tiles, targets: Targets<'_>) {
    let work = Work::new(launcher, job, tiles.tiling(false), tiles.pair_pitch());
    let lists = work.lists(launcher, job);
    let args = ArgsLaunch::new(Pass::bind(launcher, job, tiles, lists, targets), work.order());
    let spec = Spec { name: "attention_ampere_forward", units: tiles.units(), cubes: work.cubes() };
    launcher.launch::<Args, Tiles>(spec, kernel::expand, args, tiles);
}
