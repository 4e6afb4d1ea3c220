//! Loading tiles with `cp.async`. Eight units copy one line of a row, so each warp copies four rows in a *round*.

use super::tiles::WarpTiles;
use crate::{
    engine::tensor_core::{BiasMatrices, lane, piece_registers, readable_bias},
    geometry::{Job, KernelParams, Pages, RowRange},
    launch::{Real, View},
    problem::SMALLEST_PAGE,
    schedule::WorkItem,
    tile::{Format, LINE_BYTES, Tile, ptx},
};
use cubecl::prelude::*;

/// The row that this unit copies in the first round, if `warps` share the tile.
#[cube]
fn own_row(#[comptime] warps: usize) -> u32 {
    if comptime!(warps == 1) { lane() / 8 } else { UNIT_POS_X / 8 }
}

/// The first channel that this unit copies.
#[cube]
fn own_channel(to: Tile) -> u32 {
    UNIT_POS_X % 8 * comptime!(to.layout.format.chunk() as u32)
}

/// Starts to copy the unit's share of its row in one `round`. `from` is the address of its first channel. A row that
/// does not `exist` arrives as zeros.
#[cube]
fn copy_row(view: &View, from: u64, exists: bool, to: Tile, #[comptime] round: usize, #[comptime] warps: usize) {
    let (layout, done) = (comptime!(to.layout), comptime!(round * 4 * warps));
    let (row, channel) = (own_row(warps), own_channel(to));
    // The swizzle repeats every eight rows, so rounds share their starts.
    let own = to.from(row + comptime!((done % 8) as u32), channel);
    #[unroll]
    for line in 0..comptime!(layout.lines()) {
        let skipped = comptime!(line * layout.format.line());
        let in_tile = (comptime!(done + 4 * warps <= layout.rows) || row < comptime!((layout.rows - done) as u32))
            && channel < comptime!((layout.channels - skipped) as u32);
        // A tile's channels exceed the tensor's by one octet at most.
        let in_row = comptime!(line + 1 < layout.lines()) || view.has(channel + comptime!(skipped as u32));
        let address = own.at(comptime!(done / 8 * 8), skipped);
        ptx::cp_async_if(
            in_tile,
            address,
            from + comptime!((line * LINE_BYTES) as u64),
            in_row && exists,
            comptime!(ptx::Fetch::Line),
        );
    }
}

/// All `warps` start to copy a tile.
#[cube]
pub fn load_tile(view: &View, rows: RowRange, to: Tile, #[comptime] warps: usize) {
    // With eight units to a row of half a line, four would idle.
    if comptime!(to.layout.pitch() == LINE_BYTES / 2 && to.layout.rows % (8 * warps) == 0) {
        load_window(view, rows, 0u32, to, warps, false);
    } else {
        load_lines(view, rows, to, warps);
    }
}

#[cube]
fn load_lines(view: &View, rows: RowRange, to: Tile, #[comptime] warps: usize) {
    let (each, row) = (comptime!(4 * warps), rows.first + own_row(warps) as i32);
    let left = rows.end - row;
    let stride = view.row_stride as u64 * comptime!((each * to.layout.format.size()) as u64);
    let mut from = view.address(rows.batch, rows.head, rows.origin + row, own_channel(to));
    #[unroll]
    for round in 0..comptime!(to.layout.rows.div_ceil(each)) {
        let done = comptime!((round * each) as i32);
        let exists = done < left && (comptime!(!rows.may_start_early) || row >= comptime!(-done));
        copy_row(view, from, exists, to, round, warps);
        from += stride;
    }
}

/// As [`load_tile`], for the channels from `first` on of a tensor with long rows. If it `is_small`, all cubes
/// would wait for the same few lines of the L2 cache.
#[cube]
fn load_window(
    view: &View,
    rows: RowRange,
    first: u32,
    to: Tile,
    #[comptime] warps: usize,
    #[comptime] is_small: bool,
) {
    let chunk = comptime!(to.layout.format.chunk());
    let (across, units) = (comptime!(to.layout.channels / chunk), comptime!(32 * warps));
    let (row, channel) =
        (UNIT_POS_X / comptime!(across as u32), UNIT_POS_X % comptime!(across as u32) * comptime!(chunk as u32));
    let (from, own) =
        (view.address(rows.batch, rows.head, rows.row(row as i32), first + channel), to.from(row, channel));
    let stride = view.row_stride as u64 * comptime!((units / across * to.layout.format.size()) as u64);
    #[unroll]
    for round in 0..comptime!(to.layout.rows * across / units) {
        let done = comptime!(round * units / across);
        let exists = rows.has(row as i32 + comptime!(done as i32)) && view.has(first + channel);
        ptx::cp_async_if(
            true,
            own.at(done, 0usize),
            from + stride * comptime!(round as u64),
            exists,
            comptime!(if is_small { ptx::Fetch::Kept } else { ptx::Fetch::Line }),
        );
    }
}

