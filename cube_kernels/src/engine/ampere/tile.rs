//! The Ampere engine's loads, and the shapes of its products.

use crate::{
    algorithm::Run,
    blocks::Tiling,
    engine::tensor_core::{
        lanes::lane,
        ptx::{self, Read, Registers, WarpProduct},
    },
    launch::View,
    plan::Tiles,
    sequences::Pages,
};
use cubecl::prelude::*;

/// Eight units copy 128 adjacent bytes of a row.
const PANEL_BYTES: usize = 128;
/// No page is smaller, so an aligned run of this many keys lies in one.
const SMALLEST_PAGE: usize = 16;

impl Tiles {
    pub(super) fn tiling(self, transposed: bool) -> Tiling {
        Tiling { rows: self.rows(), columns: self.columns, transposed }
    }

    pub(super) fn units(self) -> usize {
        self.warps * 32
    }

    /// The rows that the warps of a tile copy at a time.
    pub(super) fn lines(self) -> usize {
        self.units() / 8
    }

    /// The columns of a warp's scores.
    pub(super) fn own_columns(self) -> usize {
        self.columns / self.sharers
    }

    pub(super) fn over_channels(self, channels: usize) -> Read {
        Read::OverChannels { pitch: self.pitch(channels) }
    }

    fn product(self, name: &'static str, columns: usize, depth: usize, right: Read) -> WarpProduct {
        let (result, accumulate) = (Registers::new(name, self.strips * columns / 2), false);
        WarpProduct { operand: self.heads.operand, result, strips: self.strips, depth, accumulate, right }
    }

    /// The dot products of a warp's rows with its columns, over `channels`.
    pub(super) fn pairs(self, name: &'static str, channels: usize) -> WarpProduct {
        self.product(name, self.own_columns(), channels, self.over_channels(channels))
    }

    /// For each of a warp's rows, a running sum of weighted columns that have `channels`.
    pub(super) fn sums(self, name: &'static str, channels: usize) -> WarpProduct {
        let right = Read::OverRows { pitch: self.pitch(channels) };
        WarpProduct { accumulate: true, ..self.product(name, channels / self.sharers, self.columns, right) }
    }
}

/// The row that this unit copies, among the lines that are copied at a time.
#[cube]
pub(super) fn own_line(#[comptime] tiles: Tiles) -> u32 {
    if comptime!(tiles.streams()) { lane() / 8 } else { UNIT_POS_X / 8 }
}

/// The first channel that this unit copies.
#[cube]
pub(super) fn own_channel(#[comptime] tiles: Tiles) -> u32 {
    UNIT_POS_X % 8 * comptime!((16 / tiles.heads.operand.size()) as u32)
}

/// Starts to copy the unit's share of its row in pass `pass` over a tile of `size`, as rows and channels.
/// `from` is the address of its first channel. A row that does not `exist` arrives as zeros.
#[cube]
pub(super) fn copy_line(
    view: &View,
    from: u64,
    exists: bool,
    tile: u32,
    #[comptime] pass: usize,
    #[comptime] size: (usize, usize),
    #[comptime] tiles: Tiles,
) {
    let (rows, row_bytes) = (comptime!(size.0), comptime!(size.1 * tiles.heads.operand.size()));
    let (pitch, skipped_rows) = (comptime!(tiles.pitch(size.1)), comptime!(pass * tiles.lines()));
    let (line, byte) = (own_line(tiles), UNIT_POS_X % 8 * 16);
    // The swizzle repeats every eight rows, so passes share their starts.
    let (eighths, odd_rows) = (comptime!(skipped_rows / 8 * 8), comptime!((skipped_rows % 8) as u32));
    let own = tile + ptx::place_in_tile(line + odd_rows, byte, comptime!(pitch as u32));
    #[unroll]
    for panel in 0..comptime!(row_bytes.div_ceil(PANEL_BYTES)) {
        let skipped_bytes = comptime!(panel * PANEL_BYTES);
        let in_tile = (comptime!(skipped_rows + tiles.lines() <= rows)
            || line < comptime!((rows - skipped_rows) as u32))
            && byte < comptime!((row_bytes - skipped_bytes) as u32);
        let channel = (byte + comptime!(skipped_bytes as u32)) / comptime!(tiles.heads.operand.size() as u32);
        // A tile's channels exceed the tensor's by one octet at most.
        let in_row = comptime!(skipped_bytes + PANEL_BYTES < row_bytes) || view.has(channel);
        ptx::copy_if(
            in_tile,
            own + comptime!((eighths * pitch + skipped_bytes) as u32),
            from + comptime!(skipped_bytes as u64),
            in_row && exists,
        );
    }
}

/// All warps of a tile start to copy one of `size`, as rows and channels.
#[cube]
pub(super) fn load(view: &View, run: Run, to: u32, #[comptime] size: (usize, usize), #[comptime] tiles: Tiles) {
    let (lines, row) = (comptime!(tiles.lines()), run.first + own_line(tiles) as i32);
    let left = run.end - row;
    let stride = view.row_stride as u64 * comptime!((lines * tiles.heads.operand.size()) as u64);
    let mut from = view.address(run.batch, run.head, run.origin + row, own_channel(tiles));
    #[unroll]
    for pass in 0..comptime!(size.0.div_ceil(lines)) {
        let skipped = comptime!((pass * lines) as i32);
        let exists = skipped < left && (comptime!(!run.may_start_early) || row >= comptime!(-skipped));
        copy_line(view, from, exists, to, pass, size, tiles);
        from += stride;
    }
}

/// As [`load`], for keys or values that may be in pages. The run starts at a multiple of the tile's rows.
#[cube]
pub(super) fn load_keys(
    view: &View,
    pages: &Pages,
    run: Run,
    to: u32,
    #[comptime] size: (usize, usize),
    #[comptime] tiles: Tiles,
) {
    let is_paged = pages.is_bound();
    if comptime!(is_paged) {
        let (lines, own) = (comptime!(tiles.lines()), run.first + own_line(tiles) as i32);
        let passes = comptime!((SMALLEST_PAGE / lines).max(1));
        let stride = view.row_stride as u64 * comptime!((lines * tiles.heads.operand.size()) as u64);
        // The table is read first, so that no copy waits behind such a read.
        let mut starts = Sequence::<u64>::new();
        #[unroll]
        for group in 0..comptime!(size.0.div_ceil(lines * passes)) {
            let (page, row) = pages.locate(run.batch, own + comptime!((group * passes * lines) as i32));
            starts.push(view.address(page, run.head, row, own_channel(tiles)));
        }
        #[unroll]
        for pass in 0..comptime!(size.0.div_ceil(lines)) {
            let from = starts[comptime!(pass / passes)] + stride * comptime!((pass % passes) as u64);
            copy_line(view, from, comptime!((pass * lines) as i32) < run.end - own, to, pass, size, tiles);
        }
    } else {
        load(view, run, to, size, tiles);
    }
}
