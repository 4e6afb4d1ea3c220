//! The last launch: turns the f32 accumulator into dQ.

use crate::{
    engine::{
        hopper::tiles::BackwardTiles,
        tensor_core::{Postprocess, SplitSumsLaunch},
    },
    geometry::Job,
    launch::{DeviceTensor, Real, Spec},
    tile::{Registers, TileLayout, ptx},
};
use cubecl::prelude::*;

/// One cube for each tile of queries, and one unit for 16 channels of a pair of queries.
#[cube]
fn round_block(args: &Postprocess, #[comptime] config: (usize, TileLayout), #[comptime] sums: Registers) {
    let (queries, block) = (comptime!(config.0), comptime!(config.1));
    let strips = comptime!((block.rows * 8 / queries) as u32);
    let (pair, strip, octet) = (UNIT_POS_X % 4, UNIT_POS_X / 4 % strips, UNIT_POS_X / 4 / strips);

    let corner = args.corner(octet * 8 + pair * 2, queries, strip * 16);
    let source = args.block(block).from(strip * comptime!(queries as u32 / 8) + octet, pair * 4);
    #[unroll]
    for channel in 0..8usize {
        ptx::load_quad_if(true, comptime!(sums.chunk(channel, 4)), source.at(0usize, comptime!(channel * 16)));
    }

    #[unroll]
    for member in 0..2u32 {
        #[unroll]
        for upper in 0..2u32 {
            let mut values = Sequence::<Real>::new();
            #[unroll]
            for channel in 0..8u32 {
                values.push(ptx::get::<Real>(sums, comptime!((channel * 4 + upper * 2 + member) as usize)));
            }
            args.store(corner, member, upper * 8, &values);
        }
    }
}

#[cube]
fn kernel(args: &Postprocess, #[comptime] config: (usize, TileLayout)) {
    let sums = comptime!(Registers::new("sum", 32));
    ptx::declare(comptime!(vec![sums]));
    if args.has_block_or_sums() {
        round_block(args, config, sums);
    }
}

pub(super) fn postprocess(
    job: Job<'_>,
    tiles: BackwardTiles,
    dq_accum: &DeviceTensor,
    dq: &DeviceTensor,
    sums: Option<SplitSumsLaunch>,
) {
    let units = tiles.columns * tiles.dq_width() / 32;
    let (args, cubes) = Postprocess::bind(job.problem, dq_accum, [dq_accum.shape[2], units], dq, sums);
    let spec = Spec { name: "attention_hopper_postprocess", units, cubes };
    job.launcher.launch::<Postprocess, (usize, TileLayout)>(
        spec,
        kernel::expand,
        args,
        (tiles.columns, tiles.dq_block()),
    );
}
