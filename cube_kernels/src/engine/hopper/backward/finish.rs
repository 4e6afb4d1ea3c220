//! The last launch: turns the f32 sums into the gradient of q.

use super::{Config, Scratch};
use crate::{
    DeviceTensor,
    algorithm::Job,
    engine::hopper::{
        ptx::{self, Registers},
        store::row_address,
    },
    launch::{Binding, Buffer, Launcher, Real, Spec, View},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
struct Args {
    q_sums: Buffer,
    q_gradient: View,
    scale: InputScalar,
    heads: u32,
    tiles: u32,
    queries: u32,
}

/// One cube for each tile of queries, and one unit for 16 channels of a pair of queries.
#[cube]
fn kernel(args: &Args, #[comptime] config: Config) {
    let tiles = comptime!(config.tiles);
    let sums = comptime!(Registers::new("sum", 32));
    ptx::declare(sums);
    let matrix = CUBE_POS_X / args.tiles;
    let (batch, head) = ((matrix / args.heads) as i32, (matrix % args.heads) as i32);
    let runs = comptime!(tiles.width as u32 / 16);
    let (pair, run, octet) = (UNIT_POS_X % 4, UNIT_POS_X / 4 % runs, UNIT_POS_X / 4 / runs);

    let within_block = ((run * comptime!(tiles.queries as u32 / 8) + octet) * 32 + pair) * 16;
    let source =
        ptx::address_of(&args.q_sums) + CUBE_POS_X as u64 * comptime!(tiles.q_sum_bytes() as u64) + within_block as u64;
    #[unroll]
    for channel in 0..8usize {
        ptx::load_quad_if(true, comptime!(sums.chunk(channel, 4)), source + comptime!(channel as u64 * 64));
    }

    let scale = args.scale.get::<Real>();
    #[unroll]
    for member in 0..2usize {
        let query =
            CUBE_POS_X % args.tiles * comptime!(tiles.queries as u32) + octet * 8 + pair * 2 + comptime!(member as u32);
        #[unroll]
        for upper in 0..2usize {
            let mut words = Sequence::<u32>::new();
            #[unroll]
            for word in 0..4usize {
                let i = comptime!(word * 8 + upper * 2 + member);
                words.push(ptx::pack(
                    ptx::get::<Real>(sums, i) * scale,
                    ptx::get::<Real>(sums, comptime!(i + 4)) * scale,
                    config.half,
                ));
            }
            let channel = run * 16 + comptime!(upper as u32 * 8);
            let inside = query < args.queries && channel < args.q_gradient.channels as u32;
            let address = row_address(&args.q_gradient, batch, head, query as i32) + (channel * 2) as u64;
            ptx::store_quad_if(inside, address, words[0usize], words[1usize], words[2usize], words[3usize]);
        }
    }
}

pub(super) fn launch(
    launcher: &Launcher<'_>,
    job: Job<'_>,
    config: Config,
    scratch: &Scratch,
    q_gradient: &DeviceTensor,
) {
    let problem = &job.call.problem;
    let args = ArgsLaunch::new(
        Binding::read(&scratch.q_sums),
        View::write(q_gradient),
        InputScalar::new(problem.scale, problem.real()),
        problem.heads as u32,
        scratch.query_tiles() as u32,
        problem.queries as u32,
    );
    let spec = Spec {
        name: "attention_hopper_finish",
        units: config.tiles.queries * config.tiles.width / 32,
        cubes: scratch.blocks(),
    };
    launcher.launch_with_ptx::<Args, Config>(spec, kernel::expand, args, config);
}
