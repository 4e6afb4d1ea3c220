//! One step of the backward kernel: the products of a tile of rows with a tile of columns.

use super::walk::{Memory, Place};
use crate::{
    algorithm::{Columns, Normalizers, Weights},
    engine::tensor_core::{
        head::Head,
        lanes::{self, Warp},
        ptx::{self, Registers, WarpProduct},
    },
    plan::{SweepTiles, Tiles},
};
use cubecl::prelude::*;

/// The dot products of the warp's rows with its columns.
#[cube]
fn multiply_pairs(#[comptime] product: WarpProduct, rows: u32, columns: u32, place: Place, #[comptime] tiles: Tiles) {
    let pitch = comptime!(tiles.pitch(product.depth) as u32);
    ptx::warp_multiply_tiles(
        product,
        rows + place.strip * 16 * pitch,
        comptime!(tiles.over_channels(product.depth)),
        columns + place.share * comptime!(tiles.own_columns() as u32 * pitch),
    );
}

/// Writes the warp's rounded scores into their rows and columns of a tile.
#[cube]
fn share(#[comptime] rounded: Registers, tile: u32, place: Place, #[comptime] tiles: Tiles) {
    let (size, pitch) = (comptime!(tiles.heads.operand.size()), comptime!(tiles.pitch(tiles.columns)));
    let (rows, words) = (comptime!(2 * tiles.strips), comptime!(size / 2));
    let column = place.share * comptime!(tiles.own_columns() as u32) + lanes::first_column() as u32;
    let own = tile + lanes::first_row(place.strip) as u32 * comptime!(pitch as u32) + column * comptime!(size as u32);
    #[unroll]
    for pair in 0..comptime!(rounded.len / words) {
        let offset = comptime!((pair % rows * 8 * pitch + pair / rows * 8 * size) as u32);
        ptx::store_shared_registers(own + offset, comptime!(rounded.chunk(pair, words)));
    }
}

/// Adds `columns` to a gradient of the rows. Their weights are in the registers `rounded`, or in the
/// tile `shared` if warps share their rows.
#[cube]
fn add_columns(
    #[comptime] product: WarpProduct,
    #[comptime] rounded: Registers,
    shared: u32,
    columns: u32,
    place: Place,
    #[comptime] tiles: Tiles,
) {
    if comptime!(tiles.sharers > 1) {
        let own_bytes = comptime!((product.result.len * 2 / tiles.strips * tiles.heads.operand.size()) as u32);
        ptx::warp_multiply_tiles(
            product,
            shared + place.strip * comptime!(16 * tiles.pitch(tiles.columns) as u32),
            comptime!(tiles.over_channels(tiles.columns)),
            columns + place.share * own_bytes,
        );
    } else {
        ptx::warp_multiply_registers(product, rounded, columns);
    }
}

/// Adds the columns in `stage` to the gradients of the rows. If warps exchange the gradients of their
/// scores, it leaves this warp's in shared memory.
#[cube]
pub(super) fn step(
    memory: &Memory,
    stage: u32,
    place: Place,
    head: &Head,
    columns: Columns,
    #[comptime] shape: SweepTiles,
) {
    let (tiles, transposed) = (comptime!(shape.tiles), comptime!(shape.sweep.is_transposed()));
    let (rounded_weights, rounded_gradients) =
        (comptime!(shape.rounded_weights()), comptime!(shape.rounded_score_gradients()));
    let (scoring, weighting, statistics) = memory.stage(stage);
    let first = place.share * comptime!(tiles.own_columns() as u32);
    let (to_scoring, to_weighting) = (comptime!(shape.to_scoring()), comptime!(shape.to_weighting()));
    let shares_rows = comptime!(tiles.sharers > 1);

    multiply_pairs(comptime!(shape.scores()), memory.own_scoring, scoring, place, tiles);
    let saved = Normalizers {
        max: head.statistic(statistics, 0usize, tiles.columns, first),
        log_sum: head.statistic(statistics, 1usize, tiles.columns, first),
    };
    let weights =
        Weights::recompute::<Warp>(&head.rows, columns, &lanes::read(comptime!(shape.scores().result)), &saved);
    if transposed {
        lanes::write_rounded(rounded_weights, &weights.retained(), tiles.heads.operand);
        if shares_rows {
            share(rounded_weights, memory.weights, place, tiles);
        } else {
            add_columns(to_weighting, rounded_weights, memory.weights, weighting, place, tiles);
        }
    }

    multiply_pairs(comptime!(shape.weight_gradients()), memory.own_weighting, weighting, place, tiles);
    let mut gradients = lanes::read(comptime!(shape.weight_gradients().result));
    let deltas = head.statistic(statistics, 2usize, tiles.columns, first);
    weights.differentiate::<Warp>(&mut gradients, &deltas, &head.captures);
    lanes::write_rounded(rounded_gradients, &gradients, tiles.heads.operand);
    if comptime!(shape.exchanges()) {
        share(rounded_gradients, memory.score_gradients, place, tiles);
    }
    if shares_rows {
        ptx::meet();
        add_columns(to_weighting, rounded_weights, memory.weights, weighting, place, tiles);
    }
    add_columns(to_scoring, rounded_gradients, memory.score_gradients, scoring, place, tiles);
}
