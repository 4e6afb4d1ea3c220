//! One step of the backward kernel: five products of a tile of keys with a tile of queries.

use super::{Config, walk::Memory};
use crate::{
    algorithm::{CaptureGradients, Columns, Normalizers, Rows, Weights},
    engine::hopper::{
        lanes::{self, Warp},
        ptx::{self, Product, ROW_BYTES, Registers, Sum},
    },
    launch::Real,
};
use cubecl::prelude::*;

/// The hardware barrier at which the warpgroups meet once in each step.
const MEETING: u32 = 1;

/// The bytes of one register quad for each lane of a warp: eight queries of the gradient of q.
const OCTET_BYTES: usize = 32 * 16;

/// Starts the products of the warpgroup's keys with its queries, over all channels.
#[cube]
fn start_pairs(#[comptime] product: Product, keys: u32, queries: u32, group: u32, #[comptime] config: Config) {
    let tiles = comptime!(config.tiles);
    let key_rows = comptime!(if tiles.shares_keys() { 0 } else { 64 * ROW_BYTES as u32 });
    let query_rows = comptime!(((tiles.queries - config.own_queries()) * ROW_BYTES) as u32);
    ptx::begin_products();
    ptx::multiply_tiles(
        product,
        keys + group * key_rows,
        comptime!(Sum::OverChannels { rows: tiles.keys }),
        queries + group * query_rows,
        comptime!(Sum::OverChannels { rows: tiles.queries }),
    );
    ptx::commit_products();
}

/// One of the three statistics, for each of the unit's queries.
#[cube]
fn statistic(statistics: u32, group: u32, #[comptime] which: usize, #[comptime] config: Config) -> Sequence<Real> {
    let pair = comptime!(config.statistic());
    let first = group * comptime!((config.tiles.queries - config.own_queries()) as u32) + lanes::first_column() as u32;
    let mut values = Sequence::<Real>::new();
    #[unroll]
    for octet in 0..comptime!(config.own_queries() / 8) {
        ptx::load_shared_pair(
            pair,
            statistics + first * 4 + comptime!(((which * config.tiles.queries + octet * 8) * 4) as u32),
        );
        values.push(ptx::get::<Real>(pair, 0usize));
        values.push(ptx::get::<Real>(pair, 1usize));
    }
    values
}

