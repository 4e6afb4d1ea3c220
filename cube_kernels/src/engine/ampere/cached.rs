//! The Ampere walk over a cache, and its kernel for many queries. The four lanes that share rows hold one slot of a folded tile.

use super::{
    forward::{Memory, Pass},
    tile::{copy_line, own_channel, own_line},
};
use crate::{
    algorithm::{Item, Job, Layout, Rows, Scale, Softmax},
    blocks::{TileLists, Walk},
    call::Targets,
    engine::tensor_core::{
        lanes::{self, Warp},
        ptx::{self, Registers},
        store::{Destination, store_row},
    },
    launch::{Launcher, Spec, real},
    plan::Tiles,
    rule::Site,
    sequences::{Entry, Fold, Parts, Schedule, Slot, Split},
};
use cubecl::prelude::*;

impl Tiles {
    pub(super) fn fold(self) -> Fold {
        Fold { slots: 8 * self.warps, queries: 2 * self.strips, keys: self.columns }
    }
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    pass: Pass,
    schedule: Schedule,
    parts: Parts,
    key_heads: u32,
}

/// Starts to load the tile's queries. Every eighth row of a warp's strips belongs to the same slot.
#[cube]
fn load_queries(pass: &Pass, memory: &Memory, entry: Entry, key_head: i32, #[comptime] tiles: Tiles) {
    let (segment, size) = (entry.segment, comptime!((tiles.rows(), tiles.heads.scoring)));
    let warp_rows = comptime!(16 * tiles.strips as u32);
    #[unroll]
    for round in 0..comptime!(tiles.rows().div_ceil(tiles.lines())) {
        let row = own_line(tiles) + comptime!((round * tiles.lines()) as u32);
        let slot = Slot::new(&pass.task, key_head, entry.tile, row / warp_rows * 8 + row % 8, comptime!(tiles.fold()));
        let query = slot.query + (row % warp_rows / 8) as i32;
        let from = pass.q.address(0i32, slot.head, segment.first_query + query, own_channel(tiles));
        copy_line(&pass.q, from, query < segment.queries, memory.q, round, size, tiles);
    }
}

/// Leaves the unit's rows unfinished, of which `live` exist.
#[cube]
fn store_part(parts: &Parts, entry: Entry, key_head: i32, live: i32, softmax: &Softmax, #[comptime] tiles: Tiles) {
    let layout = comptime!(softmax.layout);
    #[unroll]
    for r in 0..layout.rows {
        let row = (UNIT_POS_X / 4) as i32 * comptime!(layout.rows as i32) + comptime!(r as i32);
        let to =
            Destination { batch: entry.share, head: key_head, row, exists: comptime!(r as i32) < live, channel: 0u32 };
        store_row(&parts.values, to, comptime!(tiles.output().result), layout, r, real(1.0));
        let totals = softmax.so_far::<Warp>(r);
        if to.exists && lanes::first_column() == 0 {
            parts.store_totals(entry, key_head, row, totals);
        }
    }
}

/// A unit's rows, after a walk over an entry's keys. Their weighted values are in the output's registers.
#[derive(CubeType)]
pub(super) struct Walked {
    slot: Slot,
    site: Site,
    pub scale: Scale,
    pub softmax: Softmax,
}

#[cube]
impl Walked {
    /// The unit holds slot `place`. If `turns` warps stream, each takes its turn of the keys.
    pub fn new(
        pass: &Pass,
        memory: &Memory,
        entry: Entry,
        key_head: i32,
        place: u32,
        #[comptime] tiles: Tiles,
        #[comptime] turns: usize,
    ) -> Walked {
        let (task, fold) = (&pass.task, comptime!(tiles.fold()));
        let layout = comptime!(Layout { row_step: 1, ..lanes::layout(tiles.strips, tiles.columns, false) });
        let (segment, slot) = (entry.segment, Slot::new(task, key_head, entry.tile, place, fold));
        let site = task.site::<Warp>(segment, slot.head);
        let span = Slot::span(task, segment, &site, entry.tile, fold);
        let walk = if comptime!(tiles.streams()) {
            // The warps of all parts take turns, since memory is faster when they read close to each other.
            let (warp, warps) = (ptx::uniform(UNIT_POS_X / 32) as i32, comptime!(turns as i32));
            Walk::in_turn(span, &site, entry.part * warps + warp, entry.parts * warps, comptime!(fold.tiling()))
        } else {
            Walk::part(span, &site, entry.part, entry.parts, comptime!(fold.tiling()))
        };
        let keys = segment.cached_keys(key_head, span.end_column);
        if walk.steps > 0 {
            load_queries(pass, memory, entry, key_head, tiles);
            pass.start(memory, keys, walk);
        }
        let rows = Rows::new::<Warp>(task, &site, span, slot.query, layout);
        Walked { slot, site, scale: rows.scale, softmax: pass.walk(memory, &rows, keys, walk) }
    }

    /// The queries from the unit's first on. Only so many of its rows exist.
    pub fn live_rows(&self, entry: Entry) -> i32 {
        entry.segment.queries - self.slot.query
    }

    /// For rows that have seen all their keys, and whose `sums` start at `channel`.
    pub fn store(&self, pass: &Pass, entry: Entry, channel: u32, #[comptime] sums: Registers) {
        let item = Item { segment: entry.segment, head: self.slot.head, tile: entry.tile };
        let closed =
            pass.results.close(&pass.task, &self.site, item, (self.slot.query, channel), &self.softmax, self.scale);
        pass.results.store(&closed, sums);
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] tiles: Tiles) {
    let (pass, memory) = (&args.pass, Memory::new(tiles));
    let (number, key_head) = (CUBE_POS_X / args.key_heads, (CUBE_POS_X % args.key_heads) as i32);
    if number < args.schedule.entries() {
        let entry = args.schedule.entry(&pass.task, number);
        let walked = Walked::new(pass, &memory, entry, key_head, UNIT_POS_X / 4, tiles, 1usize);
        if entry.parts == 1 {
            walked.store(pass, entry, 0u32, comptime!(tiles.output().result));
        } else {
            store_part(&args.parts, entry, key_head, walked.live_rows(entry), &walked.softmax, tiles);
        }
    }
}

pub(crate) fn cached(launcher: &mut Launcher<'_>, job: Job<'_>, tiles: Tiles, targets: Targets<'_>) {
    let key_heads = job.call.problem.key_heads;
    let split = Split::new(launcher, job, tiles.fold(), tiles.resident_cubes(&launcher.hardware));
    let args = ArgsLaunch::new(
        Pass::bind(launcher, job, tiles, TileLists::absent(), targets),
        Schedule::bind(Some(&split.scheduled)),
        split.parts(),
        key_heads as u32,
    );
    let spec = Spec {
        name: "attention_ampere_cached",
        units: tiles.units(),
        cubes: split.scheduled.most_entries() * key_heads,
    };
    launcher.launch::<Args, Tiles>(spec, kernel::expand, args, tiles);
    split.join(launcher, job, targets);
}
