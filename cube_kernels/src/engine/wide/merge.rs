//! Merging a few splits of a tile without another launch.
//!
//! The cubes that share a tile form a tree, as in the decode kernel. Each stores its partial result and counts itself, and
//! the last of a group merges the group's results into the first of them. No cube waits for another, and results are
//! added in a fixed order.

use super::{
    exchange::Exchange,
    tiles::{WIDE_ROWS, WIDE_UNITS, WideTiles},
};
use crate::{
    algorithm::{FinishedRow, Output, Partials, Scale, Softmax, SplitKv},
    engine::hopper::PAIR_BARRIER,
    geometry::{Job, KernelParams},
    launch::{Real, real},
    problem::Lengths,
    rule::Exact,
    schedule::{MERGES_PER_MULTIPROCESSOR, Slot, Work, WorkCounter, WorkItem},
    tile::{Fragment, OCTET, Registers, ptx},
};
use cubecl::prelude::*;
use std::f64::consts::LOG2_E;

/// The results that are merged together. A unit loads its share of them all at once.
const GROUP: usize = 4;

/// The units that share a row.
const ROW_UNITS: usize = 16;

#[derive(CubeType, CubeLaunch)]
pub(super) struct Splits {
    pub partials: Partials,
    counter: WorkCounter,
    /// The partial results that one key head can have. Zero if they are left to the combine launch.
    places: u32,
}

impl Splits {
    /// Each round of merging costs most of what a launch does, so it must seem that one will do.
    pub fn suit(Job { launcher, problem, .. }: Job<'_>, work: &Work) -> bool {
        let (Lengths { sequences, queries, keys }, places) = (problem.typical(), work.most_partials());
        let has_counters = places * problem.key_heads <= MERGES_PER_MULTIPROCESSOR * launcher.hardware.multiprocessors;
        has_counters && places / (sequences * work.tiling.tiles(problem, queries, keys)).max(1) <= GROUP
    }

    pub fn bind(job: Job<'_>, work: &Work, split: &SplitKv) -> ComptimeOptionArgs<Self> {
        let places = if Self::suit(job, work) { work.most_partials() as u32 } else { 0 };
        split
            .partials()
            .map(|partials| SplitsLaunch { partials, counter: WorkCounter::of_stream(job.launcher), places })
            .into()
    }
}

impl WideTiles {
    /// The octets of a row that one unit merges.
    fn merged_octets(self) -> usize {
        self.operands.v.channels.div_ceil(OCTET * ROW_UNITS)
    }

    /// For those octets of each result of a group, and then for the maximum and the sum of each.
    pub(super) fn merged(self) -> [Registers; 2] {
        [Registers::new("share", GROUP * self.merged_octets() * OCTET), Registers::new("share_softmax", 2 * GROUP)]
    }
}

/// Some partial results of a tile, which lie `spacing` apart.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Members {
    first: i32,
    spacing: i32,
    count: i32,
    /// They stand for all the tile's keys.
    are_all: bool,
}

/// The first channel of the unit's `nth` octet.
#[cube]
fn own_channel(#[comptime] nth: usize) -> u32 {
    (UNIT_POS_X % comptime!(ROW_UNITS as u32) + comptime!((nth * ROW_UNITS) as u32)) * comptime!(OCTET as u32)
}

#[cube]
impl Splits {
    /// Starts to load a row of the `members`. Those that do not exist arrive as zeros.
    fn fetch(&self, head: i32, row: i32, members: Members, #[comptime] tiles: WideTiles) {
        let (values, registers) = (&self.partials.values, comptime!(tiles.merged()));
        #[unroll]
        for member in 0..GROUP {
            let (place, exists) =
                (members.first + comptime!(member as i32) * members.spacing, comptime!(member as i32) < members.count);
            let softmax = self.partials.softmax.address(place, head, row, 0u32);
            ptx::load_pair_generic(comptime!(registers[1].chunk(member, 2)), softmax, exists);
            #[unroll]
            for nth in 0..comptime!(tiles.merged_octets()) {
                let into = comptime!(registers[0].chunk(nth * GROUP + member, OCTET));
                values.load_octet(
                    exists && values.has(own_channel(nth)),
                    values.address(place, head, row, own_channel(nth)),
                    into,
                );
            }
        }
    }

