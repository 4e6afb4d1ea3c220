//! A step's dQ, and its f32 accumulator: adding to that, and rounding it.
//!
//! The accumulator lies in the order of the registers that fill it, so that each atomic add of a warp covers whole lines:
//! `[strip of queries, octet of channels, 4, lane]`, with the last two swapped where a lane adds four floats at once.

use crate::{
    engine::{
        ampere::tiles::{WarpBackward, WarpTiles},
        tensor_core::{Destination, Postprocess, SplitSumsLaunch, first_row, lane, store_row, warp_fragment},
    },
    geometry::{Job, RowRange},
    launch::{DeviceTensor, Real, Spec, View},
    tile::{GlobalTile, Product, Registers, Tile, TileLayout, ptx},
};
use cubecl::prelude::*;

/// How the warps divide a step's queries and channels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Division {
    down: usize,
    across: usize,
    /// Of each warp.
    strips: usize,
    octets: usize,
}

impl WarpTiles {
    /// The even division that keeps the most warps busy, and then reads the least.
    fn division(self) -> Division {
        let (strips, octets) = (self.columns / 16, self.operands.q.channels / 8);
        let divisors = |count: usize| (1..=count).filter(move |divisor| count % divisor == 0);
        divisors(strips)
            .flat_map(|down| divisors(octets).map(move |across| (down, across)))
            .filter(|(down, across)| down * across <= self.warps)
            .map(|(down, across)| Division { down, across, strips: strips / down, octets: octets / across })
            .min_by_key(|division| (division.strips * division.octets, 2 * division.strips + division.octets))
            .expect("one warp can take it all")
    }

    pub(super) fn dq(self) -> Product {
        Product::new("dq", self.division().strips, 8 * self.division().octets, self.rows())
    }

    /// The accumulator of so many `queries`. Each row is one register of a warp.
    pub(super) fn dq_block(self, queries: usize) -> TileLayout {
        TileLayout::floats(queries * self.operands.q.channels / 32, 32)
    }
}

/// Whether this unit's warp has a share of dQ.
#[cube]
fn is_busy(#[comptime] tiles: WarpTiles) -> bool {
    let busy = comptime!(tiles.division().down * tiles.division().across);
    comptime!(busy == tiles.warps) || UNIT_POS_X / 32 < comptime!(busy as u32)
}

/// Computes the warp's share of `dS x K`, and gives its first strip and octet. The tile `ds` has keys for rows.
#[cube]
fn multiply(ds: Tile, k: Tile, #[comptime] tiles: WarpTiles) -> (u32, u32) {
    let (division, warp) = (comptime!(tiles.division()), UNIT_POS_X / 32);
    let strip = warp % comptime!(division.down as u32) * comptime!(division.strips as u32);
    let octet = warp / comptime!(division.down as u32) * comptime!(division.octets as u32);
    ptx::mma_tiles(comptime!(tiles.dq()), ds.across(strip, 16usize).t(), k.across(octet, 8usize));
    (strip, octet)
}

/// Adds `dS x K` to the `block` of a step's `queries`.
#[cube]
pub(super) fn add_dq(block: GlobalTile, ds: Tile, k: Tile, queries: RowRange, #[comptime] shape: WarpBackward) {
    let (tiles, all_octets) = (comptime!(shape.tiles), comptime!(k.layout.channels / 8));
    let (strips, sums) = (comptime!(tiles.division().strips), comptime!(tiles.dq().result));
    if is_busy(tiles) {
        let (strip, octet) = multiply(ds, k, tiles);
        let own =
            block.from((strip * comptime!(all_octets as u32) + octet) * 4, lane() * comptime!(shape.dq_run() as u32));
        #[unroll]
        for i in 0..sums.len {
            let place = comptime!(4 * (i / 4 % strips * all_octets + i / 4 / strips));
            let address = own.at(comptime!(place + i % 4 / shape.dq_run()), comptime!(i % shape.dq_run()));
            // In a pack, the block holds other sequences' queries too.
            if comptime!(queries.may_start_early) {
                let query = first_row(strip) + comptime!((i / 4 % strips * 16 + i % 4 / 2 * 8) as i32);
                ptx::add_if(queries.has(query), address, sums, i);
            } else if comptime!(!shape.has_vector_adds) {
                ptx::add(address, sums, i);
            } else if comptime!(i % 4 == 0) {
                ptx::add_quad(address, comptime!(sums.chunk(i / 4, 4)));
            }
        }
    }
}

