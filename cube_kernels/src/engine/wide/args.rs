//! What every kernel for wide heads takes, and where a step's rows and columns lie.

use super::tiles::{WIDE_ROWS, WIDE_UNITS};
use crate::{
    engine::{common::Side, hopper::TmaSide},
    geometry::{Bounds, KernelParams, Pages, RowRange, Tiling},
    schedule::{BlockLists, Scheduler, WorkItem},
    tile::{LINE_BYTES, Tile, ptx},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub(super) struct WideArgs {
    pub rows: Side,
    pub columns: Side,
    /// The columns, if TMA loads them.
    pub maps: ComptimeOption<TmaSide>,
    pub pages: Pages,
    pub params: KernelParams,
    pub lists: BlockLists,
    pub scheduler: Scheduler,
}

#[cube]
impl WideArgs {
    /// The columns of tile number `tile`.
    pub fn columns_of(&self, item: WorkItem, bounds: Bounds, tile: i32, #[comptime] tiling: Tiling) -> RowRange {
        if comptime!(tiling.packs_gqa()) {
            item.keys(&self.params, bounds, tiling).from(bounds.first_column(tile, tiling))
        } else {
            item.columns(&self.params, bounds, tile, tiling)
        }
    }
}

/// The rows of a tile that one unit copies with `cp.async`. Eight units copy a line.
#[derive(CubeType)]
pub(super) struct CopiedRows {
    rows: Sequence<CopiedRow>,
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct CopiedRow {
    batch: i32,
    head: i32,
    row: i32,
    exists: bool,
}

/// From one of a unit's rows to its next.
const COPIED_STEP: usize = WIDE_UNITS / 8;

#[cube]
impl CopiedRows {
    pub fn of(range: RowRange, pages: &Pages, #[comptime] is_paged: bool) -> CopiedRows {
        let mut rows = Sequence::<CopiedRow>::new();
        #[unroll]
        for round in 0..comptime!(WIDE_ROWS / COPIED_STEP) {
            let offset = (UNIT_POS_X / 8) as i32 + comptime!((round * COPIED_STEP) as i32);
            let (batch, row) =
                if is_paged { pages.locate(range.batch, range.row(offset)) } else { (range.batch, range.row(offset)) };
            rows.push(CopiedRow {
                batch,
                head: range.head,
                row,
                exists: range.has(offset) && pages.is_seen(range, offset),
            });
        }
        CopiedRows { rows }
    }

    /// The item's own. With PackGQA, every eighth row of a strip belongs to the same slot.
    pub fn of_item(args: &WideArgs, item: WorkItem, bounds: Bounds, #[comptime] tiling: Tiling) -> CopiedRows {
        let segment = item.segment;
        if comptime!(tiling.packs_gqa()) {
            let mut rows = Sequence::<CopiedRow>::new();
            #[unroll]
            for round in 0..comptime!(WIDE_ROWS / COPIED_STEP) {
                let offset = UNIT_POS_X / 8 + comptime!((round * COPIED_STEP) as u32);
                let slot = item.slot(&args.params, offset / 16 * 8 + offset % 8, tiling);
                let (member, heads) = ((offset % 16 / 8) as i32, comptime!(tiling.slot_heads as i32));
                let query = slot.query + member / heads;
                rows.push(CopiedRow {
                    batch: segment.batch,
                    head: slot.head + member % heads,
                    row: segment.first_query + query,
                    exists: query < segment.queries,
                });
            }
            CopiedRows { rows }
        } else {
            CopiedRows::of(
                segment.range(tiling.transposed, item.head, bounds.first_row, bounds.end_row),
                &args.pages,
                false,
            )
        }
    }

    /// Starts to copy a `panel` of one tensor of `from`, if it `is_wanted`. What does not exist arrives as zeros.
    pub fn copy(&self, from: &Side, #[comptime] side: usize, #[comptime] panel: usize, to: Tile, is_wanted: bool) {
        let (view, format) = (from.view(side), comptime!(to.layout.format));
        let channel = UNIT_POS_X % 8 * comptime!(format.chunk() as u32);
        let (own, skipped) = (to.from(UNIT_POS_X / 8, channel), comptime!(panel * format.line()));
        #[unroll]
        for round in 0..self.rows.len() {
            let row = &self.rows[round];
            let address = view.address(row.batch, row.head, row.row, channel) + comptime!((panel * LINE_BYTES) as u64);
            let exists = row.exists && view.has(channel + comptime!(skipped as u32));
            ptx::cp_async_if(
                is_wanted,
                own.at(comptime!(round * COPIED_STEP), 0usize),
                address,
                exists,
                comptime!(ptx::Fetch::Line),
            );
        }
    }
}
