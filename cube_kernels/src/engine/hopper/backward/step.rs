//! One step of the backward kernel: the products of a tile of rows with a tile of columns.

use super::{
    q_gradient::{self, Pending, Target},
    walk::{Args, Memory},
};
use crate::{
    algorithm::{Columns, Normalizers, Weights},
    engine::tensor_core::{
        head::Head,
        lanes::{self, Warp},
        ptx::{self, Product, ROW_BYTES, Registers, Sum},
    },
    plan::{BackwardTiles, Sweep},
};
use cubecl::prelude::*;

/// The hardware barrier at which warpgroups that share their rows meet in each step.
const MEETING: u32 = 1;

/// Starts the products of the warpgroup's rows with its columns, over all channels.
#[cube]
fn start_pairs(#[comptime] product: Product, rows: u32, columns: u32, group: u32, #[comptime] tiles: BackwardTiles) {
    let row_step = comptime!(if tiles.shares_rows() { 0 } else { 64 * ROW_BYTES as u32 });
    let column_step = comptime!(((tiles.columns - tiles.own_columns()) * ROW_BYTES) as u32);
    ptx::begin_products();
    ptx::multiply_tiles(
        product,
        rows + group * row_step,
        comptime!(Sum::OverChannels { rows: tiles.rows }),
        columns + group * column_step,
        comptime!(Sum::OverChannels { rows: tiles.columns }),
    );
    ptx::commit_products();
}

/// Writes the warpgroup's packed scores into a tile that has their columns for rows and their rows for channels.
#[cube]
fn share(#[comptime] packed: Registers, tile: u32, group: u32, #[comptime] tiles: BackwardTiles) {
    // The second warpgroup has the second panel, or the second half of the only one.
    let own = tile + group * comptime!((tiles.own_columns() * ROW_BYTES) as u32);
    let (block, line) = (lanes::lane() / 8, lanes::lane() % 8);
    let swizzled = (lanes::warp() * 2 + block % 2) ^ line;
    let address = own + (block / 2 * 8 + line) * comptime!(ROW_BYTES as u32) + swizzled * 16;
    #[unroll]
    for run in 0..comptime!(packed.len / 4) {
        ptx::store_blocks_transposed(
            address + comptime!((run * 16 * ROW_BYTES) as u32),
            comptime!(packed.chunk(run, 4)),
        );
    }
}

/// Starts to add to a gradient of the rows: `columns` weighted by scores that are in the registers
/// `packed`, or in the tile `shared` if the warpgroups share their rows.
#[cube]
fn start_row_gradient(
    #[comptime] product: Product,
    #[comptime] packed: Registers,
    shared: u32,
    columns: u32,
    group: u32,
    #[comptime] tiles: BackwardTiles,
) {
    let sum = comptime!(Sum::OverRows { rows: tiles.columns });
    ptx::begin_products();
    if comptime!(tiles.shares_rows()) {
        ptx::multiply_tiles(product, shared, sum, columns + group * comptime!(tiles.column_bytes() as u32 / 2), sum);
    } else {
        ptx::multiply_registers(product, packed, columns, sum);
    }
    ptx::commit_products();
}

/// Starts the gradient of k, or of q if rows are queries.
#[cube]
fn start_to_scoring(memory: &Memory, group: u32, turn: u32, #[comptime] tiles: BackwardTiles) {
    let (product, packed) = (comptime!(tiles.to_scoring()), comptime!(tiles.packed_score_gradients()));
    start_row_gradient(product, packed, memory.exchange(turn, tiles), memory.scoring(turn, tiles), group, tiles);
}

/// Starts the gradient of v.
#[cube]
fn start_to_weighting(memory: &Memory, group: u32, turn: u32, #[comptime] tiles: BackwardTiles) {
    let (product, packed) = (comptime!(tiles.to_weighting()), comptime!(tiles.packed_weights()));
    start_row_gradient(
        product,
        packed,
        shared_weights(memory, turn, tiles),
        memory.weighting(turn, tiles),
        group,
        tiles,
    );
}

#[cube]
fn shared_weights(memory: &Memory, turn: u32, #[comptime] tiles: BackwardTiles) -> u32 {
    memory.exchange(turn, tiles) + comptime!(tiles.score_bytes() as u32)
}