/// Stores `dS x K`, times `scale`, as the whole gradient of a step's `queries`.
#[cube]
pub(super) fn store_dq(dq: &View, ds: Tile, k: Tile, queries: RowRange, scale: Real, #[comptime] tiles: WarpTiles) {
    let fragment = comptime!(warp_fragment(tiles.division().strips, 8 * tiles.division().octets, false));
    if is_busy(tiles) {
        let (strip, octet) = multiply(ds, k, tiles);
        #[unroll]
        for r in 0..fragment.rows {
            let offset = first_row(strip) + comptime!(fragment.row_offset(r));
            let (row, exists) = (queries.row(offset), queries.has(offset));
            let to = Destination { batch: queries.batch, head: queries.head, row, exists, channel: octet * 8 };
            store_row(dq, to, comptime!(tiles.dq().result), fragment, r, scale);
        }
    }
}

impl WarpBackward {
    /// The floats of a lane that are adjacent in the accumulator.
    fn dq_run(self) -> usize {
        if self.has_vector_adds { 4 } else { 1 }
    }
}

/// One cube for each strip of queries, and one unit for an octet of two queries that lie eight apart.
#[cube]
fn round_block(args: &Postprocess, #[comptime] config: (TileLayout, usize), #[comptime] sums: Registers) {
    let (block, run) = (comptime!(config.0), comptime!(config.1));
    let (row, octet) = (UNIT_POS_X % 8, UNIT_POS_X / 8);
    let corner = args.corner(row, 16usize, octet * 8);
    // The four registers of the four lanes that held the unit's rows.
    let source = args.block(block).from(octet * 4, row * comptime!(4 * run as u32));
    #[unroll]
    for quad in 0..4usize {
        let address = source.at(comptime!(quad / run), comptime!(quad % run * 4));
        ptx::load_quad_if(true, comptime!(sums.chunk(quad, 4)), address);
    }
    #[unroll]
    for lower in 0..2usize {
        let mut values = Sequence::<Real>::new();
        #[unroll]
        for channel in 0..8usize {
            let (register, holder) = (comptime!(lower * 2 + channel % 2), comptime!(channel / 2));
            values.push(ptx::get::<Real>(
                sums,
                comptime!(if run == 1 { register * 4 + holder } else { holder * 4 + register }),
            ));
        }
        args.store(corner, comptime!(lower as u32 * 8), 0u32, &values);
    }
}

#[cube]
fn kernel(args: &Postprocess, #[comptime] config: (TileLayout, usize)) {
    let sums = comptime!(Registers::new("sum", 16));
    ptx::declare(comptime!(vec![sums]));
    if args.has_block_or_sums() {
        round_block(args, config, sums);
    }
}

pub(super) fn postprocess(
    Job { launcher, problem, .. }: Job<'_>,
    shape @ WarpBackward { tiles, .. }: WarpBackward,
    dq_accum: &DeviceTensor,
    dq: &DeviceTensor,
    sums: Option<SplitSumsLaunch>,
) {
    let (strips, units) = (dq_accum.shape[2] * tiles.columns / 16, tiles.operands.q.channels);
    let (args, cubes) = Postprocess::bind(problem, dq_accum, [strips, units], dq, sums);
    let spec = Spec { name: "attention_ampere_postprocess", units, cubes };
    launcher.launch::<Postprocess, (TileLayout, usize)>(
        spec,
        kernel::expand,
        args,
        (tiles.dq_block(16), shape.dq_run()),
    );
}