/// Writes the warpgroup's packed scores into a tile whose rows are queries and whose channels are keys.
#[cube]
fn share(#[comptime] packed: Registers, tile: u32, group: u32, #[comptime] config: Config) {
    // The second warpgroup has the second panel, or the second half of the only one.
    let own = tile + group * comptime!((config.own_queries() * ROW_BYTES) as u32);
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

/// Starts to add to the gradient of k or v: `queries` weighted by scores that are in the registers
/// `packed`, or in the tile `shared` if the warpgroups share their keys.
#[cube]
fn start_key_gradient(
    #[comptime] product: Product,
    #[comptime] packed: Registers,
    shared: u32,
    queries: u32,
    group: u32,
    #[comptime] config: Config,
) {
    let sum = comptime!(Sum::OverRows { rows: config.tiles.queries });
    ptx::begin_products();
    if comptime!(config.tiles.shares_keys()) {
        ptx::multiply_tiles(
            product,
            shared,
            sum,
            queries + group * comptime!(config.tiles.query_bytes() as u32 / 2),
            sum,
        );
    } else {
        ptx::multiply_registers(product, packed, queries, sum);
    }
    ptx::commit_products();
}

#[cube]
fn start_q_gradient(k: u32, score_gradients: u32, group: u32, #[comptime] config: Config) {
    let tiles = comptime!(config.tiles);
    let by_queries = comptime!(tiles.width == ptx::PANEL);
    let channels = k + group * comptime!(if by_queries { 0 } else { tiles.key_bytes() as u32 / 2 });
    let queries =
        score_gradients + group * comptime!(if by_queries { (tiles.queries / 2 * ROW_BYTES) as u32 } else { 0 });
    ptx::begin_products();
    #[unroll]
    for panel in 0..comptime!(config.q_gradient_panels()) {
        let left = channels + comptime!((panel * tiles.keys * ROW_BYTES) as u32);
        ptx::multiply_tiles(
            comptime!(config.q_gradient_panel(panel)),
            left,
            comptime!(Sum::OverRows { rows: tiles.keys }),
            queries,
            comptime!(Sum::OverChannels { rows: tiles.queries }),
        );
    }
    ptx::commit_products();
}

/// Adds the warpgroup's share of the gradient of q to the `block` of sums. Going straight from the
/// registers is a little faster than a bulk add, since shared memory is what limits this kernel.
#[cube]
fn add_q_gradient(block: u64, group: u32, #[comptime] config: Config) {
    let tiles = comptime!(config.tiles);
    let warp_bytes = comptime!((tiles.queries / 8 * OCTET_BYTES) as u32);
    let group_bytes =
        comptime!(if tiles.width == ptx::PANEL { warp_bytes / 2 } else { tiles.q_sum_bytes() as u32 / 2 });
    let own = block + (group * group_bytes + lanes::warp() * warp_bytes + lanes::lane() * 16) as u64;
    #[unroll]
    for panel in 0..comptime!(config.q_gradient_panels()) {
        let sums = comptime!(config.q_gradient_panel(panel).result);
        #[unroll]
        for octet in 0..comptime!(sums.len / 4) {
            ptx::add_quad(
                own + comptime!((panel * 4 * warp_bytes as usize + octet * OCTET_BYTES) as u64),
                comptime!(sums.chunk(octet, 4)),
            );
        }
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
pub(super) fn step(
    memory: &Memory,
    group: u32,
    turn: u32,
    rows: &Rows,
    columns: Columns,
    captures: &CaptureGradients,
    q_sums: u64,
    #[comptime] config: Config,
) {
    let tiles = comptime!(config.tiles);
    let (packed_weights, packed_gradients) =
        (comptime!(config.packed_weights()), comptime!(config.packed_score_gradients()));
    let q = memory.q + memory.ring.offset(turn, comptime!(tiles.query_bytes()));
    let out_gradient = memory.out_gradient + memory.ring.offset(turn, comptime!(tiles.query_bytes()));
    let statistics = memory.statistics + memory.ring.offset(turn, comptime!(tiles.statistics_bytes()));
    // A warpgroup comes back to this buffer only after the next meeting, by which the other has read it.
    let shared_gradients = memory.exchange + turn % 2 * comptime!(tiles.exchange_bytes() as u32);
    let shared_weights = shared_gradients + comptime!(tiles.score_bytes() as u32);

    memory.ring.wait_full(turn);
    start_pairs(comptime!(config.scores()), memory.k, q, group, config);
    start_pairs(comptime!(config.weight_gradients()), memory.v, out_gradient, group, config);
    ptx::wait_for_products(1usize);
    let saved = Normalizers {
        max: statistic(statistics, group, 0usize, config),
        log_sum: statistic(statistics, group, 1usize, config),
    };
    let weights = Weights::recompute::<Warp>(rows, columns, &lanes::read(comptime!(config.scores().result)), &saved);
    lanes::write_packed(packed_weights, &weights.values, config.half);

    ptx::wait_for_products(0usize);
    let mut gradients = lanes::read(comptime!(config.weight_gradients().result));
    weights.differentiate::<Warp>(&mut gradients, &statistic(statistics, group, 2usize, config), captures);
    lanes::write_packed(packed_gradients, &gradients, config.half);
    share(packed_gradients, shared_gradients, group, config);

    if comptime!(tiles.shares_keys()) {
        share(packed_weights, shared_weights, group, config);
        ptx::fence_async();
        ptx::pair_sync(MEETING);
        start_q_gradient(memory.k, shared_gradients, group, config);
        start_key_gradient(comptime!(config.v_gradient()), packed_weights, shared_weights, out_gradient, group, config);
        start_key_gradient(comptime!(config.k_gradient()), packed_gradients, shared_gradients, q, group, config);
        ptx::wait_for_products(2usize);
    } else {
        // The gradient of v keeps the tensor cores busy until the other warpgroup arrives.
        start_key_gradient(comptime!(config.v_gradient()), packed_weights, shared_weights, out_gradient, group, config);
        ptx::fence_async();
        ptx::pair_sync(MEETING);
        start_q_gradient(memory.k, shared_gradients, group, config);
        start_key_gradient(comptime!(config.k_gradient()), packed_gradients, shared_gradients, q, group, config);
        ptx::wait_for_products(1usize);
    }
    add_q_gradient(q_sums, group, config);
    ptx::wait_for_products(0usize);
    memory.ring.release(turn);
}