/// The first half of a step. It leaves the weights and the gradients of the scores in their packed registers.
#[cube]
pub(super) fn differentiate_scores(
    memory: &Memory,
    group: u32,
    turn: u32,
    head: &Head,
    columns: Columns,
    #[comptime] tiles: BackwardTiles,
) {
    let statistics = memory.statistics(turn, tiles);
    let first = group * comptime!((tiles.columns - tiles.own_columns()) as u32);
    memory.ring.wait_full(turn);
    start_pairs(comptime!(tiles.scores()), memory.own_scoring, memory.scoring(turn, tiles), group, tiles);
    start_pairs(comptime!(tiles.weight_gradients()), memory.own_weighting, memory.weighting(turn, tiles), group, tiles);

    ptx::wait_for_products(1usize);
    let saved = Normalizers {
        max: head.statistic(statistics, 0usize, tiles.columns, first),
        log_sum: head.statistic(statistics, 1usize, tiles.columns, first),
    };
    let weights =
        Weights::recompute::<Warp>(&head.rows, columns, &lanes::read(comptime!(tiles.scores().result)), &saved);
    if comptime!(tiles.sweep.is_transposed()) {
        lanes::write_rounded(comptime!(tiles.packed_weights()), &weights.retained(), tiles.heads.operand);
    }

    ptx::wait_for_products(0usize);
    let mut gradients = lanes::read(comptime!(tiles.weight_gradients().result));
    let deltas = head.statistic(statistics, 2usize, tiles.columns, first);
    weights.differentiate::<Warp>(&mut gradients, &deltas, &head.captures);
    lanes::write_rounded(comptime!(tiles.packed_score_gradients()), &gradients, tiles.heads.operand);
}

/// The second half of a step whose share of the gradient of q, if it has one, is added at once.
#[cube]
pub(super) fn add_gradients(
    args: &Args,
    memory: &Memory,
    group: u32,
    turn: u32,
    target: Target,
    #[comptime] tiles: BackwardTiles,
) {
    let (transposed, sums_q) = (comptime!(tiles.sweep.is_transposed()), comptime!(tiles.sweep == Sweep::Whole));
    if comptime!(tiles.shares_rows()) {
        // A warpgroup comes back to this buffer only after the next meeting, by which the other has read it.
        share(comptime!(tiles.packed_score_gradients()), memory.exchange(turn, tiles), group, tiles);
        if transposed {
            share(comptime!(tiles.packed_weights()), shared_weights(memory, turn, tiles), group, tiles);
        }
        ptx::fence_async();
        ptx::pair_sync(MEETING);
    }
    if sums_q {
        q_gradient::start(memory, group, turn, tiles);
    }
    if transposed {
        start_to_weighting(memory, group, turn, tiles);
    }
    start_to_scoring(memory, group, turn, tiles);
    if sums_q {
        ptx::wait_for_products(2usize);
        q_gradient::add(args, group, target, tiles);
    }
    ptx::wait_for_products(0usize);
}

/// The second half of a step that adds the share of the step before, and leaves its own `pending`.
///
/// An item's first step has no such share. It multiplies whatever the buffer holds and drops the result,
/// because ptxas serialises all products if one of them is in a branch.
#[cube]
pub(super) fn add_gradients_lagging(
    args: &Args,
    memory: &Memory,
    group: u32,
    turn: u32,
    target: Target,
    pending: &mut Pending,
    #[comptime] tiles: BackwardTiles,
) {
    q_gradient::wait_for_handover(memory, turn);
    share(comptime!(tiles.packed_score_gradients()), memory.exchange(turn, tiles), group, tiles);
    q_gradient::start(memory, group, turn ^ 1, tiles);
    start_to_weighting(memory, group, turn, tiles);
    start_to_scoring(memory, group, turn, tiles);
    ptx::fence_async();
    ptx::wait_for_products(2usize);
    q_gradient::hand_over(memory);
    ptx::read_unconditionally(comptime!(tiles.q_gradient()));
    if pending.exists() {
        q_gradient::add(args, group, pending.target(target.queries), tiles);
    }
    pending.set(target);
    ptx::wait_for_products(0usize);
}