/// The keys of one step.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct StepKeys {
    pub range: RowRange,
    /// If it `is_found`, each lane has the page of one run of [`SMALLEST_PAGE`] keys.
    page: i32,
    #[cube(comptime)]
    is_found: bool,
}

#[cube]
impl StepKeys {
    /// Those of tile number `tile`. A decoding warp, which cannot afford to wait for the block table, starts to read it.
    pub fn new(pages: &Pages, keys: RowRange, tile: i32, #[comptime] tiles: WarpTiles) -> StepKeys {
        let (range, is_paged) = (keys.from(tile * comptime!(tiles.columns as i32)), pages.is_bound());
        let is_found = comptime!(is_paged && tiles.is_decode());
        let own = (lane() * comptime!(SMALLEST_PAGE as u32) % comptime!(tiles.columns as u32)) as i32;
        let page = if is_found { pages.entry(range.batch, range.first + own) } else { 0i32.runtime() };
        StepKeys { range, page, is_found }
    }

    /// As [`Pages::locate`], for the key that lies `offset` past the first. A whole warp must ask.
    fn locate(&self, pages: &Pages, offset: u32) -> (i32, i32) {
        let key = self.range.first + offset as i32;
        if comptime!(self.is_found) {
            pages.within(ptx::shuffle::<i32>(self.page, offset / comptime!(SMALLEST_PAGE as u32)), key)
        } else {
            pages.locate(self.range.batch, key)
        }
    }
}

/// As [`load_keys`], for one warp and rows that are not whole lines. Its lanes take consecutive chunks of consecutive
/// rows, so that none idles.
#[cube]
fn load_chunks(view: &View, pages: &Pages, step: StepKeys, to: Tile) {
    let keys = step.range;
    let (chunk, size) = (comptime!(to.layout.format.chunk() as u32), comptime!(to.layout.format.size() as u64));
    let (across, groups) = (comptime!(to.layout.channels as u32 / chunk), comptime!(to.layout.rows / SMALLEST_PAGE));
    let mut starts = Sequence::<u64>::new();
    #[unroll]
    for group in 0..groups {
        let (page, row) = step.locate(pages, comptime!((group * SMALLEST_PAGE) as u32));
        starts.push(view.address(page, keys.head, keys.origin + row, 0u32));
    }
    #[unroll]
    for round in 0..comptime!((SMALLEST_PAGE as u32 * across).div_ceil(32)) {
        let number = lane() + comptime!(32 * round);
        let (row, channel) = (number / across, number % across * chunk);
        let (offset, own) = ((row as u64 * view.row_stride as u64 + channel as u64) * size, to.from(row, channel));
        #[unroll]
        for group in 0..groups {
            let key = row as i32 + comptime!((group * SMALLEST_PAGE) as i32);
            let exists = view.has(channel) && keys.has(key) && pages.is_seen(keys, key);
            ptx::cp_async_if(
                comptime!(32 * (round + 1) <= SMALLEST_PAGE as u32 * across) || lane() < 16,
                own.at(comptime!(group * SMALLEST_PAGE), 0usize),
                starts[group] + offset,
                exists,
                comptime!(ptx::Fetch::Sectors),
            );
        }
    }
}

/// As [`load_tile`], for keys or values that may be in pages.
#[cube]
pub fn load_keys(view: &View, pages: &Pages, step: StepKeys, to: Tile, #[comptime] warps: usize) {
    let keys = step.range;
    if comptime!(warps == 1 && to.layout.channels % to.layout.format.line() != 0) {
        load_chunks(view, pages, step, to);
    } else if pages.is_bound() {
        let (each, own) = (comptime!(4 * warps), keys.first + own_row(warps) as i32);
        let per_page = comptime!((SMALLEST_PAGE / each).max(1));
        let stride = view.row_stride as u64 * comptime!((each * to.layout.format.size()) as u64);
        // The table is read first, so that no copy waits behind such a read.
        let mut starts = Sequence::<u64>::new();
        #[unroll]
        for group in 0..comptime!(to.layout.rows.div_ceil(each * per_page)) {
            let (page, row) = step.locate(pages, own_row(warps) + comptime!((group * per_page * each) as u32));
            starts.push(view.address(page, keys.head, row, own_channel(to)));
        }
        #[unroll]
        for round in 0..comptime!(to.layout.rows.div_ceil(each)) {
            let from = starts[comptime!(round / per_page)] + stride * comptime!((round % per_page) as u64);
            let done = comptime!((round * each) as i32);
            let exists = done < keys.end - own && pages.is_seen(keys, own_row(warps) as i32 + done);
            copy_row(view, from, exists, to, round, warps);
        }
    } else {
        load_tile(view, keys, to, warps);
    }
}

