//! The products of one step of the backward mainloop.

use super::{
    args::{Args, Memory},
    dq::{DqTarget, PendingDq, add_dq, publish_ds, start_dq, wait_for_ds},
};
use crate::{
    algorithm::Columns,
    engine::{
        hopper::{tiles::BackwardTiles, warpgroups::PAIR_BARRIER},
        tensor_core::{Head, lane, read_bias, warp_in_group},
    },
    launch::Real,
    tile::{Product, RegisterOperand, Tile, ptx},
};
use cubecl::prelude::*;

/// Starts the warpgroup's share of `rows x columns^T`.
#[cube]
fn start_pairs(#[comptime] product: Product, rows: Tile, columns: Tile, group: u32, #[comptime] tiles: BackwardTiles) {
    let corner = comptime!(tiles.second_corner());
    ptx::wgmma_fence();
    ptx::wgmma_tiles(product, rows.down(group, comptime!(corner.0)), columns.down(group, comptime!(corner.1)).t());
    ptx::wgmma_commit();
}

/// Writes the warpgroup's P or dS, transposed, into a tile that both read.
#[cube]
fn exchange(#[comptime] from: RegisterOperand, to: Tile, group: u32, #[comptime] tiles: BackwardTiles) {
    let corner = comptime!(tiles.second_corner());
    let (block, line) = (lane() / 8, lane() % 8);
    let own = to.across(group, comptime!(corner.0)).down(group, comptime!(corner.1));
    let start = own.from(block / 2 * 8 + line, (warp_in_group() * 2 + block % 2) * 8);
    #[unroll]
    for strip in 0..comptime!(from.registers.len / 4) {
        ptx::stmatrix_transposed(start.at(comptime!(strip * 16), 0usize), comptime!(from.registers.chunk(strip, 4)));
    }
}

/// Starts to add `left x columns` to a gradient of the rows. If the warpgroups share their rows, `left` is read from
/// its `exchanged` tile.
#[cube]
fn start_row_gradient(
    #[comptime] product: Product,
    #[comptime] left: RegisterOperand,
    exchanged: Tile,
    columns: Tile,
    group: u32,
    #[comptime] tiles: BackwardTiles,
) {
    ptx::wgmma_fence();
    if comptime!(tiles.shares_rows()) {
        ptx::wgmma_tiles(product, exchanged.t(), columns.across(group, comptime!(product.columns())));
    } else {
        ptx::wgmma_registers(product, left, columns);
    }
    ptx::wgmma_commit();
}

/// Starts dV and dK, or dQ if rows are queries.
#[cube]
fn start_row_gradients(memory: &Memory, group: u32, iter: u32) {
    let (tiles, products) = (comptime!(memory.tiles), comptime!(memory.tiles.products()));
    if comptime!(tiles.kind.is_transposed()) {
        start_row_gradient(products.dv, products.p, memory.p(iter), memory.vo(iter), group, tiles);
    }
    start_row_gradient(products.d_qk, products.ds, memory.ds(iter), memory.qk(iter), group, tiles);
}

/// The first half of a step, which leaves P and dS in their registers. P is computed while dP is on the tensor cores.
#[cube]
pub(super) fn differentiate_scores(memory: &Memory, group: u32, iter: u32, head: &Head, columns: Columns) {
    let (tiles, products) = (comptime!(memory.tiles), comptime!(memory.tiles.products()));
    let (statistics, first) = (memory.statistics(iter), group * comptime!(tiles.second_corner().1 as u32));
    memory.pipeline.consumer_wait(iter);
    start_pairs(products.s, memory.row_qk, memory.qk(iter), group, tiles);
    start_pairs(products.dp, memory.row_vo, memory.vo(iter), group, tiles);
    let bias = if comptime!(tiles.bias.is_some()) {
        let own = memory.bias(iter).down(first, 1usize).across(group, comptime!(tiles.second_corner().0));
        read_bias(own, warp_in_group() * 16, comptime!(tiles.fragment()))
    } else {
        Sequence::<Real>::new()
    };
    ptx::wgmma_wait(1usize);
    let weights = head.weights(products, statistics, first, columns, &bias);
    ptx::wgmma_wait(0usize);
    head.differentiate(products, statistics, first, &weights);
}

/// The second half of a step whose dQ, if it has one to accumulate, is added at once.
#[cube]
pub(super) fn add_gradients(args: &Args, memory: &Memory, group: u32, iter: u32, target: DqTarget) {
    let (tiles, products) = (comptime!(memory.tiles), comptime!(memory.tiles.products()));
    if comptime!(tiles.shares_rows()) {
        exchange(products.ds, memory.ds(iter), group, tiles);
        if comptime!(tiles.kind.is_transposed()) {
            exchange(products.p, memory.p(iter), group, tiles);
        }
        // Both warpgroups must have written their halves. One comes back to these tiles only after the next step's
        // barrier, by which the other has read them.
        ptx::fence_async();
        ptx::warpgroup_pair_sync(PAIR_BARRIER);
    }
    if comptime!(tiles.kind.accumulates_dq()) {
        start_dq(memory, group, iter);
    }
    start_row_gradients(memory, group, iter);
    if comptime!(tiles.kind.accumulates_dq()) {
        ptx::wgmma_wait(2usize);
        add_dq(&args.blocks, group, target, tiles);
    }
    ptx::wgmma_wait(0usize);
}

/// The second half of a step that adds the dQ of the step before, and leaves its own `pending`.
///
/// An item's first step has no such dQ. It multiplies whatever the tile holds and drops the result, because ptxas
/// serialises all products if one of them is in a branch.
#[cube]
pub(super) fn add_gradients_lagging(
    args: &Args,
    memory: &Memory,
    group: u32,
    iter: u32,
    target: DqTarget,
    pending: &mut PendingDq,
) {
    let tiles = comptime!(memory.tiles);
    wait_for_ds(memory, iter);
    exchange(comptime!(tiles.products().ds), memory.ds(iter), group, tiles);
    start_dq(memory, group, iter ^ 1);
    start_row_gradients(memory, group, iter);
    ptx::fence_async();
    ptx::wgmma_wait(2usize);
    publish_ds(memory);
    ptx::read_unconditionally(comptime!(tiles.dq()));
    if pending.exists() {
        add_dq(&args.blocks, group, pending.target(target.queries), tiles);
    }
    pending.set(target);
    ptx::wgmma_wait(0usize);
}
