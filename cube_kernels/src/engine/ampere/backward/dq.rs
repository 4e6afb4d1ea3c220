//! The f32 accumulator of dQ: adding to it, and rounding it.
//!
//! It lies in the order of the registers that fill it, so that each atomic add of a warp covers one line:
//! `[strip of queries, octet of channels, 4, lane]`.

use crate::{
    engine::{
        ampere::tiles::WarpTiles,
        tensor_core::{Postprocess, first_row, lane},
    },
    geometry::{Job, RowRange},
    launch::{DeviceTensor, Real, Spec},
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

/// Adds `dS x K` to the `block` of a step's `queries`. The tile `ds` has keys for rows.
#[cube]
pub(super) fn add_dq(block: GlobalTile, ds: Tile, k: Tile, queries: RowRange, #[comptime] tiles: WarpTiles) {
    let (division, product, all_octets) =
        (comptime!(tiles.division()), comptime!(tiles.dq()), comptime!(k.layout.channels / 8));
    let (warp, busy) = (UNIT_POS_X / 32, comptime!(division.down * division.across));
    if comptime!(busy == tiles.warps) || warp < comptime!(busy as u32) {
        let strip = warp % comptime!(division.down as u32) * comptime!(division.strips as u32);
        let octet = warp / comptime!(division.down as u32) * comptime!(division.octets as u32);
        ptx::mma_tiles(product, ds.across(strip, 16usize).t(), k.across(octet, 8usize));
        let own = block.from((strip * comptime!(all_octets as u32) + octet) * 4, lane());
        #[unroll]
        for i in 0..comptime!(product.result.len) {
            let place = comptime!(i / 4 % division.strips * all_octets + i / 4 / division.strips);
            let address = own.at(comptime!(place * 4 + i % 4), 0usize);
            // In a pack, the block holds other sequences' queries too.
            if comptime!(queries.may_start_early) {
                let query = first_row(strip) + comptime!((i / 4 % division.strips * 16 + i % 4 / 2 * 8) as i32);
                ptx::add_if(queries.has(query), address, product.result, i);
            } else {
                ptx::add(address, product.result, i);
            }
        }
    }
}

/// One cube for each strip of queries, and one unit for an octet of two queries that lie eight apart.
#[cube]
fn kernel(args: &Postprocess, #[comptime] block: TileLayout) {
    let sums = comptime!(Registers::new("sum", 16));
    ptx::declare(comptime!(vec![sums]));
    let (row, octet) = (UNIT_POS_X % 8, UNIT_POS_X / 8);
    let corner = args.corner(row, 16usize, octet * 8);
    let source = args.block(block).from(octet * 4, row * 4);
    #[unroll]
    for register in 0..4usize {
        ptx::load_quad_if(true, comptime!(sums.chunk(register, 4)), source.at(register, 0usize));
    }
    #[unroll]
    for lower in 0..2usize {
        let mut values = Sequence::<Real>::new();
        #[unroll]
        for channel in 0..8usize {
            values.push(ptx::get::<Real>(sums, comptime!((lower * 2 + channel % 2) * 4 + channel / 2)));
        }
        args.store(corner, comptime!(lower as u32 * 8), 0u32, &values);
    }
}

pub(super) fn postprocess(
    Job { launcher, problem, .. }: Job<'_>,
    tiles: WarpTiles,
    dq_accum: &DeviceTensor,
    dq: &DeviceTensor,
) {
    let (strips, units) = (dq_accum.shape[2] * tiles.columns / 16, tiles.operands.q.channels);
    let spec = Spec { name: "attention_ampere_postprocess", units, cubes: problem.batch * problem.heads * strips };
    let args = Postprocess::bind(problem, dq_accum, strips, dq);
    launcher.launch::<Postprocess, TileLayout>(spec, kernel::expand, args, tiles.dq_block(16));
}