/// One warp starts to copy the scales of some keys (`side` 0) or values of an FP8 cache.
#[cube]
pub fn load_scales(pages: &Pages, #[comptime] side: usize, step: StepKeys, to: Tile) {
    let keys = step.range;
    #[unroll]
    for round in 0..comptime!(to.layout.channels.div_ceil(32)) {
        let key = lane() + comptime!(32 * round as u32);
        let (page, row) = step.locate(pages, key);
        let from = pages.scales.address(page, keys.head, row, comptime!(side as u32));
        let in_tile = comptime!(to.layout.channels >= 32) || key < comptime!(to.layout.channels as u32);
        ptx::cp_async_word_if(in_tile, to.across(key, 1usize).address, from, keys.has(key as i32));
    }
}

/// Readies those scales for the product that widens their tile. A lane has one key of each octet, or a pair of values.
#[cube]
pub fn read_scales(scales: Tile, #[comptime] side: usize, #[comptime] format: Format) {
    let (factors, pair) =
        (comptime!(ptx::factor_registers(scales.layout.channels)), comptime!(piece_registers().chunk(0, 2)));
    #[unroll]
    for octet in 0..factors.len {
        if comptime!(side == 0) {
            let scale = ptx::load_shared::<Real>(scales.across(lane() / 4, 1usize).at(0usize, comptime!(8 * octet)));
            ptx::set::<u32>(factors, octet, ptx::factors(scale, scale, format));
        } else {
            ptx::load_shared_registers(pair, scales.across(lane() % 4, 2usize).at(0usize, comptime!(8 * octet)));
            ptx::set::<u32>(
                factors,
                octet,
                ptx::factors(ptx::get::<Real>(pair, 0usize), ptx::get::<Real>(pair, 1usize), format),
            );
        }
    }
}

/// As [`load_tile`], for the queries of a tile that packs GQA. Every eighth row of a warp's strips belongs to the same slot.
#[cube]
pub fn load_slots(view: &View, params: &KernelParams, item: WorkItem, to: Tile, #[comptime] tiles: WarpTiles) {
    let (segment, warp_rows) = (item.segment, comptime!(16 * tiles.strips as u32));
    #[unroll]
    for round in 0..comptime!(to.layout.rows.div_ceil(4 * tiles.warps)) {
        let row = own_row(tiles.warps) + comptime!((round * 4 * tiles.warps) as u32);
        let slot = item.slot(params, row / warp_rows * 8 + row % 8, comptime!(tiles.tiling(false)));
        let (member, heads) = ((row % warp_rows / 8) as i32, comptime!(tiles.slot_heads as i32));
        let (head, query) = (slot.head + member % heads, slot.query + member / heads);
        let from = view.address(segment.batch, head, segment.first_query + query, own_channel(to));
        copy_row(view, from, query < segment.queries, to, round, tiles.warps);
    }
}

/// A bias that is loaded as tiles.
#[derive(CubeType, CubeLaunch)]
pub struct BiasView {
    view: View,
    matrices: BiasMatrices,
}

impl BiasView {
    /// Absent without a `format`.
    pub fn bind(job: Job<'_>, format: Option<Format>) -> ComptimeOptionArgs<Self> {
        let bias = format.map(|format| readable_bias(job, format));
        bias.map(|bias| BiasViewLaunch { view: View::read(&bias), matrices: BiasMatrices::bind(&bias) }).into()
    }
}

#[cube]
impl BiasView {
    /// As [`load_window`], from key `first` on.
    pub fn load(&self, queries: RowRange, first: u32, to: Tile, #[comptime] warps: usize, #[comptime] is_small: bool) {
        load_window(&self.view, self.matrices.rows(queries), first, to, warps, is_small);
    }
}
