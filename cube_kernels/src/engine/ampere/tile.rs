//! The Ampere engine's loads, and the shapes of its products.

use crate::{
    blocks::Tiling,
    engine::tensor_core::ptx::{self, Read, Registers, WarpProduct},
    launch::View,
    plan::Tiles,
};
use cubecl::prelude::*;

/// Eight units copy 128 adjacent bytes of a row.
const PANEL_BYTES: usize = 128;

impl Tiles {
    pub(super) fn tiling(self, transposed: bool) -> Tiling {
        Tiling { rows: self.rows(), columns: self.columns, transposed }
    }

    pub(super) fn units(self) -> usize {
        self.warps * 32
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

/// A run of rows of one head. Those from `end` on arrive as zeros, whatever the memory holds.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Run {
    pub batch: i32,
    pub head: i32,
    pub first: i32,
    pub end: i32,
}

/// The whole cube starts to copy a tile of `rows` and `channels`.
#[cube]
pub(super) fn load(
    view: &View,
    run: Run,
    to: u32,
    #[comptime] rows: usize,
    #[comptime] channels: usize,
    #[comptime] tiles: Tiles,
) {
    let (size, pitch) = (comptime!(tiles.heads.operand.size()), comptime!(tiles.pitch(channels)));
    let lines = comptime!(tiles.units() / 8);
    let (line, byte) = (UNIT_POS_X / 8, UNIT_POS_X % 8 * 16);
    let own = to + line * comptime!(pitch as u32) + byte;
    let left = run.end - run.first - line as i32;
    let stride = view.row_stride as u64 * comptime!((lines * size) as u64);
    let mut from = view.address(run.batch, run.head, run.first + line as i32, byte / comptime!(size as u32));
    #[unroll]
    for pass in 0..comptime!(rows.div_ceil(lines)) {
        #[unroll]
        for panel in 0..comptime!((channels * size).div_ceil(PANEL_BYTES)) {
            let (skipped_rows, skipped_bytes) = (comptime!(pass * lines), comptime!(panel * PANEL_BYTES));
            let in_tile = (comptime!(skipped_rows + lines <= rows) || line < comptime!((rows - skipped_rows) as u32))
                && byte < comptime!((channels * size - skipped_bytes) as u32);
            let channel = (byte + comptime!(skipped_bytes as u32)) / comptime!(size as u32);
            // A tile's channels exceed the tensor's by one octet at most.
            let in_row = comptime!(skipped_bytes + PANEL_BYTES < channels * size) || view.has(channel);
            ptx::copy_if(
                in_tile,
                own + comptime!((skipped_rows * pitch + skipped_bytes) as u32),
                from + comptime!(skipped_bytes as u64),
                in_row && comptime!(skipped_rows as i32) < left,
            );
        }
        from += stride;
    }
}