    /// Merges a row that has been [fetched](Self::fetch). It is that of `slot`, and row `row` of the tile.
    #[allow(clippy::too_many_arguments)]
    fn merge_row(
        &self,
        params: &KernelParams,
        output: &Output,
        item: WorkItem,
        slot: Slot,
        row: i32,
        members: Members,
        #[comptime] tiles: WideTiles,
    ) {
        let (registers, segment) = (comptime!(tiles.merged()), item.segment);
        let site = params.site::<Exact>(segment, slot.head);
        let scale = Scale::new::<Exact>(params, site.has_score());
        let mut maxima = Sequence::<Real>::new();
        let mut sums = Sequence::<Real>::new();
        #[unroll]
        for member in 0..GROUP {
            let max = ptx::get::<Real>(comptime!(registers[1]), comptime!(2 * member));
            maxima.push(select(comptime!(member as i32) < members.count, max, real(f64::NEG_INFINITY)));
            sums.push(ptx::get::<Real>(comptime!(registers[1]), comptime!(2 * member + 1)));
        }
        let mut softmax = Softmax::new(comptime!(Fragment::dense(1, 2, false)));
        let factors = softmax.merge::<Exact>(0usize, &maxima, &sums, scale);
        let finished = softmax.finish::<Exact>(&site, scale, 0usize);
        let (last, partial) = (select(members.are_all, finished.factor, real(1.0)), &self.partials.values);
        #[unroll]
        for nth in 0..comptime!(tiles.merged_octets()) {
            let mut values = Sequence::<Real>::new();
            #[unroll]
            for i in 0..OCTET {
                let mut total = real(0.0);
                #[unroll]
                for member in 0..GROUP {
                    let own = ptx::get::<Real>(comptime!(registers[0]), comptime!((nth * GROUP + member) * OCTET + i));
                    total = fma(own, factors[member], total);
                }
                values.push(total * last);
            }
            let (channel, out) = (own_channel(nth), &output.out);
            let to = out.address(segment.batch, slot.head, segment.first_query + slot.query, channel);
            out.store_octet(members.are_all && out.has(channel), to, &values);
            partial.store_octet(
                !members.are_all && partial.has(channel),
                partial.address(members.first, item.head, row, channel),
                &values,
            );
        }
        if own_channel(0usize) == 0 {
            if members.are_all {
                let log_sum = finished.log_sum * real(LOG2_E);
                let whole = FinishedRow { factor: finished.factor, lse: finished.lse, max: finished.max, log_sum };
                output.store_lse(params, segment, slot.head, slot.query, &whole);
            } else {
                let (max, sum) = softmax.own_share(0usize);
                ptx::store_pair_if(true, self.partials.softmax.address(members.first, item.head, row, 0u32), max, sum);
            }
        }
    }

    /// All first rows of the slots come first, since with one query there may be no second.
    fn merge_group(
        &self,
        params: &KernelParams,
        output: &Output,
        item: WorkItem,
        members: Members,
        #[comptime] tiles: WideTiles,
    ) {
        let (tiling, slots) = (comptime!(tiles.tiling()), comptime!(WIDE_ROWS as u32 / 2));
        for first in range_stepped(0u32, comptime!(WIDE_ROWS as u32), comptime!((WIDE_UNITS / ROW_UNITS) as u32)) {
            let (index, member) = (first % slots + UNIT_POS_X / comptime!(ROW_UNITS as u32), (first / slots) as i32);
            let (own, heads) = (item.slot(params, index, tiling), comptime!(tiling.slot_heads as i32));
            let (slot, row) = (
                Slot { head: own.head + member % heads, query: own.query + member / heads },
                index as i32 * 2 + member,
            );
            let exists = slot.query < item.segment.queries;
            if plane_any(exists) {
                let count = select(exists, members.count, 0i32);
                self.fetch(
                    item.head,
                    row,
                    Members { first: members.first, spacing: members.spacing, count, are_all: members.are_all },
                    tiles,
                );
                // All lanes must have read the first result's softmax before one replaces it.
                ptx::warp_sync();
                if exists {
                    self.merge_row(params, output, item, slot, row, members, tiles);
                }
            }
        }
    }

    /// For both consumer warpgroups, once they have stored the partial result of `item`.
    pub fn merge(&self, params: &KernelParams, output: &Output, exchange: &Exchange, item: WorkItem) {
        let (tiles, group) = (comptime!(exchange.tiles), comptime!(GROUP as i32));
        let scratch = exchange.shared.tile(comptime!(tiles.layout().statistics), 0u32).address;
        let mut spacing = 1i32;
        while spacing < item.splits && self.places > 0 {
            let first = item.split - item.split % (spacing * group);
            let count = min((item.splits - first + spacing - 1) / spacing, group);
            let members = Members {
                first: item.partial - item.split + first,
                spacing,
                count,
                are_all: spacing * group >= item.splits,
            };
            if count > 1 {
                // No two groups have their second member at the same place, so a group's counter is there.
                let merge = item.head as u32 * self.places + (members.first + spacing) as u32;
                if !self.counter.is_last(scratch, merge, count as u32, comptime!(Some(PAIR_BARRIER))) {
                    break;
                }
                self.merge_group(params, output, item, members, tiles);
            }
            spacing *= group;
        }
    }
}
