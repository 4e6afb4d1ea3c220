//! One step of the backward kernel: the products of a tile of rows with a tile of columns.

use super::walk::{Args, Memory};
use crate::{
    algorithm::{Columns, Normalizers, Run, Weights},
    engine::tensor_core::{
        head::Head,
        lanes::{self, Warp},
        ptx::{self, Product, ROW_BYTES, Registers, Sum},
    },
    plan::{BackwardTiles, Sweep},
};
use cubecl::prelude::*;

/// The hardware barrier at which the warpgroups meet once in each step.
const MEETING: u32 = 1;

/// The bytes of one register quad for each lane of a warp: eight queries of the gradient of q.
const OCTET_BYTES: usize = 32 * 16;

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

#[cube]
fn start_q_gradient(k: u32, score_gradients: u32, group: u32, #[comptime] tiles: BackwardTiles) {
    let by_queries = comptime!(tiles.width == ptx::PANEL);
    let channels = k + group * comptime!(if by_queries { 0 } else { tiles.row_bytes() as u32 / 2 });
    let queries =
        score_gradients + group * comptime!(if by_queries { (tiles.columns / 2 * ROW_BYTES) as u32 } else { 0 });
    ptx::begin_products();
    #[unroll]
    for panel in 0..comptime!(tiles.q_gradient_panels()) {
        let left = channels + comptime!((panel * tiles.rows * ROW_BYTES) as u32);
        ptx::multiply_tiles(
            comptime!(tiles.q_gradient_panel(panel)),
            left,
            comptime!(Sum::OverRows { rows: tiles.rows }),
            queries,
            comptime!(Sum::OverChannels { rows: tiles.columns }),
        );
    }
    ptx::commit_products();
}

/// Adds the warpgroup's share of the gradient of q to the `block` of sums. Going straight from the
/// registers is a little faster than a bulk add, since shared memory is what limits this kernel.
#[cube]
fn add_q_gradient(block: u64, group: u32, queries: Run, #[comptime] tiles: BackwardTiles) {
    let warp_bytes = comptime!((tiles.columns / 8 * OCTET_BYTES) as u32);
    let group_bytes =
        comptime!(if tiles.width == ptx::PANEL { warp_bytes / 2 } else { tiles.q_sum_bytes() as u32 / 2 });
    let own = block + (group * group_bytes + lanes::warp() * warp_bytes + lanes::lane() * 16) as u64;
    if comptime!(queries.may_start_early) {
        // In a pack, a block at either end of the sequence holds other sequences' queries too.
        if queries.is_cut(tiles.columns) {
            let skipped = group * comptime!(if tiles.width == ptx::PANEL { tiles.columns as u32 / 2 } else { 0 });
            add_quads(own, queries.from(queries.first + skipped as i32 + lanes::first_column()), true, tiles);
        } else {
            add_quads(own, queries, false, tiles);
        }
    } else {
        add_quads(own, queries, false, tiles);
    }
}

/// Adds a lane's sums. If the block `is_cut`, `queries` start at the lane's first.
#[cube]
fn add_quads(own: u64, queries: Run, #[comptime] is_cut: bool, #[comptime] tiles: BackwardTiles) {
    #[unroll]
    for panel in 0..comptime!(tiles.q_gradient_panels()) {
        let sums = comptime!(tiles.q_gradient_panel(panel).result);
        #[unroll]
        for octet in 0..comptime!(sums.len / 4) {
            let address = own + comptime!(((panel * 4 * tiles.columns / 8 + octet) * OCTET_BYTES) as u64);
            let quad = comptime!(sums.chunk(octet, 4));
            if is_cut {
                #[unroll]
                for i in 0..4usize {
                    ptx::add_if(
                        queries.has(comptime!((octet * 8 + i % 2) as i32)),
                        address + comptime!(4 * i as u64),
                        quad,
                        i,
                    );
                }
            } else {
                ptx::add_quad(address, quad);
            }
        }
    }
}

