//! The last launch: turns the f32 sums into the gradient of q.

use crate::{
    DeviceTensor,
    algorithm::Job,
    engine::tensor_core::{
        ptx::{self, Registers},
        q_gradient::Finish,
    },
    launch::{Launcher, Real, Spec},
    plan::BackwardTiles,
};
use cubecl::prelude::*;

/// One cube for each tile of queries, and one unit for 16 channels of a pair of queries.
#[cube]
fn kernel(args: &Finish, #[comptime] size: (usize, usize)) {
    let (queries, width) = (comptime!(size.0), comptime!(size.1));
    let sums = comptime!(Registers::new("sum", 32));
    ptx::declare(sums);
    let runs = comptime!(width as u32 / 16);
    let (pair, run, octet) = (UNIT_POS_X % 4, UNIT_POS_X / 4 % runs, UNIT_POS_X / 4 / runs);

    let corner = args.corner(octet * 8 + pair * 2, queries, run * 16);
    let within_block = ((run * comptime!(queries as u32 / 8) + octet) * 32 + pair) * 16;
    let source =
        ptx::address_of(&args.sums) + CUBE_POS_X as u64 * comptime!((queries * width * 4) as u64) + within_block as u64;
    #[unroll]
    for channel in 0..8usize {
        ptx::load_quad_if(true, comptime!(sums.chunk(channel, 4)), source + comptime!(channel as u64 * 64));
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

pub(super) fn launch(
    launcher: &Launcher<'_>,
    job: Job<'_>,
    tiles: BackwardTiles,
    sums: &DeviceTensor,
    gradient: &DeviceTensor,
) {
    let args = Finish::bind(&job.call.problem, sums, sums.shape[2], gradient);
    let cubes = sums.shape[..3].iter().product();
    let spec = Spec { name: "attention_hopper_finish", units: tiles.columns * tiles.width / 32, cubes };
    launcher.launch::<Finish, (usize, usize)>(spec, kernel::expand, args, (tiles.columns, tiles.width));
}