/// If columns are queries, `block` holds the number of their block of sums, and which they are.
#[cube]
#[allow(clippy::too_many_arguments)]
pub(super) fn step(
    args: &Args,
    memory: &Memory,
    group: u32,
    turn: u32,
    head: &Head,
    columns: Columns,
    block: (u32, Run),
    #[comptime] tiles: BackwardTiles,
) {
    let (transposed, sums_q) = (comptime!(tiles.sweep.is_transposed()), comptime!(tiles.sweep == Sweep::Whole));
    let (packed_weights, packed_gradients) =
        (comptime!(tiles.packed_weights()), comptime!(tiles.packed_score_gradients()));
    let scoring = memory.scoring + memory.ring.offset(turn, comptime!(tiles.column_bytes()));
    let weighting = memory.weighting + memory.ring.offset(turn, comptime!(tiles.column_bytes()));
    let statistics = memory.statistics + memory.ring.offset(turn, comptime!(tiles.statistics_bytes()));
    let first = group * comptime!((tiles.columns - tiles.own_columns()) as u32);
    // A warpgroup comes back to this buffer only after the next meeting, by which the other has read it.
    let shared_gradients = memory.exchange + turn % 2 * comptime!(tiles.exchange_bytes() as u32);
    let shared_weights = shared_gradients + comptime!(tiles.score_bytes() as u32);

    memory.ring.wait_full(turn);
    start_pairs(comptime!(tiles.scores()), memory.own_scoring, scoring, group, tiles);
    start_pairs(comptime!(tiles.weight_gradients()), memory.own_weighting, weighting, group, tiles);
    ptx::wait_for_products(1usize);
    let saved = Normalizers {
        max: head.statistic(statistics, 0usize, tiles.columns, first),
        log_sum: head.statistic(statistics, 1usize, tiles.columns, first),
    };
    let weights =
        Weights::recompute::<Warp>(&head.rows, columns, &lanes::read(comptime!(tiles.scores().result)), &saved);
    if transposed {
        lanes::write_rounded(packed_weights, &weights.retained(), tiles.heads.operand);
    }

    ptx::wait_for_products(0usize);
    let mut gradients = lanes::read(comptime!(tiles.weight_gradients().result));
    let deltas = head.statistic(statistics, 2usize, tiles.columns, first);
    weights.differentiate::<Warp>(&mut gradients, &deltas, &head.captures);
    lanes::write_rounded(packed_gradients, &gradients, tiles.heads.operand);

    let (to_scoring, to_weighting) = (comptime!(tiles.to_scoring()), comptime!(tiles.to_weighting()));
    let (weights_are_shared, weights_are_held) =
        (comptime!(transposed && tiles.shares_rows()), comptime!(transposed && !tiles.shares_rows()));
    if comptime!(tiles.exchanges()) {
        share(packed_gradients, shared_gradients, group, tiles);
    }
    if weights_are_shared {
        share(packed_weights, shared_weights, group, tiles);
    }
    // The gradient of v keeps the tensor cores busy until the other warpgroup arrives.
    if weights_are_held {
        start_row_gradient(to_weighting, packed_weights, shared_weights, weighting, group, tiles);
    }
    if comptime!(tiles.exchanges()) {
        ptx::fence_async();
        ptx::pair_sync(MEETING);
    }
    if sums_q {
        start_q_gradient(memory.own_scoring, shared_gradients, group, tiles);
    }
    if weights_are_shared {
        start_row_gradient(to_weighting, packed_weights, shared_weights, weighting, group, tiles);
    }
    start_row_gradient(to_scoring, packed_gradients, shared_gradients, scoring, group, tiles);
    if sums_q {
        ptx::wait_for_products(comptime!(1 + usize::from(weights_are_shared)));
        add_q_gradient(args.blocks.q_sums(block.0, comptime!(tiles.q_sum_bytes())), group, block.1, tiles);
    }
    ptx::wait_for_products(0usize);
    memory.ring.release(turn);
}
